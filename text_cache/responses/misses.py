"""Why a request missed: how it differs from the nearest stored one."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from text_cache.responses.differences import Difference, differences
from text_cache.responses.entries import ResponseEntry

MAX_SHOWN_DIFFERENCES = 10
_CREDENTIALS = ("(credential)", "api_key")  # A recording is replayed under any.
_OWNERS = (*_CREDENTIALS, "(salt)", "(header x-cache-salt)")


class OfflineError(LookupError):
    """A request has no recording, and the cache is offline."""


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
            found = tuple(one for one in differences(stored, asked) if one.place not in ignored)
            is_anothers = {one.place in _OWNERS for one in found}
            if is_private and is_anothers == {True, False}:
                continue
            if (rank := (sum(one.size for one in found), -details.stored_at)) < best[0]:
                best = rank, Explanation(key, found)
    return best[1]


def _with_context(request: Any, context: Mapping[str, str]) -> dict[str, Any]:
    return {**request, **{f"({name})": value for name, value in context.items()}}
