"""A sentence-transformers model, and knowing which texts it can't read."""

import hashlib
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer

from text_cache.responses.semantic.models import Model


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
