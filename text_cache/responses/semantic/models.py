"""The embedding model, which finds similar questions, and the NLI model, which checks a match."""

import hashlib
import threading
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sentence_transformers import CrossEncoder, SentenceTransformer

from cache_core.forks import ForkAware
from text_cache.local.transformers import upstream

NLI_MODEL = "cross-encoder/nli-deberta-v3-xsmall"


class Model(ForkAware):
    """A model that threads and forks can share, and that a pickle loads again by name."""

    def __init__(self, name: str, tokenizer: Any) -> None:
        self._name, self._tokenizer = name, tokenizer
        self._lock = threading.RLock()  # A tokenizer changes its own settings in each call.
        self.knows = lru_cache(16_384)(self._knows)
        self.watch_forks()

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (self._name,)

    def before_fork(self) -> None:
        """A tokenizer that is in use has a native lock, which a child could neither take nor replace."""
        self._lock.acquire()

    def after_fork(self, in_child: bool) -> None:
        self._lock.release()
        if in_child:
            upstream.leave_thread_pool()

    def _knows(self, word: str) -> bool:
        """Say whether the word is whole in the vocabulary."""
        with self._lock:
            return len(self._tokenizer.tokenize(word)) == 1


class Embedder(Model):
    def __init__(self, name: str) -> None:
        try:
            self._model = SentenceTransformer(name)
        except OSError as error:
            raise OSError(
                f"Can't load the embedding model {name!r}. Give a Hugging Face name or a folder."
            ) from error
        digest = hashlib.sha256(str(self._model).encode())
        for tensor in self._model.state_dict().values():
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        self.fingerprint = digest.hexdigest()
        self.embed = lru_cache(256)(self._embed)  # A miss is followed by a put of the same question.
        super().__init__(str(Path(name).resolve()) if Path(name).is_dir() else name, self._model.tokenizer)
        self.dimensions = len(self.embed("word"))

    def _embed(self, text: str) -> NDArray[np.float32]:
        with self._lock:
            vector = self._model.encode(text, normalize_embeddings=True, show_progress_bar=False)
        return np.asarray(vector, np.float32)

    def why_unreadable(self, text: str) -> str | None:
        """Say why the model can't see the whole text, if so: the unseen part wouldn't affect the vector."""
        if not text.strip() or text.encode(errors="replace").decode() != text:
            return "unreadable"
        with self._lock:
            ids = self._tokenizer(text, verbose=False)["input_ids"]
        if len(ids) > (self._model.max_seq_length or len(ids)):
            return "too long"
        return "unreadable" if self._tokenizer.unk_token_id in ids else None


class Agreement(NamedTuple):
    """Each probability comes from the worse of the pair's two directions."""

    entailment: float
    contradiction: float


class EntailmentModel(Model):
    """Asks a small NLI model whether two questions entail each other."""

    def __init__(self, name: str) -> None:
        self._model = CrossEncoder(name)
        labels = self._model.config.label2id
        self._entailment, self._contradiction = labels["entailment"], labels["contradiction"]
        super().__init__(name, self._model.tokenizer)

    def agreement(self, asked: str, stored: str) -> Agreement | None:
        """Score the pair in both directions, or return None if the model would cut it short."""
        # Capitals and the last mark sway the model, and people type them as they like.
        asked, stored = (text.lower().strip(" ,.?!") + "?" for text in (asked, stored))
        with self._lock:
            ids = self._tokenizer(asked, stored, verbose=False)["input_ids"]
            if len(ids) > self._tokenizer.model_max_length:
                return None
            probs = self._model.predict(
                [(asked, stored), (stored, asked)], apply_softmax=True, show_progress_bar=False
            )
        return Agreement(float(probs[:, self._entailment].min()), float(probs[:, self._contradiction].max()))
