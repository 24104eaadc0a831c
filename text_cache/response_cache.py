"""`ResponseCache`: a response is paid for once."""

import json
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from cache_core import Budget, Cache, Namespace
from cache_core.budget import MB
from cache_core.checks import checked_ttl
from cache_core.installs import needing_extra
from cache_core.stores.locations import MEMORY, Location, resolve_location
from text_cache.hosted import clients
from text_cache.hosted.exchange import Settings
from text_cache.responses import misses
from text_cache.responses.answers import Answer
from text_cache.responses.calls import Call, StoreIf, checked_tags
from text_cache.responses.catalog import Selection, StoredResponse, entry_at, every_entry
from text_cache.responses.entries import Entry, EntryCodec
from text_cache.responses.excerpts import excerpt
from text_cache.responses.pending import Pending
from text_cache.responses.store import Hit, ResponseStore
from text_cache.responses.usage import Prices, ProviderUsage, Savings, sent_counts, usage_of
from text_cache.responses.waiting import Awaiting, Blocking, Waiter, run_blocking
from text_cache.semantic.index import delete_snapshots

if TYPE_CHECKING:
    from text_cache.semantic.matcher import Matcher

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_THRESHOLD = 0.8

Request = TypeVar("Request", bound=Mapping[str, Any])
Client = TypeVar("Client")
Tags = str | Iterable[str]


