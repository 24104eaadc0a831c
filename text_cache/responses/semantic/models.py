"""What the embedding model and the NLI model have in common."""

import threading
from functools import lru_cache
from typing import Any, Self

from cache_core.forks import ForkAware
from text_cache.local.transformers import upstream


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
