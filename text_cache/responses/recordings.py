"""Responses as files that can be committed: readable, with no credential and no date. See docs/formats.md."""

import json
import re
import time
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from cache_core.files import replacing
from text_cache.responses.store import Details, ResponseEntry

FORMAT, VERSION = "text-cache recording", 1
MAX_FILE_BYTES = 2**28
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**40)]


class _Head(msgspec.Struct):
    format: Literal["text-cache recording"]
    version: int


class _Recording(_Head):
    key: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]
    model: str
    tags: list[str]
    context: dict[str, str]
    request: dict[str, Any]
    tokens: _Count
    output_tokens: _Count
    flaw: str | None
    status: Literal[200, 400, 422]
    response: Any


def write(folder: Path, entries: Iterable[ResponseEntry]) -> int:
    """Write a file for each request, with its newest answer. Return how many there were."""
    newest: dict[str, float] = {}
    left_out = 0
    folder.mkdir(parents=True, exist_ok=True)
    for entry in entries:
        if not (details := entry.details) or not details.recording_key:
            left_out += 1
            continue
        if details.stored_at < newest.get(key := details.recording_key, 0):
            continue
        newest[key] = details.stored_at
        request, context = json.loads(details.request), dict(details.context)
        request.pop("api_key", None)
        context.pop("credential", None)
        facts = details.model, details.tags, context, request, entry.tokens, details.output_tokens
        fields = FORMAT, VERSION, key, *facts, details.flaw, details.status, json.loads(entry.body)
        recording = dict(zip(_Recording.__struct_fields__, fields, strict=True))
        text = json.dumps(recording, indent=2, ensure_ascii=False)
        model = re.sub(r"[^a-z0-9]+", "-", details.model.lower())[:40].strip("-") or "response"
        with replacing(folder / f"{model}-{key[:16]}.json") as draft:
            draft.write_bytes(f"{text}\n".encode(errors="backslashreplace"))
    if left_out:
        message = f"{left_out:,} entries were left out, because an earlier release stored them."
        warnings.warn(f"{message} Erase them, and record again.", stacklevel=3)
    return len(newest)


def read(folder: Path) -> Iterator[tuple[str, ResponseEntry]]:
    """Yield each recording's key, and an entry that never expires."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder. Give one that `responses export` wrote.")
    for file in sorted(folder.rglob("*.json")):
        if file.name.startswith(".") or not file.is_file():
            continue
        try:
            recording = _parsed(file)
        except (ValueError, msgspec.ValidationError, RecursionError) as error:
            raise ValueError(f"{file} can't be read as a recording: {error}") from error
        facts = (
            recording.model,
            recording.tags,
            recording.context,
            json.dumps(recording.request),
            recording.output_tokens,
        )
        details = Details(time.time(), None, *facts, recording.key, recording.flaw, recording.status)
        yield (
            recording.key,
            ResponseEntry(json.dumps(recording.response).encode(), recording.tokens, None, details),
        )


def _parsed(file: Path) -> _Recording:
    if file.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"it is over the limit of {MAX_FILE_BYTES:,} bytes.")
    data = json.loads(file.read_bytes())
    if msgspec.convert(data, _Head).version > VERSION:
        raise ValueError("a newer release wrote it. Upgrade to use it.")
    return msgspec.convert(data, _Recording)
