"""The label files that people correct: which they are, and whether one was edited."""

import os
from contextlib import suppress
from pathlib import PurePosixPath

from blake3 import blake3

from yoloe_cache.labelling.journal import File, Journal, SourceEntry
from yoloe_cache.labelling.readers import MAX_LABEL_BYTES, read_voc, read_yolo

READERS = {".txt": read_yolo, ".xml": read_voc}
LABEL_SUFFIXES = tuple(READERS)


def place_of(name: str) -> str:
    """Return the top of a path in the output folder. A label file's is its format's name."""
    return name.partition("/")[0]


def frame_of(entry: SourceEntry, name: str) -> int | None:
    """Return the number that ends the name of a video's file, or None for a still image's."""
    stem = PurePosixPath(name).stem
    digits = stem[len(stem.rstrip("0123456789")) :]
    return int(digits) if digits and entry.source().is_video else None


def label_digest(content: bytes) -> str:
    return blake3(content).hexdigest(16)


def content_of(journal: Journal, name: str) -> bytes | None:
    """Return a label file's bytes, or enough of a huge one for its reader to refuse it."""
    with suppress(FileNotFoundError), open(f"{journal.folder}/{name}", "rb") as file:  # noqa: PTH123 (speed)
        return file.read(min(os.fstat(file.fileno()).st_size, MAX_LABEL_BYTES) + 1)
    return None


def is_edit(file: File, content: bytes) -> bool:
    """Tell whether a label file was edited. Line endings don't count, because Git changes them."""
    return all(label_digest(one) not in file.digests for one in (content, content.replace(b"\r\n", b"\n")))


def unread_edit(journal: Journal, file: File) -> bytes | None:
    """Return a label file's content if it was edited since a run last read or wrote it."""
    content = content_of(journal, file.name) if file.name.endswith(LABEL_SUFFIXES) else None
    return content if content is not None and is_edit(file, content) else None
