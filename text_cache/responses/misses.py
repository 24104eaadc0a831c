"""Why a request missed: how it differs from the nearest stored one."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from text_cache.responses.calls import ENDPOINT_PARTS, Call
from text_cache.responses.deletions import is_key_header
from text_cache.responses.differences import Difference, differences
from text_cache.responses.entries import ResponseEntry
from text_cache.responses.excerpts import ADDRESS_PARTS, excerpt, hidden_parting, is_same_text, shown_address

MAX_SHOWN_DIFFERENCES = 10
_CREDENTIALS = ("(credential)", "api_key")  # A recording is replayed under any.
_ENDPOINT = "(endpoint)"
_OWNERS = (*_CREDENTIALS, "(salt)", "(header x-cache-salt)")


class OfflineError(LookupError):
    """A request has no recording, and the cache is offline."""


@dataclass(frozen=True)
class Explanation:
    key: str | None  # The nearest entry's, if there is any.
    differences: tuple[Difference, ...] = ()
    # By place, what to say of a difference that lies in hashes.
    _wordings: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)

    def __str__(self) -> str:
        if self.key is None:
            return "There is no stored request to compare with."
        if not self.differences:
            return f"The entry {self.key[:12]} has this very request."
        lines = [
            f"  {found.place}: {self._wordings[found.place]}"
            if found.place in self._wordings
            else f"  {found}"
            for found in self.differences[:MAX_SHOWN_DIFFERENCES]
        ]
        if more := self.differences[MAX_SHOWN_DIFFERENCES:]:
            lines.append(f"  and {len(more):,} more")
        return "\n".join([f"The nearest entry, {self.key[:12]}, differs in:", *lines])


def explain_call(
    call: Call, characters: int, entries: Iterable[tuple[str, ResponseEntry]], is_private: bool
) -> Explanation:
    """Do as `nearest`. The whole request is at hand, so also quote it where its excerpt shows nothing."""
    asked = excerpt(call.request.fields, characters)
    explanation = nearest(asked, call.context, entries, is_private)
    whole_texts = {place: text for place, _, text in differences(asked, call.request.fields)}
    wordings = dict(explanation._wordings)
    for difference in explanation.differences:
        place = difference.place
        if place == _ENDPOINT and difference.stored and (address := shown_address(call.origin().address)):
            wordings[place] = f"{wordings.get(place, 'the address differs')}, asked {address}"
        elif parting := _hidden_parting(difference):
            rest = whole_texts.get(place, difference.asked)[parting[0] :]
            quote = json.dumps(f"…{rest[:characters]}{'…' * (len(rest) > characters)}", ensure_ascii=False)
            wordings[place] += f", asked {quote}" if rest else ", where the asked one ends"
    return replace(explanation, _wordings=wordings)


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
            compared = differences(stored, asked, view=_whole_texts)
            found = tuple(difference for difference in compared if difference.place not in ignored)
            if is_private and any(_names_owner(difference.place) for difference in found):
                continue  # Even to say that nothing else differs would confirm a guess.
            if (rank := (sum(difference.size for difference in found), -details.stored_at)) < best[0]:
                best = rank, Explanation(key, found, _wordings(found, details.context, context))
    return best[1]


def _names_owner(place: str) -> bool:
    return place in _OWNERS or is_key_header(place.strip("()"))


def _with_context(request: Any, context: Mapping[str, str]) -> dict[str, Any]:
    return {**request, **{f"({name})": value for name, value in context.items() if name != ENDPOINT_PARTS}}


def _whole_texts(stored: Any, asked: Any, place: str) -> tuple[Any, Any]:
    """One text has many excerpts: they may be cut at any length, and may lack checkpoints."""
    is_same = isinstance(stored, str) and isinstance(asked, str) and is_same_text(stored, asked)
    return (stored, stored) if is_same else (stored, asked)


def _hidden_parting(difference: Difference) -> tuple[int, int | None] | None:
    _, stored, asked = difference
    return hidden_parting(stored, asked) if isinstance(stored, str) and isinstance(asked, str) else None


def _wordings(
    found: Iterable[Difference], stored_context: Mapping[str, str], asked_context: Mapping[str, str]
) -> dict[str, str]:
    wordings = {}
    for difference in found:
        if parting := _hidden_parting(difference):
            equal, end = parting
            where = f"between characters {equal + 1:,} and {end:,}" if end else f"after character {equal:,}"
            wordings[difference.place] = f"the texts part {where}"
    hashes = (context.get(ENDPOINT_PARTS, "").split() for context in (stored_context, asked_context))
    if changed := [
        part for part, stored, asked in zip(ADDRESS_PARTS, *hashes, strict=False) if stored != asked
    ]:
        wordings[_ENDPOINT] = f"stored with another {' and '.join(changed)}"
    return wordings
