"""Replays a request, or else has the caller's own function answer it and stores the result."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from text_cache.responses.answers import Answer
from text_cache.responses.calls import Call, StoreIf
from text_cache.responses.eligibility import why_not_replayable
from text_cache.responses.misses import OfflineError
from text_cache.responses.pending import Pending
from text_cache.responses.store import ResponseStore
from text_cache.responses.usage import sent_counts, usage_of
from text_cache.responses.waiting import Waiter


@dataclass(frozen=True)
class Caller:
    store: ResponseStore
    pending: Pending
    store_if: StoreIf | None
    waiter: Waiter

    async def get_or_call(
        self,
        request: Any,
        make_call: Callable[[], Call],
        call: Callable[[Any], Awaitable[Any]],
        is_bypassed: bool,
        refresh: bool,
        replayable: bool,
    ) -> Any:
        store, waiter = self.store, self.waiter
        is_judged = not replayable and isinstance(request, Mapping)
        bypass = "asked" if is_bypassed else why_not_replayable(request) if is_judged else None
        if bypass and not store.is_offline:
            store.count_bypass(bypass)
            return await call(request)
        keyed = make_call()

        async def answer() -> Any:
            if (store.is_offline or not refresh) and (hit := await waiter.offload(store.get, keyed)):
                return hit.response
            if store.is_offline:
                raise OfflineError(await waiter.offload(store.offline_message, keyed, bypass, False))
            try:
                response = await call(request)
            except Exception:
                await waiter.offload(store.note_unanswered, keyed)
                raise
            await waiter.offload(self._keep, request, keyed, response)
            return response

        # We can't tell whether a failure is the provider's or that one call's, so one waiter tries again.
        return await (
            answer() if refresh else self.pending.take_turn(keyed.request.key, waiter, answer, retries=1)
        )

    def _keep(self, request: Any, call: Call, response: Any) -> None:
        self.store.cache.count(sent_counts(call.request.model, usage := usage_of(response)))
        flaw = Answer.of(response).flaw(call.request.fields, self.store.endings)
        is_wanted = self.store_if and partial(self.store_if, request, response)
        self.store.keep([(call, response, usage)], flaw, is_wanted)
