"""A person's edits, and the labels that they give with any model's prediction. All of it is pure."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from yoloe_cache.labelling.matching import SAME_OBJECT_IOU, BoxSet, are_close, iou
from yoloe_cache.labelling.model import Setup
from yoloe_cache.labelling.records import Detection, Record

NO_ID = -1  # Edits name their classes, and each run numbers them.
OTHER_NAME_IOU = 0.7  # From here on, another class's box is the same object under another name.
SAME_OUTLINE_IOU = 0.8

Size = tuple[int, int]  # Width and height.


class Edit(NamedTuple):
    """One action, as facts about a picture that hold whichever model runs. It is undone as a whole."""

    size: Size  # Of the picture that the boxes were drawn on.
    objects: Sequence[Detection] = ()  # Each is in the picture, in place of an earlier one with its box.
    rejected: Sequence[Detection] = ()  # Here is no object of this class.
    removed: Sequence[Detection] = ()  # A person's earlier objects that are taken back.
    neighbours: Sequence[Detection] = ()  # The model's boxes that overlapped these, and were left alone.
    finished: Sequence[str] = ()  # The picture has no objects of these classes but a person's.
    reopened: Sequence[str] = ()  # That no longer holds for these.
    undoes: Sequence[int] = ()
    # By format, the name and the content in Latin-1 of the file that it was read from.
    files: Mapping[str, tuple[str, str]] = {}
    is_decision: bool = False  # Whether it is from a decisions file, where a later one replaces it.
    id: int = 0  # The journal numbers edits in order.


class Review(NamedTuple):
    """All that a person has said of a picture."""

    objects: BoxSet
    rejected: BoxSet
    neighbours: BoxSet
    finished: set[str]
    files: dict[str, tuple[str, str]]  # Those that were saved last, unless a later edit outdated them.

    def __bool__(self) -> bool:
        return bool(self.objects or self.rejected or self.finished)


def in_force(edits: Sequence[Edit]) -> list[Edit]:
    """Leave out what is undone. To undo an undo is to redo."""
    undone, kept = set[int](), []
    for edit in reversed(edits):
        if edit.id not in undone:
            undone.update(edit.undoes)
            kept.append(edit)
    return kept[::-1]


def review_of(edits: Sequence[Edit], size: Size | None = None) -> Review:
    """Fold a picture's edits, at that size or else at the last edit's."""
    objects, rejected, neighbours, finished, files = review = Review(BoxSet(), BoxSet(), BoxSet(), set(), {})
    for edit in in_force(edits):
        edit = _resized(edit, size or edits[-1].size)
        for gone in (*edit.removed, *edit.rejected):
            objects.discard(objects.at(gone))
        for new in edit.objects:
            objects.discard(objects.at(new, any_class=True))
        for judged in (*edit.objects, *edit.rejected):
            rejected.discard(rejected.at(judged))
            neighbours.discard(neighbours.overlapping(judged)[:1])
        objects.add(edit.objects)
        rejected.add(edit.rejected)
        neighbours.add(edit.neighbours)
        finished.update(edit.finished)
        finished.difference_update(edit.reopened)
        if edit.files or edit.objects or edit.rejected or edit.removed:
            files.clear()
            files.update(edit.files)
    return review


def resolve(prediction: Record, edits: Sequence[Edit], setup: Setup) -> Record:
    """Return a picture's labels: a person's objects, and the model's boxes that no edit speaks against.

    A person's objects of classes that the setup lacks are left out.
    """
    if not edits or not (review := review_of(edits, (prediction.width, prediction.height))):
        return prediction
    ids = setup.ids
    found, is_finished = BoxSet(prediction.detections), review.finished >= ids.keys()
    objects = BoxSet(
        with_outline(known, found)._replace(id=ids[known.name], is_judged=not is_finished)
        for known in review.objects
        if known.name in ids
    )
    # A search for "car" must still show what was accepted in a search for "vehicle".
    known_objects = objects if setup.is_search else review.objects

    def stays(box: Detection) -> bool:
        judged = max(known_objects.best_iou(box, any_class=True), review.rejected.best_iou(box))
        return judged < max(SAME_OBJECT_IOU, review.neighbours.best_iou(box))

    return prediction._replace(
        detections=[*objects, *(box for box in found if box.name not in review.finished and stays(box))],
        rejected=[
            wrong._replace(id=ids[wrong.name])
            for wrong in review.rejected
            if wrong.name in ids and not objects.at(wrong, any_class=True)
        ],
        is_corrected=is_finished,
        is_truncated=prediction.is_truncated and not is_finished,
    )


def judging(
    size: Size, found: Iterable[Detection], objects: Iterable[Detection], rejected: Sequence[Detection] = ()
) -> Edit:
    """Return the edit that states these facts, made while the model's boxes in `found` were in view."""
    unjudged = BoxSet(found)
    kept = BoxSet(stated(with_outline(known, unjudged)) for known in objects)
    wrong = BoxSet(stated(box)._replace(polygon=None) for box in rejected)
    for judged in (*kept, *wrong):
        unjudged.discard(unjudged.overlapping(judged)[:1])
    neighbours = [
        box._replace(polygon=None)
        for box in unjudged
        if wrong.best_iou(box) or kept.best_iou(box) or 0 < kept.best_iou(box, True) < OTHER_NAME_IOU
    ]
    return Edit(size, list(kept), list(wrong), neighbours=neighbours)


def stated(detection: Detection) -> Detection:
    return detection._replace(id=NO_ID, confidence=1.0, is_judged=False)


def with_outline(known: Detection, found: BoxSet) -> Detection:
    """Give a person's box the outline and the track of the same object among `found`, if it has none."""
    for other in found.overlapping(known, any_class=True):
        is_in_place = are_close(known.box, other.box)
        if is_in_place or iou(known, other) >= SAME_OUTLINE_IOU:
            outline = other.polygon if is_in_place else _mapped(other.polygon, other.box, known.box)
            track = other.track if known.track is None else known.track
            known = known._replace(polygon=known.polygon or outline or None, track=track)
    return known


def _mapped(points: Sequence[float] | None, start: Sequence[float], end: Sequence[float]) -> list[float]:
    """Move and stretch x and y in turn, as the box `start` becomes `end`."""
    scales = [(end[axis + 2] - end[axis]) / (start[axis + 2] - start[axis]) for axis in (0, 1)]
    return [end[n % 2] + (point - start[n % 2]) * scales[n % 2] for n, point in enumerate(points or ())]


def _resized(edit: Edit, size: Size) -> Edit:
    if edit.size == size:
        return edit
    sides = (0, 0, *edit.size), (0, 0, *size)

    def scaled(boxes: Iterable[Detection]) -> list[Detection]:
        return [
            d._replace(box=_mapped(d.box, *sides), polygon=_mapped(d.polygon, *sides) or None) for d in boxes
        ]

    lists = edit.objects, edit.rejected, edit.removed, edit.neighbours
    objects, rejected, removed, neighbours = map(scaled, lists)
    return edit._replace(objects=objects, rejected=rejected, removed=removed, neighbours=neighbours)
