"""Decisions files, which hand in corrections, and the edits that they stand for. See docs/formats.md."""

import json
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from yoloe_cache.labelling.edits import NO_ID, Edit, judging, review_of, with_outline
from yoloe_cache.labelling.matching import BoxSet
from yoloe_cache.labelling.records import Detection

PATTERN, FORMAT, VERSION = "corrections*.json", "yoloe-cache corrections", 1
MAX_DECISIONS_BYTES = 256 * 2**20

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]
_Side = Annotated[int, msgspec.Meta(ge=1, lt=2**53)]


class Verdict(msgspec.Struct):
    box: list[float]
    name: str | None = msgspec.field(name="class")  # None if the box is rejected.
    was: str

    def named(self, name: str) -> Detection:
        return Detection(name, NO_ID, 1.0, self.box)


class Decision(msgspec.Struct):
    """All that a person has decided about one frame. It has no objects if they undid everything."""

    source: str
    digest: str
    frame: _Count | None
    width: _Side
    height: _Side
    time: _Count
    confirmed: bool
    objects: list[Verdict]

    def __post_init__(self) -> None:
        size = self.width, self.height
        for verdict in self.objects:
            if len(box := verdict.box) != 4 or not all(abs(n) < 2**53 for n in box):
                raise ValueError('a "box" is not four numbers')
            if box[0] > min(box[2], size[0]) or box[1] > min(box[3], size[1]) or min(box[2:]) < 0:
                raise ValueError(f"the box {box} has swapped corners, or is outside the picture")
            verdict.box = [float(min(max(n, 0), size[place % 2])) for place, n in enumerate(box)]


class _Decisions(msgspec.Struct):
    version: int
    frames: list[Decision]


def read_decisions(folder: Path) -> Iterator[tuple[Path, Decision]]:
    """Yield the decisions in a folder's files. Warn of each file that can't be used."""
    for file in sorted(filter(Path.is_file, folder.glob(PATTERN))):
        try:
            yield from ((file, decision) for decision in _read(file))
        except (ValueError, msgspec.ValidationError, OSError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            warnings.warn(f"{file} is left alone, and none of it is used: {cause}.", stacklevel=1)


def _read(file: Path) -> list[Decision]:
    if file.stat().st_size > MAX_DECISIONS_BYTES:
        raise ValueError(f"it is larger than {MAX_DECISIONS_BYTES // 2**20} MiB")
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError("the review page didn't save it")
    if isinstance(content.get("version"), int) and content["version"] > VERSION:
        raise ValueError("a newer yoloe-cache wrote it")
    return msgspec.convert(content, _Decisions).frames


def edit_of(
    decision: Decision, edits: Sequence[Edit], found: Iterable[Detection], classes: set[str]
) -> tuple[Edit, bool]:
    """Return the edit that takes the place of a picture's earlier decisions about the page's `classes`.

    It leaves out the verdicts that go against an edit which the page can't have shown, and tells if there
    were any. `found` has the model's boxes.
    """
    size, earlier = (decision.width, decision.height), [edit for edit in edits if edit.is_decision]
    undo = Edit(size, undoes=[edit.id for edit in earlier], is_decision=True)
    now, underlying = review_of(edits, size), review_of([*edits, undo], size)
    undone = {id_ for edit in edits for id_ in edit.undoes}
    replaced = review_of([edit for edit in earlier if edit.id not in undone], size)
    objects, rejected, is_overruled = [], BoxSet(), False
    for verdict in decision.objects:
        was = verdict.named(verdict.was)
        was_shown = any(boxes.at(was) for boxes in (now.objects, now.rejected, underlying.objects))
        was_put_back = verdict.name != verdict.was and replaced.rejected.at(was) and not now.rejected.at(was)
        if was_put_back or (verdict.name and verdict.was in underlying.finished and not was_shown):
            is_overruled = True
            continue
        if verdict.name and not (verdict.name == verdict.was and underlying.objects.at(was)):
            objects.append(with_outline(verdict.named(verdict.name), now.objects))
        if verdict.name != verdict.was:
            rejected.add([was])
        # A page that shows a relabelled box no longer knows the model's name for it.
        if now.objects.at(was) or (not verdict.name and now.rejected.at(was)):
            rejected.add(replaced.rejected.at(was, any_class=True))
    kept = BoxSet(objects)
    rejected.discard([wrong for wrong in rejected if kept.at(wrong)])
    # An earlier search into the folder may have had other classes.
    objects += [old for old in replaced.objects if old.name not in classes and now.objects.at(old)]
    others = [old for old in replaced.rejected if old.name not in classes and now.rejected.at(old)]
    finished = replaced.finished - classes | (classes if decision.confirmed else set())
    # Nor can a page show that a picture was confirmed before it had all of its classes.
    judged = BoxSet(verdict.named(verdict.was) for verdict in decision.objects)
    if judged and not classes <= replaced.finished and all(map(judged.at, replaced.objects)):
        finished |= replaced.finished
    edit = judging(size, found, objects, [*rejected, *others])
    return edit._replace(finished=sorted(finished), undoes=undo.undoes, is_decision=True), is_overruled
