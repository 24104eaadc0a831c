"""Requests that arrive together compute their shared start once: the later ones wait for the first.

A request waits only for earlier ones, so there is no cycle and nobody starves. It takes nothing from them but
looks in the cache again, so if one fails, the next in line computes the prompt.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

from cache_core.forks import ResetOnFork
from text_cache.local.runs import Tokens, shared_length

# Waiting must save this many tokens, and this share of those that are waited for. Otherwise prompts with
# only a chat template's opening in common would queue up.
MIN_SAVED_TOKENS = 32
MIN_SAVED_SHARE = 0.25


@dataclass(eq=False)
class Arrival:
    root: str
    prompts: list[Tokens]
    thread: int = field(default_factory=threading.get_ident)
    done: threading.Event = field(default_factory=threading.Event)


class Arrivals(ResetOnFork):
    """The requests whose prompts are not stored yet, oldest first."""

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._pending: list[Arrival] = []

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()

    @contextmanager
    def turn(
        self, root: str, prompts: list[Tokens], cached_length: Callable[[Tokens], int]
    ) -> Iterator[Callable[[], None]]:
        """Wait until earlier requests have stored these prompts. Yield a function that ends the turn."""
        own = Arrival(root, prompts)
        try:
            with self._lock:
                earlier = [other for other in self._pending if not other.done.is_set()]
                self._pending.append(own)
            # A request made from a callback of another must not wait for those that wait for that one.
            if all(other.thread != own.thread for other in earlier):
                for other in earlier:
                    if other.root == root and _is_worth_waiting(prompts, other, cached_length):
                        other.done.wait()
            yield own.done.set
        finally:
            own.done.set()
            with self._lock:
                self._pending = [other for other in self._pending if other is not own]


def _is_worth_waiting(prompts: list[Tokens], other: Arrival, cached_length: Callable[[Tokens], int]) -> bool:
    for prompt in prompts:
        shared, length = max((shared_length(prompt, theirs), len(theirs)) for theirs in other.prompts)
        if shared >= MIN_SAVED_TOKENS and not other.done.is_set():
            cached = cached_length(prompt)
            if shared - cached >= max(MIN_SAVED_TOKENS, MIN_SAVED_SHARE * (length - cached)):
                return True
    return False
