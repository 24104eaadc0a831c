"""Class embeddings in Ultralytics' NPZ format. Needs only numpy.

Ultralytics refuses a file with any array beyond its three, but ignores the zip comment. So the fingerprint
of the weights goes there, and so does what the classes were taught from.
"""

import json
import os
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from yoloe_cache.fingerprint import Fingerprint
from yoloe_cache.messages import later_format
from yoloe_cache.vocabulary.names import MAX_CLASSES

ARRAYS = ("embeddings", "names", "model")
MAX_UNPACKED_BYTES = 10**9
COMMENT_PREFIX = b"yoloe-cache "
COMMENT_VERSION = 1
MAX_COMMENT_BYTES = 65_535  # The zip format's limit.


@dataclass(frozen=True, eq=False)
class PromptEmbeddings:
    """The content of an NPZ file."""

    names: list[str]
    embeddings: NDArray[np.float32]  # (1, classes, dimensions)
    model: str  # The checkpoint's file name, without "-seg" and the suffix.
    fingerprint: Fingerprint | None = None  # Files written by Ultralytics have none.
    merged: bool = False  # Whether equal names are one label with several prompts.
    taught_from: tuple[dict[str, Any], ...] = ()  # A record of each time that `teach` changed it.

    @property
    def labels(self) -> list[str]:
        """The classes, in the order in which detections number them."""
        return list(dict.fromkeys(self.names)) if self.merged else self.names


def load_prompt_embeddings(file: str | os.PathLike[str]) -> PromptEmbeddings:
    """Read class names and their embeddings from a file saved by this library or by Ultralytics."""
    with Path(os.path.expanduser(file)).open("rb") as stream:  # noqa: PTH111 (pathlib's raises for "~a")
        try:
            arrays, comment = _unpack(stream)
            embeddings, names, model = _checked(*arrays)
            return PromptEmbeddings(names, embeddings, model, *_parse_comment(comment))
        except MemoryError as error:
            raise ValueError(f"Can't load prompt embeddings from {file}: it claims a huge array.") from error
        except Exception as error:  # zipfile, zlib and numpy each have several errors for damaged input.
            raise ValueError(f"Can't load prompt embeddings from {file}: {error}") from error


def save_prompt_embeddings(file: str | os.PathLike[str], saved: PromptEmbeddings) -> Path:
    """Write a file atomically: a reader sees the former file or the new one."""
    from cache_core.files import replacing, user_path  # Here, because reading must need only numpy.

    path = user_path(file)
    check_destination(path)
    _check_size(saved.embeddings.nbytes + 4 * len(saved.names) * max(map(len, saved.names)) + 4096)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft, draft.open("w+b") as stream:
        np.savez_compressed(stream, embeddings=saved.embeddings, names=saved.names, model=saved.model)
        if saved.fingerprint:
            with zipfile.ZipFile(stream, "a") as archive:
                archive.comment = _comment(saved.fingerprint, saved.merged, list(saved.taught_from))
    return path


def check_destination(path: Path) -> None:
    if path.suffix.lower() != ".npz":
        raise ValueError(f"A file of prompt embeddings must end in .npz, and {path} doesn't.")


def _unpack(stream: IO[bytes]) -> tuple[list[NDArray[Any]], bytes]:
    if not zipfile.is_zipfile(stream):
        raise ValueError("it is not an NPZ file, or it was cut short.")
    with zipfile.ZipFile(stream) as archive:
        if sorted(archive.namelist()) != sorted(f"{name}.npy" for name in ARRAYS):
            raise ValueError(f"it must hold exactly the arrays {', '.join(ARRAYS)}.")
        _check_size(sum(member.file_size for member in archive.infolist()))
        arrays = []
        for name in ARRAYS:
            with archive.open(f"{name}.npy") as member:
                arrays.append(np.lib.format.read_array(member, allow_pickle=False))
                if member.read(1):  # Reaching the end is also what makes zipfile verify the CRC.
                    raise ValueError(f"the array {name} is damaged.")
        return arrays, archive.comment


def _check_size(unpacked_bytes: int) -> None:
    if unpacked_bytes > MAX_UNPACKED_BYTES:
        raise ValueError(
            f"{unpacked_bytes:,} bytes unpacked is over an NPZ's limit of {MAX_UNPACKED_BYTES:,}."
        )


def _checked(
    embeddings: NDArray[Any], names: NDArray[Any], model: NDArray[Any]
) -> tuple[NDArray[np.float32], list[str], str]:
    if model.ndim != 0 or model.dtype.kind != "U":
        raise ValueError("model must be one string.")
    if names.ndim != 1 or names.dtype.kind != "U":
        raise ValueError("names must be a list of strings.")
    if not 0 < len(names) <= MAX_CLASSES:
        raise ValueError(f"it has {len(names):,} classes, and the limits are 1 and {MAX_CLASSES:,}.")
    if embeddings.dtype != np.float32 or embeddings.shape[:-1] != (1, len(names)) or not embeddings.size:
        raise ValueError(
            f"embeddings must be float32 of shape (1, {len(names)}, dimensions), "
            f"not {embeddings.dtype} of shape {embeddings.shape}."
        )
    if not np.isfinite(embeddings).all():
        raise ValueError("embeddings must be finite, and these hold NaN or infinity.")
    return embeddings, names.tolist(), model.item()


def _comment(fingerprint: Fingerprint, merged: bool, records: list[dict[str, Any]]) -> bytes:
    """Where the records don't fit, their lists of labels go first, and then the oldest records."""
    fields = {"version": COMMENT_VERSION, **fingerprint._asdict(), "merged": merged}
    comment = COMMENT_PREFIX + json.dumps(fields | ({"taught_from": records} if records else {})).encode()
    if len(comment) <= MAX_COMMENT_BYTES:
        return comment
    brief = [{key: value for key, value in record.items() if key != "labels"} for record in records]
    return _comment(fingerprint, merged, brief if brief != records else brief[1:])


def _parse_comment(comment: bytes) -> tuple[Fingerprint | None, bool, tuple[dict[str, Any], ...]]:
    if not comment.startswith(COMMENT_PREFIX):
        return None, False, ()
    try:
        fields = json.loads(comment.removeprefix(COMMENT_PREFIX))
        if (version := int(fields["version"])) == COMMENT_VERSION:
            fingerprint = Fingerprint(str(fields["weights"]), str(fields["detector"]))
            return fingerprint, bool(fields.get("merged")), tuple(map(dict, fields.get("taught_from", ())))
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError("its fingerprint is damaged.") from error
    raise ValueError(f"it {later_format(version, COMMENT_VERSION)}")
