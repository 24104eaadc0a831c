"""Reading the decisions files that the review page saves. See docs/formats.md."""

import json
import math
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from yoloe_cache.labelling.records import Detection

PATTERN, FORMAT, VERSION = "corrections*.json", "yoloe-cache corrections", 1
MAX_DECISIONS_BYTES = 256 * 2**20
NO_ID = -1  # Decisions name their classes, and each run numbers them.


class Verdict(NamedTuple):
    box: list[float]
    name: str | None  # None if the box is rejected.
    was: str

    def named(self, name: str) -> Detection:
        return Detection(name, NO_ID, 1.0, self.box)


class Decision(NamedTuple):
    """All that a person has decided about one frame. It has no verdicts if they undid everything."""

    file: Path
    source: str
    digest: str
    frame: int | None
    size: list[int]
    time: int
    is_confirmed: bool
    verdicts: list[Verdict]


def read_decisions(folder: Path) -> list[Decision]:
    """Return the decisions in a folder's files, the latest first. Warn of each file that can't be used."""
    decisions = []
    for file in sorted(filter(Path.is_file, folder.glob(PATTERN))):
        try:
            decisions += _read(file)
        except (ValueError, OSError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            warnings.warn(f"{file} is left alone, and none of it is used: {cause}.", stacklevel=1)
    return sorted(decisions, key=lambda one: -one.time)


def _read(file: Path) -> list[Decision]:
    if file.stat().st_size > MAX_DECISIONS_BYTES:
        raise ValueError(f"it is larger than {MAX_DECISIONS_BYTES // 2**20} MiB")
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError("the review page didn't save it")
    if _field(content, "version", int) > VERSION:
        raise ValueError("a newer yoloe-cache wrote it")
    decisions = []
    for number, frame in enumerate(_field(content, "frames", list), 1):
        try:
            decisions.append(_decision(file, frame))
        except ValueError as error:
            raise ValueError(f"in entry {number} of its frames, {error}") from error
    return decisions


def _decision(file: Path, frame: object) -> Decision:
    size = [_count(frame, side, 1) for side in ("width", "height")]
    verdicts = [
        Verdict(_box(one, size), _field(one, "class", str, type(None)), _field(one, "was", str))
        for one in _field(frame, "objects", list)
    ]
    number = None if _field(frame, "frame", int, type(None)) is None else _count(frame, "frame", 0)
    place = _field(frame, "source", str), _field(frame, "digest", str), number
    return Decision(file, *place, size, _count(frame, "time", 0), _field(frame, "confirmed", bool), verdicts)


def _box(one: object, size: list[int]) -> list[float]:
    box = _field(one, "box", list)
    if len(box) != 4 or not all(type(n) in (int, float) and abs(n) < math.inf for n in box):
        raise ValueError('a "box" is not four numbers')
    if box[0] > box[2] or box[1] > box[3] or box[0] > size[0] or box[1] > size[1] or min(box[2:]) < 0:
        raise ValueError(f"the box {box} has swapped corners, or is outside the picture")
    return [float(min(max(n, 0), size[place % 2])) for place, n in enumerate(box)]


def _count(holder: object, key: str, least: int) -> int:
    number: int = _field(holder, key, int)
    if not least <= number < 2**53:
        raise ValueError(f'"{key}" is out of range')
    return number


def _field(holder: object, key: str, *kinds: type) -> Any:
    if not isinstance(holder, dict) or key not in holder or type(holder[key]) not in kinds:
        raise ValueError(f'"{key}" is missing or of the wrong type')
    return holder[key]
