"""Why a request missed: how it differs from the nearest stored one."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from text_cache.responses.entries import Entry

MAX_SHOWN_DIFFERENCES = 10
_CREDENTIALS = ("(credential)", "api_key")  # A recording is replayed under any.
_OWNERS = (*_CREDENTIALS, "(salt)", "(header x-cache-salt)")


class OfflineError(LookupError):
    """A request has no recording, and the cache is offline."""


class Difference(NamedTuple):
    place: str  # Such as "temperature" or "messages[0].content". A salt or a header is shown as a hash.
    stored: Any  # None where it is absent.
    asked: Any

    @property
    def size(self) -> int:
        """A changed setting is a smaller step than a changed word, and a word than a sentence."""
        stored, asked = (set(one.split()) if isinstance(one, str) else set() for one in self[1:])
        return 1 + len(stored ^ asked)

    def __str__(self) -> str:
        stored, asked = ("absent" if one is None else json.dumps(one, ensure_ascii=False) for one in self[1:])
        return f"{self.place}: stored {stored}, asked {asked}"


@dataclass(frozen=True)
class Explanation:
    key: str | None  # The nearest entry's, if there is any.
    differences: tuple[Difference, ...] = ()

    def __str__(self) -> str:
        if self.key is None:
            return "There is no stored request to compare with."
        if not self.differences:
            return f"The entry {self.key[:12]} has this very request."
        lines = [f"  {difference}" for difference in self.differences[:MAX_SHOWN_DIFFERENCES]]
        if more := self.differences[MAX_SHOWN_DIFFERENCES:]:
            lines.append(f"  and {len(more):,} more")
        return "\n".join([f"The nearest entry, {self.key[:12]}, differs in:", *lines])


def nearest(
    request: Any, context: Mapping[str, str], entries: Iterable[tuple[str, Entry]], is_private: bool = False
) -> Explanation:
    """`request` is an excerpt. Of equally near entries, the newest is taken.

    If it `is_private`, nothing is told of what was asked with another credential or salt.
    """
    asked = _flattened(request, context)
    best: tuple[tuple[float, float], Explanation] = (float("inf"), 0), Explanation(None)
    for key, entry in entries:
        if details := entry.details:
            stored = _flattened(json.loads(details.request), details.context)
            places = [p for p in asked | stored if key != details.recording_key or p not in _CREDENTIALS]
            pairs = (Difference(place, stored.get(place), asked.get(place)) for place in places)
            differences = tuple(pair for pair in pairs if repr(pair.stored) != repr(pair.asked))
            is_anothers = {one.place in _OWNERS for one in differences}
            if is_private and is_anothers == {True, False}:
                continue
            if (rank := (sum(one.size for one in differences), -details.stored_at)) < best[0]:
                best = rank, Explanation(key, differences)
    return best[1]


def _flattened(request: Any, context: Mapping[str, str]) -> dict[str, Any]:
    return dict(_leaves(request, "")) | {f"({name})": value for name, value in context.items()}


def _leaves(value: Any, place: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for name, inner in value.items():
            yield from _leaves(inner, f"{place}.{name}" if place else name)
    elif isinstance(value, list) and value:
        for number, inner in enumerate(value):
            yield from _leaves(inner, f"{place}[{number}]")
    else:
        yield place, value
