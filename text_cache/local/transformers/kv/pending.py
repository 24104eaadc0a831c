"""New KV waits here until the weights are known to be those that its keys name.

That check reads every weight, so it follows the first token. But it ends before the request returns, because
the caller could then undo an edit, and a later check would pass KV that the edit had spoilt.
"""

from collections.abc import Callable
from functools import wraps
from typing import NamedTuple, ParamSpec, TypeVar

from cache_core.forks import ForkSafeLock
from text_cache.local.runs import Tokens, shared_length
from text_cache.local.transformers.kv.fingerprint import Verdict

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_SEE_TOKENS = ("streamer", "logits_processor", "stopping_criteria")


class StaleHit(RuntimeError):
    """A request reused KV from before an edit, which only the check of all weights showed."""


class Write(NamedTuple):
    root: str
    prompts: list[Tokens]
    store: Callable[[], object]


class Pending:
    """One request's KV. Another request that needs it may settle it too."""

    def __init__(self, check: Callable[[], Verdict], has_room: Callable[[int], bool]) -> None:
        self.writes: list[Write] = []
        self.has_reused = False
        self._check, self._verdict = check, Verdict.UNCHANGED
        self._has_room = has_room  # Whether so many tokens can be stored without waiting for the store.
        self._lock = ForkSafeLock()

    @property
    def is_stale(self) -> bool:
        return self.has_reused and self._verdict is Verdict.EDITED_QUIETLY

    def shared_length(self, root: str, tokens: Tokens) -> int:
        prompts = [prompt for write in self.writes[:] if write.root == root for prompt in write.prompts]
        return max((shared_length(prompt, tokens) for prompt in prompts), default=0)

    def settle(self, *, wait: bool = True) -> None:
        """Store what is waiting, unless the model has changed at any check so far.

        Without `wait`, KV that would have to wait for the store is left for the request's end.
        """
        with self._lock:
            writes = list(self.writes)
            try:
                if writes and self._verdict is Verdict.UNCHANGED:
                    self._verdict = self._check()
                tokens = sum(len(prompt) for write in writes for prompt in write.prompts)
                if not (wait or self._has_room(tokens)):
                    writes = []
                for write in writes if self._verdict is Verdict.UNCHANGED else ():
                    write.store()
            finally:
                del self.writes[: len(writes)]

    def drop(self) -> None:
        with self._lock:
            self.writes.clear()

    def confirm(self, *, wait: bool = False) -> None:
        """Settle, and stop a request whose hit has proved stale."""
        self.settle(wait=wait)
        if self.is_stale:
            raise StaleHit(
                "This answer began from KV that was stored before the weights were edited. Ask again, or "
                "call refresh() after an edit through .data or numpy."
            )


def again_if_stale(request: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Repeat a request whose hit was stale, unless the caller's code has seen its tokens."""

    @wraps(request)
    def run(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        try:
            return request(*args, **options)
        except StaleHit:
            if any(options.get(name) for name in _SEE_TOKENS):
                raise
        return request(*args, **options)

    return run
