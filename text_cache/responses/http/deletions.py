"""Which stored answers go when a provider has deleted a response or a file."""

import json
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from text_cache.responses.request import is_key_header, is_same_text
from text_cache.responses.store import ResponseEntry

MAX_RECENT_DELETIONS = 1000
_FILE_FIELDS = ("file_id", "file_ids")
# In an object under one of these names, the fields are the caller's own and not the provider's.
_FREE_FORM = ("metadata", "input", "arguments", "parameters", "input_schema", "schema")


@dataclass(frozen=True)
class Deletion:
    id: str
    is_file: bool
    credentials: frozenset[str]  # Each way in which an entry's context may spell the deleter's.
    context: Mapping[str, str]  # The deleting request's.

    def owns(self, context: Mapping[str, str]) -> bool:
        """Tell whether an entry is the deleter's. One with no credential on record is everybody's."""
        if "credential" in context and context["credential"] not in self.credentials:
            return False
        # A gateway may take its key in a header that we know only by the look of its name.
        return all(self.context.get(name) == context[name] for name in context if is_key_header(name))

    def erases(self, entry: ResponseEntry) -> bool:
        details = entry.details
        if details and not self.owns(details.context):
            return False
        response = json.loads(entry.body) if self.id.encode() in entry.body else None  # Parsing is slow.
        return self.is_named_in(json.loads(details.request) if details else None, response)

    def is_named_in(self, request: Any, response: Any) -> bool:
        """Look in the id fields of a request or its excerpt, and of a response or its events."""
        parts = [request, *_bodies(response)]
        ids = _file_ids(parts) if self.is_file else _response_ids(parts)
        return any(isinstance(found, str) and is_same_text(found, self.id) for found in ids)


# The latest deletions, each with its time. One may concern an answer that is still arriving.
RecentDeletions = deque[tuple[float, Deletion]]


def _bodies(response: Any) -> Iterator[Any]:
    """Yield a response, or the data of each of its server-sent events."""
    if not isinstance(response, list):
        yield response
        return
    for event in response:
        lines = event.replace("\r", "\n").split("\n") if isinstance(event, str) else ()
        with suppress(ValueError):
            yield json.loads("".join(line[5:] for line in lines if line.startswith("data:")))


def _response_ids(parts: list[Any]) -> Iterator[Any]:
    for part in parts:
        if isinstance(part, dict):
            yield from (part.get("id"), part.get("previous_response_id"))
            yield from _response_ids([part.get("response")])


def _file_ids(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for item in value:
            yield from _file_ids(item)
    elif isinstance(value, dict):
        for name, inner in value.items():
            if name in _FILE_FIELDS:
                yield from inner if isinstance(inner, list) else [inner]
            elif not (name in _FREE_FORM and isinstance(inner, dict)):
                yield from _file_ids(inner)
