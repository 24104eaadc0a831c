"""How a person's boxes combine with the model's, with each other, and with the review page's decisions."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from yoloe_cache.labelling.decisions import Decision
from yoloe_cache.labelling.records import Correction, Detection

SAME_BOX_PIXELS = 1.01  # VOC holds only whole pixels.
SAME_OBJECT_IOU = 0.5


def decided(
    decision: Decision, earlier: Correction | None, found: Sequence[Detection], classes: Collection[str]
) -> Correction | None:
    """Return a frame's correction after a decision, or None if nothing of a person's is left.

    The decision takes the place of earlier ones about the page's `classes`. A label file's edit stays
    beneath it, so that an undo brings that back. `found` has the model's boxes.
    """
    earlier = earlier.resized(decision.size) if earlier else Correction(decision.size, [], {}, is_whole=False)
    edit, verdicts = earlier.edit, decision.verdicts
    classes = {*classes, *(name for one in verdicts for name in (one.name, one.was) if name)}
    known = [*earlier.detections, *(edit.detections if edit else ()), *found]
    kept = [completed(one.named(one.name), known) for one in verdicts if one.name]
    rejected = [one.named(one.was) for one in verdicts if one.name != one.was]
    # A page that was written after a box was relabelled no longer knows the model's name for it.
    relabelled = [one for one in kept if _holds(earlier.detections, one)]
    rejected += [
        one
        for one in earlier.rejected
        if one.name not in classes or any(_is_same_box(one, other) for other in relabelled)
        if not _holds([*kept, *rejected], one)
    ]
    if edit:
        left = [] if decision.is_confirmed else edit.detections
        kept += [one for one in left if not any(_is_same_box(one, v.named(v.was)) for v in verdicts)]
    kept += [one for one in earlier.detections if one.name not in classes and not _holds(kept, one)]
    # An earlier search into the folder may have had the picture checked for other classes.
    checked = set(earlier.classes or ()) - classes
    if decision.is_confirmed or (edit and edit.covers(classes)):
        if edit and edit.covers(classes) and agree(kept, edit.detections):
            return edit
        checked |= classes
    if not (kept or rejected or checked or decision.is_confirmed):
        return None
    spared = _neighbours([*kept, *rejected], found)
    is_whole = bool(checked or edit) or decision.is_confirmed
    return Correction(decision.size, kept, {}, rejected, spared, is_whole, sorted(checked) or None, edit)


def rests_on(decision: Decision, correction: Correction) -> bool:
    """Tell whether a decision was made on a page that showed the correction's boxes."""
    correction = correction.resized(decision.size)
    edit = correction.edit or correction
    shown = [*correction.detections, *correction.rejected, *edit.detections]
    judged = [one.named(one.was) for one in decision.verdicts]
    needed = correction.detections if decision.is_confirmed else []
    return all(_holds(shown, one) for one in judged) and all(
        any(_is_same_box(one, other) for other in judged) for one in needed
    )


def unjudged(found: Iterable[Detection], correction: Correction) -> list[Detection]:
    """Return the model's boxes, less those that are of an object that a person has judged."""
    judged = [*correction.detections, *correction.rejected]

    def nearest(one: Detection, others: Iterable[Detection]) -> float:
        return max((_overlap(one, other) for other in others), default=0)

    return [
        one for one in found if nearest(one, judged) < max(SAME_OBJECT_IOU, nearest(one, correction.spared))
    ]


def _neighbours(judged: Sequence[Detection], found: Sequence[Detection]) -> list[Detection]:
    """Return the model's boxes that overlap a judged one, but were not judged themselves."""
    near = [one for one in found if any(_overlap(one, other) >= SAME_OBJECT_IOU for other in judged)]
    for one in judged:
        overlaps = [_overlap(one, other) for other in near]
        if max(overlaps, default=0) >= SAME_OBJECT_IOU:
            del near[overlaps.index(max(overlaps))]
    return [one._replace(polygon=None) for one in near]


def _overlap(one: Detection, other: Detection) -> float:
    """Return the IoU of two boxes of one class, and 0 for boxes of two classes."""
    if one.name != other.name:
        return 0
    a, b = one.box, other.box
    shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
    # Rounding to whole pixels can take most of a tiny box.
    return max(shared / union if union else 0, SAME_OBJECT_IOU * _is_same_box(one, other))


def _holds(some: Iterable[Detection], one: Detection) -> bool:
    return any(one.name == other.name and _is_same_box(one, other) for other in some)


def _is_same_box(one: Detection, other: Detection) -> bool:
    return all(abs(a - b) <= SAME_BOX_PIXELS for a, b in zip(one.box, other.box, strict=True))


def _is_same(one: Detection, other: Detection) -> bool:
    if one.name != other.name or not _is_same_box(one, other):
        return False
    if not one.polygon or not other.polygon:
        return True
    return len(one.polygon) == len(other.polygon) and np.allclose(one.polygon, other.polygon, atol=1)


def agree(some: Sequence[Detection], others: Sequence[Detection]) -> bool:
    left = list(others)
    for one in some:
        if not (twin := next((other for other in left if _is_same(one, other)), None)):
            return False
        left.remove(twin)
    return not left


def completed(one: Detection, known: Iterable[Detection]) -> Detection:
    """Give a box that was left in place the polygon and the track that its file couldn't hold."""
    for other in known:
        if _is_same_box(one, other):
            track = other.track if one.track is None else one.track
            one = one._replace(polygon=one.polygon or other.polygon, track=track)
    return one
