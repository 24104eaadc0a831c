"""`ResponseCache`: a response is paid for once."""

import os
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from cache_core import Budget, Cache, Namespace
from cache_core.budget import MB
from cache_core.checks import checked_ttl
from cache_core.files import user_path
from cache_core.installs import needing_extra
from cache_core.stores.locations import MEMORY, Location, resolve_location
from text_cache.responses import inspect, recordings
from text_cache.responses.flow import Awaiting, Blocking, Caller, Options, SingleFlight, run_blocking
from text_cache.responses.http import clients
from text_cache.responses.http.deletions import MAX_RECENT_DELETIONS, RecentDeletions
from text_cache.responses.http.exchange import Settings
from text_cache.responses.inspect import Explanation, Selection, StoredResponse, raising_store_errors
from text_cache.responses.request import Call, StoreIf, checked_tags
from text_cache.responses.semantic.index import delete_snapshots
from text_cache.responses.store import LATEST, Hit, ResponseCodec, ResponseEntry, ResponseStore
from text_cache.responses.usage import SENT_INPUT, Prices, Savings, sent_counts, usage_of

if TYPE_CHECKING:
    from text_cache.responses.semantic.matcher import Matcher

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_THRESHOLD = 0.8
UNANSWERED = Namespace("unanswered", default_disk_bytes=16 * MB)

Request = TypeVar("Request", bound=Mapping[str, Any])
Client = TypeVar("Client")
Tags = str | Iterable[str]


