"""A stored response, and finding, storing and counting them. Every way into the cache ends here."""

import json
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from cache_core import Cache, Codec, packing
from cache_core.budget import MB
from text_cache.responses.request import Call, KeyedRequest, Unmatchable, excerpt
from text_cache.responses.usage import replayed_counts, token_counts

MAX_RESPONSE_BYTES = 64 * MB
# The flaws that a test may expect.
REFUSALS = ("filtered", "empty", "cut off", "invalid JSON", "refused request")
LATEST = "latest"
ENTRIES_AT_ONCE = 500


class Question(NamedTuple):
    scope: str  # All else in the request, and the embedding model.
    text: str
    vector: NDArray[np.float32]


class Details(NamedTuple):
    """These facts serve to list, erase and explain an entry. Older entries have none."""

    stored_at: float
    expires_at: float | None
    model: str
    tags: list[str]
    context: dict[str, str]  # Hashes of the key's other parts, such as the salt.
    request: str  # An excerpt, as JSON that a hit needn't parse.
    output_tokens: int
    recording_key: str | None = None  # Its key as a recording, in which no credential has a part.
    flaw: str | None = None  # Of a refusal, which only a recording run keeps.
    status: int = 200


class ResponseEntry(NamedTuple):
    body: bytes  # JSON, so that each hit gets objects of its own.
    tokens: int  # What the response was billed.
    question: Question | None
    details: Details | None = None


class ResponseCodec(Codec[ResponseEntry]):
    def encode(self, value: ResponseEntry) -> bytes:
        body = np.frombuffer(value.body, np.uint8)
        notes = {"tokens": value.tokens, "details": value.details}
        if value.question is None:
            return packing.pack([body], notes)
        scope, text, vector = value.question
        return packing.pack([body, vector], notes | {"scope": scope, "question": text})

    def decode(self, data: memoryview) -> ResponseEntry:
        (body, *vector), notes = packing.unpack(data)
        question = Question(notes["scope"], notes["question"], vector[0].copy()) if vector else None
        details = Details(*notes["details"][: len(Details._fields)]) if notes.get("details") else None
        return ResponseEntry(body.tobytes(), notes["tokens"], question, details)

    def size(self, value: ResponseEntry) -> int:
        question, details = value.question, value.details
        return (
            len(value.body)
            + (len(question.text) + question.vector.nbytes if question else 0)
            + (len(details.request) if details else 0)
        )


@dataclass(frozen=True)
class Hit:
    response: Any
    kind: Literal["exact", "semantic"]
    score: float = 1.0
    question: str | None = None  # The stored question that a semantic hit matched.
    _key: str = field(default="", repr=False)
    _asked: str | None = field(default=None, repr=False)
    _details: Details | None = field(default=None, repr=False, compare=False)
    _body: bytes = field(default=b"", repr=False, compare=False)  # The response as it was stored.


Answered = tuple[Call, Any, Any]  # With its response and the provider's usage.


class QuestionMatcher(Protocol):
    """What `semantic.Matcher` does for the store."""

    def question(self, request: KeyedRequest) -> Question: ...
    def add(self, key: str, question: Question) -> None: ...
    def candidates(self, asked: Question) -> Iterator[tuple[str, ResponseEntry, float, str | None]]: ...
    def report(self, asked: str, matched: str) -> None: ...


