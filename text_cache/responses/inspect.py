"""Looking into the cache: choosing stored responses, and telling how a missed request differs from them."""

import json
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any, NamedTuple, Self

from cache_core import Cache
from text_cache.responses.request import (
    ADDRESS_PARTS,
    ENDPOINT_PARTS,
    Call,
    digest,
    excerpt,
    hidden_divergence,
    is_key_header,
    is_same_text,
    shown_address,
    without_checkpoints,
)
from text_cache.responses.store import LATEST, Details, ResponseEntry, ResponseStore, every_entry

SALT_PARTS = ("salt", "header x-cache-salt")

MAX_SHOWN_CHARACTERS = 500  # Of a list or an object. A text is an excerpt already.
# In the order in which they shape the prompt. The settings after the system text invalidate only the turns.
_PROMPT_FIELDS = (
    *("model", "tools", "functions", "response_format", "text", "system", "instructions"),
    *("prompt", "previous_response_id"),
    *("tool_choice", "thinking", "output_config", "reasoning", "reasoning_effort"),
    *("messages", "input"),
)
_MARKERS = ("cache_control", "prompt_cache_breakpoint")
_SHOWN_AS_JSON = (".input_schema", ".parameters", ".schema", ".input")  # In the order that it came in.

View = Callable[[Any, Any, str], tuple[Any, Any]]

MAX_SHOWN_DIFFERENCES = 10
_CREDENTIALS = ("(credential)", "api_key")  # A recording is replayed under any.
_ENDPOINT = "(endpoint)"
_OWNERS = (*_CREDENTIALS, "(salt)", "(header x-cache-salt)")


@dataclass(frozen=True)
class StoredResponse:
    """An entry of the first release has only its key, its tokens and its response."""

    key: str
    tokens: int
    model: str | None = None
    tags: tuple[str, ...] = ()
    stored_at: float | None = None  # Seconds since the epoch.
    expires_at: float | None = None
    request: Any = None  # With long texts cut short, and without credentials.
    response: Any = None  # Only `show` fills this in. A stream is a list of its events.

    @classmethod
    def of(cls, key: str, entry: ResponseEntry, with_response: bool = False) -> Self:
        response = json.loads(entry.body) if with_response else None
        if (details := entry.details) is None:
            return cls(key, entry.tokens, response=response)
        request = json.loads(without_checkpoints(details.request))
        times = details.stored_at, details.expires_at
        return cls(key, entry.tokens, details.model, tuple(details.tags), *times, request, response)


@dataclass(frozen=True)
class Selection:
    """Entries that meet all of the given conditions."""

    salt: str | None = None
    tag: str | None = None
    model: str | None = None
    older_than: float | None = None

    def __post_init__(self) -> None:
        if not all(isinstance(condition, str | None) for condition in (self.salt, self.tag, self.model)):
            raise TypeError("A salt, a tag and a model are strings.")
        if self.older_than is not None and not (
            isinstance(self.older_than, int | float) and self.older_than >= 0
        ):
            raise ValueError(f"older_than is a number of seconds, not {self.older_than!r}.")

    def of(self, cache: Cache[ResponseEntry]) -> Iterator[tuple[str, ResponseEntry]]:
        now, salt = time.time(), None if self.salt is None else digest(self.salt)
        needs_details, skipped = (self.salt, self.tag, self.model) != (None, None, None), 0
        for key, entry in every_entry(cache):
            if (details := entry.details) is None:  # Its age is unknown, so it counts as old.
                skipped += needs_details
                is_chosen = not needs_details
            else:
                is_chosen = (
                    (salt is None or salt in map(details.context.get, SALT_PARTS))
                    and self.tag in (None, *details.tags)
                    and self.model in (None, details.model)
                    and (self.older_than is None or now - details.stored_at >= self.older_than)
                )
            if is_chosen:
                yield key, entry
        if skipped:
            warnings.warn(
                f"{skipped:,} entries were passed over: an earlier release stored them, with no salt, "
                "tag or model on record. Choosing by age alone includes them.",
                stacklevel=2,
            )


def entry_at(cache: Cache[ResponseEntry], start_of_key: str) -> tuple[str, ResponseEntry]:
    keys = [key for key in cache.keys() if key.startswith(start_of_key)]  # noqa: SIM118
    if len(keys) > 1:
        raise ValueError(f"{len(keys):,} keys start with {start_of_key!r}. Give more of the key.")
    for found in cache.peek_many(keys)[0].items():
        return found
    raise ValueError(f"No stored response has the key {start_of_key!r}. It may have expired.")


@contextmanager
def raising_store_errors(
    cache: Cache[ResponseEntry], remedy: str = "Try again when it works."
) -> Iterator[None]:
    """Raise if the store fails meanwhile, where it would otherwise look empty."""
    errors = cache.stats.errors
    try:
        yield
    finally:
        if cache.stats.errors > errors:
            raise OSError(f"The store failed. {remedy}")


