"""`ResponseCache`: a response is paid for once."""

import json
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from cache_core import Budget, Cache, Namespace
from cache_core.budget import MB
from cache_core.stores.locations import MEMORY, Location, resolve_location
from text_cache.hosted.usage import Prices, ProviderUsage, billed_tokens
from text_cache.responses.entries import Entry, EntryCodec
from text_cache.responses.pending import Pending
from text_cache.responses.requests import KeyedRequest, Unmatchable

if TYPE_CHECKING:
    from text_cache.semantic.matcher import Matcher

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_THRESHOLD = 0.8
MAX_RESPONSE_BYTES = 64 * MB

Request = TypeVar("Request", bound=Mapping[str, Any])
Client = TypeVar("Client")


@dataclass(frozen=True)
class Hit:
    response: Any
    kind: Literal["exact", "semantic"]
    score: float = 1.0
    question: str | None = None  # The stored question that a semantic hit matched.
    _key: str = field(default="", repr=False)
    _asked: str | None = field(default=None, repr=False)


class ResponseCache:
    """Replays responses for equal requests and, if asked to, for questions that mean the same.

    All methods are safe from several threads. Only calls with equal `salt` and `endpoint` share responses.
    A deep copy shares the cache, and a pickle holds its location and the settings.

    Args:
        cache: A folder, "memory://" or "redis://…". By default `PROMPT_CACHE_URL`, or else the
            user's cache folder.
        ttl: Seconds that a response lives from when it is stored, or None for no limit.
        semantic: True, or the name of a sentence-transformers model, to match the last user text by meaning.
        threshold: The least cosine similarity of a semantic hit. Guards refuse many questions above it.
        verifier: Given the question asked and the one matched, has the last word on a semantic hit.
        budget: Byte limits.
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
    ) -> None:
        if not 0 < threshold <= 1:
            raise ValueError(f"A threshold is a cosine similarity above 0 and up to 1, not {threshold!r}.")
        if verifier and not semantic:
            raise ValueError("A verifier checks semantic hits, so it needs semantic=True.")
        location = resolve_location(cache)
        # Over a store there is no hot tier, so that another process's refresh or report holds at once.
        namespace = Namespace(
            "responses", default_hot_bytes=64 * MB if location == MEMORY else 0, followed=True
        )
        self.cache: Cache[Entry] = Cache(namespace, EntryCodec(), location, budget=budget, ttl=ttl)
        self._matcher: Matcher | None = None
        if semantic:
            model = DEFAULT_MODEL if semantic is True else str(semantic)
            self._matcher = _matcher_class()(self.cache, location, model, threshold, verifier)
        self._pending = Pending()

    def get(self, request: Mapping[str, Any], *, salt: str | None = None, endpoint: str = "") -> Hit | None:
        return self._get(KeyedRequest(request, endpoint, salt))

    def put(
        self, request: Mapping[str, Any], response: Any, *, salt: str | None = None, endpoint: str = ""
    ) -> None:
        """`response` is JSON data. Its `usage`, if it has one, is what a hit counts as saved."""
        self._put(KeyedRequest(request, endpoint, salt), response, billed_tokens(response))

    def get_or_call(
        self,
        request: Request,
        call: Callable[[Request], Any],
        *,
        salt: str | None = None,
        endpoint: str = "",
        bypass: bool = False,
        refresh: bool = False,
    ) -> Any:
        """The response, from `call(request)` only on a miss. Threads with equal requests make one call.

        `bypass` neither reads nor stores. `refresh` calls, and replaces what is stored.
        """
        if bypass:
            self.cache.count({"bypasses": 1})
            return call(request)
        identity = KeyedRequest(request, endpoint, salt)
        with self._pending.one_for(identity.key, threading.RLock):
            if not refresh and (hit := self._get(identity)):
                return hit.response
            response = call(request)
            if not (isinstance(response, dict) and response.get("error")):
                self._put_or_warn(identity, response, billed_tokens(response))
            return response

    def report(self, hit: Hit) -> None:
        """Never serve this wrong hit again. An exact one is deleted; a semantic one keeps its question."""
        if self._matcher and hit._asked is not None and hit.question is not None:
            self._matcher.report(hit._asked, hit.question)
        else:
            self.cache.delete(hit._key)

    def wrap(
        self,
        client: Client,
        *,
        salt: str | None = None,
        breakpoints: bool = True,
        on_hit: Callable[[Hit], object] | None = None,
    ) -> Client:
        """A copy of an OpenAI or Anthropic client, sync or async, whose chat calls go through this cache.

        With `breakpoints`, a miss asks the provider to cache the stable start of its prompt.
        """
        from text_cache.hosted.clients import wrapped
        from text_cache.hosted.exchange import Settings

        return wrapped(client, Settings(self, salt, breakpoints, on_hit))

    def provider_usage(self, prices: Prices | None = None) -> ProviderUsage:
        """The input tokens of the calls that this object's wrapped clients have sent."""
        return ProviderUsage.of(self.cache.stats.counters, prices or Prices())

    def _get(self, identity: KeyedRequest) -> Hit | None:
        found, fetched = self.cache.peek_many([identity.key])
        if entry := found.get(identity.key):
            return self._counted(Hit(json.loads(entry.body), "exact", _key=identity.key), entry, not fetched)
        refusals: Counter[str] = Counter()
        try:
            if self._matcher:
                asked = self._matcher.question(identity)
                for key, entry, score, refusal in self._matcher.candidates(asked):
                    if refusal is None and entry.question:
                        hit = Hit(
                            json.loads(entry.body), "semantic", score, entry.question.text, key, asked.text
                        )
                        return self._counted(hit, entry, self.cache.namespace.default_hot_bytes > 0)
                    refusals = refusals or Counter([f"refused: {refusal}"])  # The nearest one's.
        except Unmatchable as reason:
            refusals[f"refused: {reason}"] = 1
        self.cache.count({"misses": 1, **refusals})
        return None

    def _counted(self, hit: Hit, entry: Entry, was_hot: bool) -> Hit:
        self.cache.touch([hit._key])
        self.cache.count({"hits": 1, f"{hit.kind}_hits": 1, "tokens_saved": entry.tokens}, hot_hits=was_hot)
        return hit

    def _put(self, identity: KeyedRequest, response: Any, tokens: int) -> None:
        try:
            body = json.dumps(response).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise TypeError(
                f"A response is JSON data: {error}. For an SDK's object, use its .to_dict()."
            ) from error
        if len(body) > MAX_RESPONSE_BYTES:
            raise ValueError(
                f"A response of {len(body):,} bytes is over the limit of {MAX_RESPONSE_BYTES:,}."
            )
        question = None
        with suppress(Unmatchable):
            question = self._matcher.question(identity) if self._matcher else None
        self.cache.put(identity.key, Entry(body, tokens, question))
        if self._matcher and question:
            self._matcher.add(identity.key, question)

    def _put_or_warn(self, identity: KeyedRequest, response: Any, tokens: int) -> None:
        """The response has been paid for, so the caller gets it even if it can't be stored."""
        try:
            self._put(identity, response, tokens)
        except (TypeError, ValueError) as error:
            self.cache.delete(identity.key)  # After a refresh, the former response is outdated.
            warnings.warn(f"A response is not cached. {error}", stacklevel=3)


def _matcher_class() -> type["Matcher"]:
    try:
        from text_cache.semantic.matcher import Matcher
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'Semantic matching needs {error.name}. Install the "semantic" extra.'
        ) from error
    return Matcher