class ResponseCache:
    """Replays responses for equal requests and, if asked to, for questions that mean the same.

    All methods are safe from several threads. Only calls with equal `salt`, `endpoint` and `sample` share
    responses. A call's `tags` are for `list` and `erase`. Its `ttl` is its answer's lifetime, and the age of
    the oldest answer that it accepts: 0 is no limit to either, and None leaves it to the cache. A deep copy
    shares the cache, and a pickle holds its location and the settings.

    Args:
        cache: A folder, "memory://" or "redis://…". By default `PROMPT_CACHE_URL`, or else the
            user's cache folder.
        ttl: Seconds that a response lives from when it is stored, or 0 or None for no limit.
        semantic: True, or the name of a sentence-transformers model, to match the last user text by meaning.
        threshold: The least cosine similarity of a semantic hit. Many questions above it are still refused.
        verifier: Given the question asked and the one matched, has the last word on a semantic hit.
        budget: Byte limits.
        store_if: Given a request and its sound answer, says whether to store that. A call may give its own.
        excerpt: How many characters of each text of a request are stored, for `show` and `explain`.
        offline: Never call. A miss is an error that says how the nearest stored request differs.
        keep_refusals: Also store and replay refused, filtered, empty and cut-off answers, as tests need.
        endings: More finish reasons that mean a whole answer. `cache stats` names the unknown ones.
        ignored_headers: More request headers that don't change the answer.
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
        offline: bool = False,
        keep_refusals: bool = False,
        endings: Tags = (),
        ignored_headers: Tags = (),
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
        self.cache: Cache[ResponseEntry] = Cache(namespace, ResponseCodec(), location, budget=budget)
        self._matcher: Matcher | None = None
        if semantic:
            with needing_extra("semantic", "Matching by meaning"):
                from text_cache.responses.semantic import matcher

            model = DEFAULT_MODEL if semantic is True else str(semantic)
            self._matcher = matcher.Matcher(self.cache, location, model, threshold, verifier)
        unanswered = Cache(
            replace(UNANSWERED, default_hot_bytes=namespace.default_hot_bytes), ResponseCodec(), location
        )
        self._store = ResponseStore(
            self.cache,
            self._matcher,
            checked_ttl(ttl),
            excerpt,
            unanswered,
            offline,
            keep_refusals,
            _names(endings),
        )
        self._store_if = store_if
        self._flights = SingleFlight()
        deletions: RecentDeletions = deque(maxlen=MAX_RECENT_DELETIONS)
        self._settings = partial(Settings, self._store, self._flights, deletions, _names(ignored_headers))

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
        self._store.put_many([(call, response, usage_of(response))])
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
        replayable: bool = False,
        sample: int = 0,
        tags: Tags = (),
        ttl: float | None = None,
        store_if: StoreIf | None = None,
    ) -> Any:
        """Return the response, from `call(request)` on a miss. Threads with equal requests make one call.

        `bypass` neither reads nor stores. `refresh` calls, and replaces what is stored. `replayable` caches a
        request whose answer may depend on more than itself, such as a web search.
        """

        async def blocking(request: Request) -> Any:
            return call(request)

        make_call = partial(Call.of, request, salt, endpoint, sample, tags, ttl)
        caller = Caller(self._store, self._flights, store_if or self._store_if, Blocking())
        options = Options(self._store.is_offline, bypass, refresh, replayable)
        return run_blocking(caller.get_or_call(request, options, make_call, blocking))

    async def aget_or_call(
        self,
        request: Request,
        call: Callable[[Request], Awaitable[Any]],
        *,
        salt: str | None = None,
        endpoint: str = "",
        bypass: bool = False,
        refresh: bool = False,
        replayable: bool = False,
        sample: int = 0,
        tags: Tags = (),
        ttl: float | None = None,
        store_if: StoreIf | None = None,
    ) -> Any:
        """Do as `get_or_call`, with an async `call`. A loop's tasks with equal requests make one call."""
        make_call = partial(Call.of, request, salt, endpoint, sample, tags, ttl)
        caller = Caller(self._store, self._flights, store_if or self._store_if, Awaiting())
        options = Options(self._store.is_offline, bypass, refresh, replayable)
        return await caller.get_or_call(request, options, make_call, call)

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
        share_between_keys: bool = False,
    ) -> Client:
        """Copy an OpenAI or Anthropic client, sync or async, so that its calls go through this cache.

        A miss asks the provider to cache the stable start of its prompt, unless `breakpoints` is False.
        OpenAI's fields for that go only to OpenAI's own hosts, unless it is True. Each credential has its own
        entries, unless `share_between_keys`.
        """
        store_if = store_if or self._store_if
        settings = self._settings(salt, breakpoints, on_hit, checked_tags(tags), store_if, share_between_keys)
        return clients.wrapped(client, settings)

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
        """Make an HTTP client that caches what `wrap` does, for any framework that takes one.

        It is of the same kind as `client`, which does the sending: sync or async, of httpx2 or of httpx. The
        default is an `httpx2.Client`. Each credential has its own entries, unless `share_between_keys`.
        """
        store_if = store_if or self._store_if
        settings = self._settings(salt, breakpoints, on_hit, checked_tags(tags), store_if, share_between_keys)
        return clients.caching_client(client, settings)

    def list(
        self,
        *,
        salt: str | None = None,
        tag: str | None = None,
        model: str | None = None,
        older_than: float | None = None,
    ) -> Sequence[StoredResponse]:
        """Return the entries that meet all given conditions, newest first, without their responses."""
        selection = Selection(salt, tag, model, older_than)
        with raising_store_errors(self.cache):
            found = [StoredResponse.of(key, entry) for key, entry in selection.of(self.cache)]
        return sorted(found, key=lambda entry: entry.stored_at or 0, reverse=True)

    def show(self, key: str) -> StoredResponse:
        """Return the entry whose key starts with `key`, with its response."""
        with raising_store_errors(self.cache):
            return StoredResponse.of(*inspect.entry_at(self.cache, key), with_response=True)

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
        with raising_store_errors(self.cache, "Entries may be left. Erase them again when it works."):
            chosen = [inspect.entry_at(self.cache, key)] if key else selection.of(self.cache)
            keys = [found for found, _ in chosen]
            self.cache.delete_many(keys)
            self._store.unanswered.delete(LATEST)
            if keys:
                delete_snapshots(self._location)
        return len(keys)

    def explain(
        self,
        request: Mapping[str, Any] | str | None = None,
        *,
        salt: str | None = None,
        endpoint: str = "",
        sample: int = 0,
    ) -> Explanation:
        """Tell how a request differs from the nearest other stored one.

        Give the request, or the key in a response's header. The default is the latest miss.
        """
        with raising_store_errors(self.cache):
            if request is not None and not isinstance(request, str):
                return inspect.explain_call(self._store, Call.of(request, salt, endpoint, sample))
            return inspect.explain_miss(self._store, request)

    def export_recordings(self, folder: str | os.PathLike[str], **conditions: Any) -> int:
        """Write the entries that meet `list`'s conditions as files, and return how many there were."""
        with raising_store_errors(self.cache):
            entries = (entry for _, entry in Selection(**conditions).of(self.cache))
            return recordings.write(user_path(folder), entries)

    def import_recordings(self, folder: str | os.PathLike[str]) -> int:
        """Load exported files, and return how many. They never expire, and answer under any credential."""
        entries = dict(recordings.read(user_path(folder)))
        with raising_store_errors(self.cache):
            self.cache.put_many(entries)
            if lost := len(entries.keys() - set(self.cache.keys())):
                raise ValueError(f"{lost:,} recordings don't fit in the cache's budget. Raise it.")
        return len(entries)

    def savings(self, prices: Prices | Mapping[str, Prices] | None = None) -> Savings:
        """Return what replays and providers' prompt caching saved, in all processes that share the store.

        Give one set of prices, or a set for each model. Without any, the unit is an uncached input token.
        """
        with raising_store_errors(self.cache):
            return Savings.of(self.cache.shared_counters(), prices or Prices())

    def provider_usage(self, prices: Prices | None = None) -> Savings:
        """Return what the providers' prompt caching saved on the input of the calls that this object sent."""
        sent = {name: n for name, n in self.cache.stats.counters.items() if name.endswith(SENT_INPUT)}
        return Savings.of(sent, prices or Prices())


def _names(given: Tags) -> frozenset[str]:
    return frozenset(name.strip().lower() for name in ([given] if isinstance(given, str) else given))