class Difference(NamedTuple):
    place: str  # Such as "temperature" or "messages[0].content". A salt or a header is shown as a hash.
    stored: Any  # None where it is absent.
    asked: Any

    @property
    def size(self) -> int:
        """A changed setting is a smaller step than a changed word, and a word than a sentence."""
        stored, asked = (set(str(v).split() if isinstance(v, str | list | dict) else ()) for v in self[1:])
        return 1 + len(stored ^ asked)

    def __str__(self) -> str:
        return f"{self.place}: stored {_shown(self.stored)}, asked {_shown(self.asked)}"


def differences(stored: Any, asked: Any, place: str = "", view: View | None = None) -> Iterator[Difference]:
    """Yield each place where two JSON values part. `view` rewrites each pair before it is compared."""
    if view:
        stored, asked = view(stored, asked, place)
    if isinstance(stored, dict) and isinstance(asked, dict):
        for name in asked | stored:
            yield from differences(
                stored.get(name), asked.get(name), f"{place}.{name}" if place else name, view
            )
    elif isinstance(stored, list | tuple) and isinstance(asked, list | tuple):
        for number, (stored_item, asked_item) in enumerate(zip_longest(stored, asked)):
            yield from differences(stored_item, asked_item, f"{place}[{number}]", view)
    elif stored != asked or str(stored) != str(asked):  # A model reads 1, 1.0 and True as different tokens.
        yield Difference(place, stored, asked)


def first_difference(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> str | None:
    """Return the place where two requests' prompts first part, such as "tools[2].description".

    Return None if one has all the other's turns, and perhaps more. Cache markers are ignored.
    """
    for name in _PROMPT_FIELDS:
        for place, stored, _ in differences(earlier.get(name), later.get(name), name, _as_the_model_reads):
            return f"{place} (the order of its keys)" if isinstance(stored, KeysView) else place
    return None


def _as_the_model_reads(stored: Any, asked: Any, place: str) -> tuple[Any, Any]:
    stored, asked = (value.to_dict() if hasattr(value, "to_dict") else value for value in (stored, asked))
    if place in ("messages", "input") and all(isinstance(turns or [], list) for turns in (stored, asked)):
        stored, asked = stored or [], asked or []
        return stored[: len(asked)], asked[: len(stored)]
    if isinstance(stored, str) != isinstance(asked, str):
        return _as_text(stored), _as_text(asked)
    if not (isinstance(stored, Mapping) and isinstance(asked, Mapping)):
        return stored, asked
    stored, asked = ({n: v for n, v in fields.items() if n not in _MARKERS} for fields in (stored, asked))
    if list(stored) != list(asked) and stored == asked and any(name in place for name in _SHOWN_AS_JSON):
        return stored.keys(), asked.keys()
    absent = dict.fromkeys(stored | asked, ...)  # In a prompt, a null is not the same as no field.
    return absent | stored, absent | asked


def _as_text(content: Any) -> Any:
    """A lone text block is the same as its text."""
    is_lone = isinstance(content, list) and len(content) == 1 and isinstance(content[0], Mapping)
    return content[0].get("text", content) if is_lone else content


def _shown(value: Any) -> str:
    text = "absent" if value is None else without_checkpoints(json.dumps(value, ensure_ascii=False))
    is_long = len(text) > MAX_SHOWN_CHARACTERS and not isinstance(value, str)
    return f"{text[:MAX_SHOWN_CHARACTERS]}…" if is_long else text


class OfflineError(LookupError):
    """A request has no recording, and the cache is offline."""


@dataclass(frozen=True)
class Explanation:
    key: str | None  # The nearest entry's, if there is any.
    differences: tuple[Difference, ...] = ()
    # By place, what to say of a difference that lies in hashes.
    _descriptions: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)

    def __str__(self) -> str:
        if self.key is None:
            return "There is no stored request to compare with."
        if not self.differences:
            return f"The entry {self.key[:12]} has this very request."
        lines = [
            f"  {found.place}: {self._descriptions[found.place]}"
            if found.place in self._descriptions
            else f"  {found}"
            for found in self.differences[:MAX_SHOWN_DIFFERENCES]
        ]
        if more := self.differences[MAX_SHOWN_DIFFERENCES:]:
            lines.append(f"  and {len(more):,} more")
        return "\n".join([f"The nearest entry, {self.key[:12]}, differs in:", *lines])


def offline_message(store: ResponseStore, call: Call, bypass_reason: str | None, is_private: bool) -> str:
    """Note a miss of an offline cache, and say how the request differs from the nearest recording."""
    store.note_unanswered(call)
    explanation = explain_call(store, call, is_private)
    message = f"The cache is offline, and this request has no recording. {explanation}"
    if is_private and explanation.key is None:
        message += " Requests with another credential or salt aren't compared."
    if bypass_reason:
        message += (
            f"\nA recording run passes such a request on ({bypass_reason}), unless it is marked replayable."
        )
    return message


