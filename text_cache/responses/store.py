"""Finding, storing and counting responses. Every way into the response cache ends here."""

import json
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from cache_core import Cache
from cache_core.budget import MB
from text_cache.responses import usage as usages
from text_cache.responses.calls import Call, StoreIf
from text_cache.responses.entries import Details, Entry, Question
from text_cache.responses.excerpts import excerpt
from text_cache.responses.requests import KeyedRequest, Unmatchable

MAX_RESPONSE_BYTES = 64 * MB


@dataclass(frozen=True)
class Hit:
    response: Any
    kind: Literal["exact", "semantic"]
    score: float = 1.0
    question: str | None = None  # The stored question that a semantic hit matched.
    _key: str = field(default="", repr=False)
    _asked: str | None = field(default=None, repr=False)


class QuestionMatcher(Protocol):
    """What `semantic.Matcher` does for the store."""

    def question(self, identity: KeyedRequest) -> Question: ...
    def add(self, key: str, question: Question) -> None: ...
    def candidates(self, asked: Question) -> Iterator[tuple[str, Entry, float, str | None]]: ...
    def report(self, asked: str, matched: str) -> None: ...


@dataclass(frozen=True)
class ResponseStore:
    cache: Cache[Entry]
    matcher: QuestionMatcher | None
    ttl: float | None
    excerpt_characters: int

    def get(self, call: Call) -> Hit | None:
        return self.get_many([call])[0]

    def get_many(self, calls: Sequence[Call]) -> list[Hit | None]:
        found, fetched = self.cache.peek_many([one.key for call in calls for one in call.spellings])
        return [self._exact(call, found, fetched) or self._by_meaning_or_miss(call) for call in calls]

    def put(self, call: Call, response: Any, usage: Any) -> None:
        self.put_many([(call, response, usage)])

    def put_many(self, answers: Sequence[tuple[Call, Any, Any]]) -> None:
        """Calls of one lifetime, each with its response and the provider's usage."""
        entries = {call.request.key: self._entry(call, response, usage) for call, response, usage in answers}
        self.cache.put_many(entries, ttl=answers[0][0].ttl)
        for key, entry in entries.items():
            if self.matcher and entry.question:
                self.matcher.add(key, entry.question)
        self._delete([former.key for call, _, _ in answers for former in call.spellings[1:]])

    def put_or_warn(self, answers: Sequence[tuple[Call, Any, Any]]) -> None:
        """A response has been paid for, so the caller gets it even if it can't be stored."""
        try:
            self.put_many(answers)
        except (TypeError, ValueError) as error:
            # After a refresh, the former response is outdated.
            self._delete([one.key for call, _, _ in answers for one in call.spellings])
            warnings.warn(f"A response is not cached. {error}", stacklevel=2)

    def accepts(self, flaw: str | None, store_if: StoreIf | None, request: Any, response: Any) -> bool:
        """Whether to store an answer. A refusal is counted under its reason."""
        if flaw is None and store_if:
            try:
                flaw = None if store_if(request, response) else "store_if"
            except Exception as error:
                warnings.warn(f"A response is not cached, because store_if raised {error!r}.", stacklevel=2)
                flaw = "store_if"
        if flaw:
            self.cache.count({f"not stored: {flaw}": 1})
        return flaw is None

    def report(self, hit: Hit) -> None:
        if self.matcher and hit._asked is not None and hit.question is not None:
            self.matcher.report(hit._asked, hit.question)
        else:
            self.cache.delete(hit._key)

    def _exact(self, call: Call, found: dict[str, Entry], fetched: set[str]) -> Hit | None:
        for key in (one.key for one in call.spellings):
            if (entry := found.get(key)) and _is_fresh(entry, call):
                return self._counted(
                    Hit(json.loads(entry.body), "exact", _key=key), entry, call, key not in fetched
                )
        return None

    def _by_meaning_or_miss(self, call: Call) -> Hit | None:
        refusals: Counter[str] = Counter()
        try:
            for asked, key, entry, score, refusal in self._candidates(call):
                if refusal is None and entry.question and _is_fresh(entry, call):
                    hit = Hit(json.loads(entry.body), "semantic", score, entry.question.text, key, asked.text)
                    return self._counted(hit, entry, call, self.cache.namespace.default_hot_bytes > 0)
                refusals = refusals or Counter([f"refused: {refusal or 'too old'}"])  # The nearest one's.
        except Unmatchable as reason:
            refusals[f"refused: {reason}"] = 1
        self.cache.count({"misses": 1, **refusals})
        return None

    def _candidates(self, call: Call) -> Iterator[tuple[Question, str, Entry, float, str | None]]:
        if self.matcher and call.by_meaning:
            for asked in map(self.matcher.question, call.spellings):
                for candidate in self.matcher.candidates(asked):
                    yield asked, *candidate

    def _counted(self, hit: Hit, entry: Entry, call: Call, was_hot: bool) -> Hit:
        output_tokens = entry.details.output_tokens if entry.details else 0
        saved = usages.replayed_counts(call.request.model, entry.tokens, output_tokens)
        self.cache.touch([hit._key])
        self.cache.count({"hits": 1, f"{hit.kind}_hits": 1, **saved}, hot_hits=was_hot)
        return hit

    def _entry(self, call: Call, response: Any, usage: Any) -> Entry:
        try:
            body = json.dumps(response).encode()
            request = json.dumps(excerpt(call.request.fields, self.excerpt_characters))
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
            question = self.matcher.question(call.request) if self.matcher and call.by_meaning else None
        now, ttl, tokens = time.time(), call.ttl or self.ttl, usages.token_counts(usage)
        expires_at = now + ttl if ttl else None
        details = Details(
            now, expires_at, call.request.model, call.tags, call.context, request, tokens["output"]
        )
        return Entry(body, sum(tokens.values()), question, details)

    def _delete(self, keys: list[str]) -> None:
        """Looks first, because a deletion costs far more than a look."""
        if keys and (present := self.cache.peek_many(keys)[0]):
            self.cache.delete_many(present)


def _is_fresh(entry: Entry, call: Call) -> bool:
    return call.ttl is None or (
        entry.details is not None and time.time() - entry.details.stored_at <= call.ttl
    )