class ResponseCache:
    """Replays responses for equal requests and, if asked to, for questions that mean the same.

    All methods are safe from several threads. Only calls with equal `salt`, `endpoint` and `sample` share
    responses. A call's `tags` are for `list` and `erase`. Its `ttl` is its answer's lifetime, and the age of
    the oldest answer that it accepts. A deep copy shares the cache, and a pickle holds its location and the
    settings.

    Args:
        cache: A folder, "memory://" or "redis://…". By default `PROMPT_CACHE_URL`, or else the
            user's cache folder.
        ttl: Seconds that a response lives from when it is stored, or None for no limit.
        semantic: True, or the name of a sentence-transformers model, to match the last user text by meaning.
        threshold: The least cosine similarity of a semantic hit. Many questions above it are still refused.
        verifier: Given the question asked and the one matched, has the last word on a semantic hit.
        budget: Byte limits.
        store_if: Given a request and its sound answer, says whether to store that. A call may give its own.
        excerpt: How many characters of each text of a request are stored, for `show` and `explain`.
    """

    def __init__(
        self,
        cache: Location = None,
        ttl: float | None = 86_400,
        semantic: bool | str = False,
        *,
        threshold: float = DEFAULT_THRESHOLD,
        verifier: Callable[[str, str], bool] | None = None,
        budget: Budget | None = None,
        store_if: StoreIf | None = None,
        excerpt: int = 200,
    ) -> None:
        if not 0 < threshold <= 1:
            raise ValueError(f"A threshold is a cosine similarity above 0 and up to 1, not {threshold!r}.")
        if verifier and not semantic:
            raise ValueError("A verifier checks semantic hits, so it needs semantic=True.")
        if not isinstance(excerpt, int) or excerpt < 0:
            raise ValueError(f"An excerpt is a number of characters, from 0, not {excerpt!r}.")
        self._location = location = resolve_location(cache)
        # Over a store there is no hot tier, so that another process's refresh or report holds at once.
        namespace = Namespace(
            "responses", default_hot_bytes=64 * MB if location == MEMORY else 0, followed=True
        )
        self.cache: Cache[Entry] = Cache(namespace, EntryCodec(), location, budget=budget, ttl=ttl)
        self._matcher: Matcher | None = None
        if semantic:
            with needing_extra("semantic", "Matching by meaning"):
                from text_cache.semantic import matcher

            model = DEFAULT_MODEL if semantic is True else str(semantic)
            self._matcher = matcher.Matcher(self.cache, location, model, threshold, verifier)
        self._store = ResponseStore(self.cache, self._matcher, checked_ttl(ttl), excerpt)
        self._store_if = store_if
        self._pending = Pending()

    def get(
        self, request: Mapping[str, Any], *, salt: str | None = None, endpoint: str = "", sample: int = 0
    ) -> Hit | None:
        return self._store.get(Call.of(request, salt, endpoint, sample))

    def put(
        self,
        request: Mapping[str, Any],
        response: Any,
        *,
        salt: str | None = None,
        endpoint: str = "",
        sample: int = 0,
        tags: Tags = (),
        ttl: float | None = None,
    ) -> None:
        """Store any JSON data, unjudged. Its `usage`, if it has one, is what a hit counts as saved."""
        call = Call.of(request, salt, endpoint, sample, tags, ttl)
        self._store.put(call, response, usage_of(response))
        self.cache.count(sent_counts(call.request.model, usage_of(response)))

    def get_or_call(
        self,
        request: Request,
        call: Callable[[Request], Any],
        *,
        salt: str | None = None,
        endpoint: str = "",
        bypass: bool = False,
        refresh: bool = False,
        sample: int = 0,
        tags: Tags = (),
        ttl: float | None = None,
        store_if: StoreIf | None = None,
    ) -> Any:
        """The response, from `call(request)` only on a miss. Threads with equal requests make one call.

        `bypass` neither reads nor stores. `refresh` calls, and replaces what is stored.
        """

        async def blocking(request: Request) -> Any:
            return call(request)

        keyed = None if bypass else Call.of(request, salt, endpoint, sample, tags, ttl)
        return run_blocking(self._get_or_call(request, keyed, blocking, refresh, store_if, Blocking()))

    async def aget_or_call(
        self,
        request: Request,
        call: Callable[[Request], Awaitable[Any]],
        *,
        salt: str | None = None,
        endpoint: str = "",
        bypass: bool = False,
        refresh: bool = False,
        sample: int = 0,
        tags: Tags = (),
        ttl: float | None = None,
        store_if: StoreIf | None = None,
    ) -> Any:
        """`get_or_call` with an async `call`. Tasks of one event loop with equal requests make one call."""
        keyed = None if bypass else Call.of(request, salt, endpoint, sample, tags, ttl)
        return await self._get_or_call(request, keyed, call, refresh, store_if, Awaiting())

    def report(self, hit: Hit) -> None:
        """Never serve this wrong hit again. An exact one is deleted; a semantic one keeps its question."""
        self._store.report(hit)

    def wrap(
        self,
        client: Client,
        *,
        salt: str | None = None,
        breakpoints: bool | None = None,
        on_hit: Callable[[Hit], object] | None = None,
        tags: Tags = (),
        store_if: StoreIf | None = None,
    ) -> Client:
        """A copy of an OpenAI or Anthropic client, sync or async, whose calls go through this cache.

        A miss asks the provider to cache the stable start of its prompt, unless `breakpoints` is False.
        OpenAI's fields for that go only to OpenAI's own hosts, unless it is True.
        """
        return clients.wrapped(client, self._settings(salt, breakpoints, on_hit, tags, store_if, True))

    def http_client(
        self,
        client: Any = None,
        *,
        salt: str | None = None,
        breakpoints: bool | None = None,
        on_hit: Callable[[Hit], object] | None = None,
        tags: Tags = (),
        store_if: StoreIf | None = None,
        share_between_keys: bool = False,
    ) -> Any:
        """An HTTP client that caches what `wrap` does, for any framework that takes one.

        It is of the same kind as `client`, which does the sending: sync or async, of httpx2 or of httpx. The
        default is an `httpx2.Client`. Each credential has its own entries, unless `share_between_keys`.
        """
        settings = self._settings(salt, breakpoints, on_hit, tags, store_if, share_between_keys)
        return clients.caching_client(client, settings)

    def list(
        self,
        *,
        salt: str | None = None,
        tag: str | None = None,
        model: str | None = None,
        older_than: float | None = None,
    ) -> Sequence[StoredResponse]:
        """The entries that meet all given conditions, newest first, without their responses."""
        found = (StoredResponse.of(*one) for one in Selection(salt, tag, model, older_than).of(self.cache))
        return sorted(found, key=lambda entry: entry.stored_at or 0, reverse=True)

    def show(self, key: str) -> StoredResponse:
        """The entry whose key starts so, with its response."""
        return StoredResponse.of(*entry_at(self.cache, key), with_response=True)

    def erase(
        self,
        key: str | None = None,
        *,
        salt: str | None = None,
        tag: str | None = None,
        model: str | None = None,
        older_than: float | None = None,
    ) -> int:
        """Delete one entry, or those that meet all given conditions, and return how many went.

        Raises `OSError` if the store failed meanwhile, since entries may then be left.
        """
        selection = Selection(salt, tag, model, older_than)
        if bool(key) == (selection != Selection()):
            raise ValueError("Say what to erase: either a key, or any of a salt, a tag, a model and an age.")
        errors = self.cache.stats.errors
        keys = [entry_at(self.cache, key)[0]] if key else [found for found, _ in selection.of(self.cache)]
        self.cache.delete_many(keys)
        if keys:
            delete_snapshots(self._location)
        if self.cache.stats.errors > errors:
            raise OSError("The store failed, so entries may be left. Erase them again when it works.")
        return len(keys)

    def explain(
        self,
        request: Mapping[str, Any] | str,
        *,
        salt: str | None = None,
        endpoint: str = "",
        sample: int = 0,
    ) -> misses.Explanation:
        """How a request, or that of the entry with this key, differs from the nearest other stored one."""
        if not isinstance(request, str):
            call = Call.of(request, salt, endpoint, sample)
            asked = excerpt(call.request.fields, self._store.excerpt_characters)
            return misses.nearest(asked, call.context, every_entry(self.cache))
        key, entry = entry_at(self.cache, request)
        if entry.details is None:
            raise ValueError("An earlier release stored that entry, without its request.")
        others = (other for other in every_entry(self.cache) if other[0] != key)
        return misses.nearest(json.loads(entry.details.request), entry.details.context, others)

    def savings(self, prices: Prices | Mapping[str, Prices] | None = None) -> Savings:
        """What replays and the providers' prompt caching have saved, over all processes that share the store.

        Give one set of prices, or a set for each model. Without any, the unit is an uncached input token.
        """
        return Savings.of(self.cache.shared_counters(), prices or Prices())

    def provider_usage(self, prices: Prices | None = None) -> ProviderUsage:
        """The input tokens of the calls that this object's wrapped clients have sent."""
        return ProviderUsage.of(self.cache.stats.counters, prices or Prices())

    async def _get_or_call(
        self,
        request: Request,
        keyed: Call | None,
        call: Callable[[Request], Awaitable[Any]],
        refresh: bool,
        store_if: StoreIf | None,
        waiter: Waiter,
    ) -> Any:
        if keyed is None:
            self.cache.count({"bypasses": 1})
            return await call(request)

        async def answer() -> Any:
            if not refresh and (hit := await waiter.offload(self._store.get, keyed)):
                return hit.response
            response = await call(request)
            await waiter.offload(partial(self._keep, request, keyed, response, store_if or self._store_if))
            return response

        # We can't tell whether a failure is the provider's or that one call's, so one waiter tries again.
        return await (
            answer() if refresh else self._pending.take_turn(keyed.request.key, waiter, answer, retries=1)
        )

    def _keep(self, request: Any, call: Call, response: Any, store_if: StoreIf | None) -> None:
        self.cache.count(sent_counts(call.request.model, usage_of(response)))
        if self._store.accepts(Answer.of(response).flaw(call.request.fields), store_if, request, response):
            self._store.put_or_warn([(call, response, usage_of(response))])

    def _settings(
        self,
        salt: str | None,
        breakpoints: bool | None,
        on_hit: Callable[[Hit], object] | None,
        tags: Tags,
        store_if: StoreIf | None,
        shares_between_keys: bool,
    ) -> Settings:
        if not isinstance(salt, str | None):
            raise TypeError("A salt is a string.")
        store_if, tags = store_if or self._store_if, checked_tags(tags)
        return Settings(
            self._store, self._pending, salt, breakpoints, on_hit, tags, store_if, shares_between_keys
        )