def explain_call(store: ResponseStore, call: Call, is_private: bool = False) -> Explanation:
    """Do as `_nearest`. The whole request is at hand, so also quote it where its excerpt shows nothing."""
    characters = store.excerpt_characters
    asked = excerpt(call.request.fields, characters)
    explanation = _nearest(asked, call.context, every_entry(store.cache), is_private)
    whole_texts = {place: text for place, _, text in differences(asked, call.request.fields)}
    descriptions = dict(explanation._descriptions)
    for difference in explanation.differences:
        place = difference.place
        if place == _ENDPOINT and difference.stored and (address := shown_address(call.origin().address)):
            descriptions[place] = f"{descriptions.get(place, 'the address differs')}, asked {address}"
        elif divergence := _hidden_divergence(difference):
            rest = whole_texts.get(place, difference.asked)[divergence[0] :]
            quote = json.dumps(f"…{rest[:characters]}{'…' * (len(rest) > characters)}", ensure_ascii=False)
            descriptions[place] += f", asked {quote}" if rest else ", where the asked one ends"
    return replace(explanation, _descriptions=descriptions)


def explain_miss(store: ResponseStore, key: str | None) -> Explanation:
    """Do as `_nearest`, for the request with that key, or else for the latest one that missed."""
    own_key, details = _missed_request(store, key)
    others = ((other, entry) for other, entry in every_entry(store.cache) if other != own_key)
    return _nearest(json.loads(details.request), details.context, others)


def _missed_request(store: ResponseStore, key: str | None) -> tuple[str | None, Details]:
    """Return the key of the request's entry, if it has one, and its details."""
    unanswered = store.unanswered.get(LATEST)
    failed = unanswered.details if unanswered else None
    if key is not None:
        if unanswered and failed and json.loads(unanswered.body).startswith(key):
            return None, failed
        key, entry = entry_at(store.cache, key)
        if entry.details is None:
            raise ValueError("An earlier release stored that entry, without its request.")
        return key, entry.details
    missed: list[tuple[str | None, Details]] = [
        (stored_key, entry.details)
        for stored_key, entry in every_entry(store.cache)
        if entry.details and stored_key != entry.details.recording_key  # An import was no miss.
    ]
    if failed:
        missed.append((None, failed))
    if not missed:
        raise ValueError("No response is stored yet.")
    return max(missed, key=lambda miss: miss[1].stored_at)


def _nearest(
    request: Any,
    context: Mapping[str, str],
    entries: Iterable[tuple[str, ResponseEntry]],
    is_private: bool = False,
) -> Explanation:
    """Compare the excerpt of a request with the entries. Of equally near ones, the newest is taken.

    If it `is_private`, nothing is told of what was asked with another credential or salt.
    """
    asked = _with_context(request, context)
    best: tuple[tuple[float, float], Explanation] = (float("inf"), 0), Explanation(None)
    for key, entry in entries:
        if details := entry.details:
            stored = _with_context(json.loads(details.request), details.context)
            ignored = _CREDENTIALS if key == details.recording_key else ()
            compared = differences(stored, asked, view=_equate_excerpts)
            found = tuple(difference for difference in compared if difference.place not in ignored)
            if is_private and any(_names_owner(difference.place) for difference in found):
                continue  # Even to say that nothing else differs would confirm a guess.
            if (rank := (sum(difference.size for difference in found), -details.stored_at)) < best[0]:
                best = rank, Explanation(key, found, _descriptions(found, details.context, context))
    return best[1]


def _names_owner(place: str) -> bool:
    return place in _OWNERS or is_key_header(place.strip("()"))


def _with_context(request: Any, context: Mapping[str, str]) -> dict[str, Any]:
    return {**request, **{f"({name})": value for name, value in context.items() if name != ENDPOINT_PARTS}}


def _equate_excerpts(stored: Any, asked: Any, place: str) -> tuple[Any, Any]:
    """One text has many excerpts: they may be cut at any length, and may lack checkpoints."""
    is_same = isinstance(stored, str) and isinstance(asked, str) and is_same_text(stored, asked)
    return (stored, stored) if is_same else (stored, asked)


def _hidden_divergence(difference: Difference) -> tuple[int, int | None] | None:
    _, stored, asked = difference
    return hidden_divergence(stored, asked) if isinstance(stored, str) and isinstance(asked, str) else None


def _descriptions(
    found: Iterable[Difference], stored_context: Mapping[str, str], asked_context: Mapping[str, str]
) -> dict[str, str]:
    descriptions = {}
    for difference in found:
        if divergence := _hidden_divergence(difference):
            equal, end = divergence
            where = f"between characters {equal + 1:,} and {end:,}" if end else f"after character {equal:,}"
            descriptions[difference.place] = f"the texts part {where}"
    hashes = (context.get(ENDPOINT_PARTS, "").split() for context in (stored_context, asked_context))
    if changed := [
        part for part, stored, asked in zip(ADDRESS_PARTS, *hashes, strict=False) if stored != asked
    ]:
        descriptions[_ENDPOINT] = f"stored with another {' and '.join(changed)}"
    return descriptions
