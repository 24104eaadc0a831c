"""What prefixes, documents and modules share: one model, what is known of it, and its cache."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cache_core import Cache, make_key
from cache_core.forks import ForkAware, ForkSafeLock, ForkSafeRLock
from text_cache.local.arrivals import MIN_SAVED_TOKENS, Arrivals
from text_cache.local.divergence import Divergence
from text_cache.local.rates import Rates
from text_cache.local.runs import Prefixes, Run, Tokens, chain_bytes
from text_cache.local.storage import hot_bytes
from text_cache.local.transformers import upstream
from text_cache.local.transformers.kv.attention import reusing_prefixes
from text_cache.local.transformers.kv.batch import Batch
from text_cache.local.transformers.kv.codec import TensorCodec
from text_cache.local.transformers.kv.fingerprint import Fingerprint, Fingerprinter, Remember, Verdict
from text_cache.local.transformers.kv.layers import Unsupported
from text_cache.local.transformers.kv.pending import Pending
from text_cache.local.transformers.kv.support import Forward, Support, try_reuse
from text_cache.local.transformers.kv.workspace import Layout, Workspace


@dataclass(frozen=True)
class Prefill:
    logits: Tensor  # For the next token: (rows, vocabulary).
    cached_tokens: int
    computed_tokens: int
    divergence: Divergence | None = field(default=None, repr=False)


class Session(NamedTuple):
    """The model as one request found it."""

    identity: Fingerprint
    support: Support
    root: str  # Of the keys for this model and salt.
    hooks_registered: int  # In the whole process, so far.


class Engine(ForkAware):
    def __init__(
        self,
        model: upstream.Model,
        cache: Cache[Run],
        codec: TensorCodec,
        rates: Rates,
        remember: Remember | None,
    ) -> None:
        self.model, self.cache, self._codec, self.rates = model, cache, codec, rates
        self._device: torch.device | None = None
        self.prefixes = Prefixes(cache, rates)
        self.arrivals = Arrivals()
        self._pending: set[Pending] = set()
        self.forward = Forward(model)
        self.fingerprinter = Fingerprinter(model, remember)
        self._self_checking = ForkSafeLock()
        self._rewriting_frequencies = ForkSafeRLock()
        self.start_afresh()
        self.watch_forks()

    def after_fork(self, in_child: bool) -> None:
        if in_child:
            self._pending = set()
            upstream.leave_thread_pool()  # The self-check has started it, even if no request has.

    def __getstate__(self) -> dict[str, Any]:
        """A copy checks its model again, and gets no KV of the last request."""
        return vars(self) | {"_supports": {}, "_spare": [], "_pending": set()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.watch_forks()

    def start_afresh(self) -> None:
        self._supports: dict[str, Support | str] = {}
        self._spare: list[Workspace] = []
        with suppress(Unsupported):
            self.session(None)

    @property
    def context(self) -> int | None:
        return upstream.context_length(self.model)

    @property
    def rope_threshold(self) -> int | None:
        return upstream.rope_threshold(self.model)

    @property
    def one_at_a_time(self) -> AbstractContextManager[Any]:
        """Some models rewrite their frequencies in place, so a long request would spoil a short one's KV."""
        return self._rewriting_frequencies if self.rope_threshold else nullcontext()

    def checked(self, batch: Batch) -> Batch:
        batch.check(upstream.vocabulary_size(self.model), self.context)
        return batch

    def session(self, salt: str | None, *, allow_foreign_code: bool = False) -> Session:
        """Identify the model as it is now, or raise `Unsupported` if it must run uncached.

        If a hook or a patch is allowed instead, the session finds nothing in the cache and stores nothing.
        """
        if not isinstance(salt, str | None):
            raise TypeError(f"A salt is a string, not {type(salt).__name__}.")
        self._codec.device = device = self.model.device  # The model may have been moved.
        if device != self._device:
            self._device = device
            memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
            self.cache.set_default_hot_bytes(hot_bytes(memory))
        identity = self.fingerprinter.identify()
        self.rates.model = f"{identity.digest} {device} {torch.get_num_threads()}"
        if torch.is_autocast_enabled(device.type):
            raise Unsupported("autocast")
        if identity.foreign_code:
            if not allow_foreign_code:
                raise Unsupported(identity.foreign_code)
            salt = uuid.uuid4().hex
        if (support := self._supports.get(identity.structure)) is None:
            with self._self_checking:
                support = self._supports.get(identity.structure) or try_reuse(self.forward)
                if not identity.foreign_code:
                    self._supports[identity.structure] = support
        if isinstance(support, str):
            raise Unsupported(support)
        root = make_key(identity.digest, str(support.layers.layout), *(() if salt is None else (salt,)))
        return Session(identity, support, root, upstream.hooks_ever_registered())

    @contextmanager
    def storing(self, session: Session) -> Iterator[Pending]:
        """Collect a request's new KV, and store it by the end, even if the request fails."""
        token_bytes = session.support.layers.layout.token_bytes
        pending = Pending(
            partial(self._verify, session),
            lambda tokens: self.cache.can_write_behind(chain_bytes(tokens, token_bytes)),
        )
        self._pending.add(pending)
        try:
            yield pending
        finally:
            try:
                pending.settle()
            finally:
                self._pending.discard(pending)
        pending.confirm()

    @contextmanager
    def turn(
        self, root: str, prompts: list[Tokens], cached_length: Callable[[Tokens], int]
    ) -> Iterator[Callable[[], None]]:
        """Wait for the requests that compute the start of these prompts, and have their KV stored."""
        with self.arrivals.turn(root, prompts, cached_length) as end_turn:
            for pending, prompt in product(self._pending.copy(), prompts):
                shared = pending.shared_length(root, prompt)
                if shared >= MIN_SAVED_TOKENS and shared - cached_length(prompt) >= MIN_SAVED_TOKENS:
                    pending.settle(wait=False)
            yield end_turn

    def _verify(self, session: Session) -> Verdict:
        # The count gives away a hook that came and went.
        if session.identity.foreign_code or session.hooks_registered != upstream.hooks_ever_registered():
            return Verdict.CHANGED
        with suppress(Unsupported):
            return self.fingerprinter.verify(session.identity)
        return Verdict.CHANGED

    @contextmanager
    def computing(self, layout: Layout, rows: int, columns: int) -> Iterator[Workspace]:
        """Lend the last request's workspace if it fits: its memory is mapped, and often holds the prefix."""
        try:
            workspace = self._spare.pop()  # Atomic, so no two threads get it.
        except IndexError:
            workspace = None
        if workspace is None or not workspace.suits(layout, rows, columns):
            workspace = Workspace(layout, rows, columns)
        with reusing_prefixes():
            yield workspace
        self._spare[:] = [workspace]