@dataclass(frozen=True)
class ResponseStore:
    cache: Cache[ResponseEntry]
    matcher: QuestionMatcher | None
    ttl: float | None
    excerpt_characters: int
    unanswered: Cache[ResponseEntry]  # The latest request whose answer was not stored, for `explain`.
    is_offline: bool
    keeps_refusals: bool
    endings: frozenset[str]

    def get(self, call: Call) -> Hit | None:
        return self.get_many([call])[0]

    def get_many(self, calls: Sequence[Call]) -> list[Hit | None]:
        found, fetched = self.cache.peek_many([key for call in calls for key in call.keys])
        hits = [self._exact(call, call.keys, found, fetched) for call in calls]
        if missed := [call.recording_key for call, hit in zip(calls, hits, strict=True) if not hit]:
            found, fetched = self.cache.peek_many(missed)
        return [
            hit or self._exact(call, [call.recording_key], found, fetched) or self._by_meaning_or_miss(call)
            for call, hit in zip(calls, hits, strict=True)
        ]

    def put_many(self, answers: Sequence[Answered], flaw: str | None = None, status: int = 200) -> None:
        """Store the answers to calls of one lifetime."""
        entries = {answer[0].request.key: self._entry(*answer, flaw, status) for answer in answers}
        self.cache.put_many(entries, ttl=self._lifetime(answers[0][0]))
        for key, entry in entries.items():
            if self.matcher and entry.question:
                self.matcher.add(key, entry.question)
        self._delete([key for call, _, _ in answers for key in call.keys[1:]])

    def keep(
        self,
        answers: Sequence[Answered],
        flaw: str | None,
        is_wanted: Callable[[], object] | None,
        status: int = 200,
    ) -> None:
        """Store answers if they are sound and the caller's rule wants them, or else count the reason.

        They have been paid for, so nothing is raised.
        """
        if flaw and not (self.keeps_refusals and flaw in REFUSALS):
            self.cache.count({f"not stored: {flaw}": 1})
            self.note_unanswered(answers[0][0])
        elif is_wanted and not _store_if_accepts(is_wanted):
            self.cache.count({"not stored: store_if": 1})
        else:
            try:
                self.put_many(answers, flaw, status)
            except (TypeError, ValueError) as error:
                # After a refresh, the former response is outdated.
                self._delete([key for call, _, _ in answers for key in call.keys])
                warnings.warn(f"A response is not cached. {error}", stacklevel=2)

    def note_unanswered(self, call: Call) -> None:
        entry = self._entry(replace(call, by_meaning=False), call.request.key, None)
        self.unanswered.put_many({LATEST: entry}, ttl=self._lifetime(call))

    def count_bypass(self, reason: str | None) -> None:
        self.cache.count({"bypasses": 1, f"bypass: {reason}": 1})

    def delete_where(self, condition: Callable[[ResponseEntry], bool]) -> None:
        self._delete([key for key, entry in every_entry(self.cache) if condition(entry)])

    def report(self, hit: Hit) -> None:
        if self.matcher and hit._asked is not None and hit.question is not None:
            self.matcher.report(hit._asked, hit.question)
        else:
            self.cache.delete(hit._key)

    def _exact(
        self, call: Call, keys: list[str], found: dict[str, ResponseEntry], fetched: set[str]
    ) -> Hit | None:
        for key in keys:
            if (entry := found.get(key)) and self._is_usable(entry, call):
                hit = Hit(json.loads(entry.body), "exact", _key=key, _details=entry.details, _body=entry.body)
                return self._counted(hit, entry, call, key not in fetched)
        return None

    def _lifetime(self, call: Call) -> float | None:
        return self.ttl if call.ttl is None else call.ttl

    def _is_usable(self, entry: ResponseEntry, call: Call) -> bool:
        details = entry.details
        if call.ttl and not self.is_offline and (not details or time.time() - details.stored_at > call.ttl):
            return False
        if details and details.recording_key:
            flaw = details.flaw
        else:  # An earlier release stored it, under laxer rules.
            flaw = call.read(json.loads(entry.body)).flaw(call.request.fields, self.endings)
        if flaw and not ((self.keeps_refusals or self.is_offline) and flaw in REFUSALS):
            self.cache.count({f"not replayed: {flaw}": 1})
            return False
        return True

    def _by_meaning_or_miss(self, call: Call) -> Hit | None:
        refusals: Counter[str] = Counter()
        try:
            for asked, key, entry, score, refusal in self._candidates(call):
                if refusal is None and entry.question and self._is_usable(entry, call):
                    body, matched = json.loads(entry.body), entry.question.text
                    hit = Hit(body, "semantic", score, matched, key, asked.text, entry.details, entry.body)
                    return self._counted(hit, entry, call, self.cache.namespace.default_hot_bytes > 0)
                refusals = refusals or Counter([f"refused: {refusal or 'too old'}"])  # The nearest one's.
        except Unmatchable as reason:
            refusals[f"refused: {reason}"] = 1
        self.cache.count({"misses": 1, **refusals})
        return None

    def _candidates(self, call: Call) -> Iterator[tuple[Question, str, ResponseEntry, float, str | None]]:
        if self.matcher and call.by_meaning:
            for asked in map(self.matcher.question, call.variants):
                for candidate in self.matcher.candidates(asked):
                    yield asked, *candidate

    def _counted(self, hit: Hit, entry: ResponseEntry, call: Call, was_hot: bool) -> Hit:
        output_tokens = entry.details.output_tokens if entry.details else 0
        saved = replayed_counts(call.request.model, entry.tokens, output_tokens)
        self.cache.touch([hit._key])
        self.cache.count({"hits": 1, f"{hit.kind}_hits": 1, **saved}, hot_hits=was_hot)
        return hit

    def _entry(
        self, call: Call, response: Any, usage: Any, flaw: str | None = None, status: int = 200
    ) -> ResponseEntry:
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
            if self.matcher and call.by_meaning and not flaw:
                question = self.matcher.question(call.request)
        now, ttl, tokens = time.time(), self._lifetime(call), token_counts(usage)
        expires_at = now + ttl if ttl else None
        facts = call.request.model, call.tags, call.context, request, tokens["output"], call.recording_key
        details = Details(now - call.age, expires_at, *facts, flaw, status)
        return ResponseEntry(body, sum(tokens.values()), question, details)

    def _delete(self, keys: list[str]) -> None:
        """Delete only the keys that are present, because a deletion costs far more than a look."""
        if keys and (present := self.cache.peek_many(keys)[0]):
            self.cache.delete_many(present)


def every_entry(cache: Cache[ResponseEntry]) -> Iterator[tuple[str, ResponseEntry]]:
    keys = cache.keys()
    for start in range(0, len(keys), ENTRIES_AT_ONCE):
        yield from cache.peek_many(keys[start : start + ENTRIES_AT_ONCE])[0].items()


def _store_if_accepts(rule: Callable[[], object]) -> bool:
    try:
        return bool(rule())
    except Exception as error:
        warnings.warn(f"A response is not cached, because store_if raised {error!r}.", stacklevel=2)
        return False
