"""A sentence-transformers model, and knowing which texts it can't read."""

import hashlib
import threading
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer

from cache_core.forks import ForkAware
from text_cache import upstream

MAX_CHARACTERS = 10_000


class Embedder(ForkAware):
    def __init__(self, name: str) -> None:
        try:
            self._model = SentenceTransformer(name)
        except OSError as error:
            raise OSError(
                f"Can't load the embedding model {name!r}. Give a Hugging Face name or a folder."
            ) from error
        self._name = str(Path(name).resolve()) if Path(name).is_dir() else name
        digest = hashlib.sha256(str(self._model).encode())
        for tensor in self._model.state_dict().values():
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        self.fingerprint = digest.hexdigest()
        self._lock = threading.RLock()  # A tokenizer changes its own settings in each call.
        self.embed = lru_cache(256)(self._embed)  # A miss is followed by a put of the same question.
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

    def _embed(self, text: str) -> NDArray[np.float32]:
        with self._lock:
            vector = self._model.encode(text, normalize_embeddings=True, show_progress_bar=False)
        return np.asarray(vector, np.float32)

    def why_unreadable(self, text: str) -> str | None:
        """Questions that differ only in what the model can't see would get the same vector."""
        if len(text) > MAX_CHARACTERS:
            return "too long"
        if not text.strip() or text.encode(errors="replace").decode() != text:
            return "unreadable"
        tokenizer = self._model.tokenizer
        with self._lock:
            ids = tokenizer(text, verbose=False)["input_ids"]
        if len(ids) > (self._model.max_seq_length or len(ids)):
            return "too long"
        return "unreadable" if tokenizer.unk_token_id in ids else None
