"""Which finds to judge next."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from yoloe_cache.detection.detections import Detections
from yoloe_cache.media.boxes import overlaps
from yoloe_cache.teaching.matching import MIN_IOU
from yoloe_cache.teaching.truth import Truth


class Suggestion(NamedTuple):
    truth: Truth  # Of its picture.
    box: list[float]
    score: float
    is_new: bool  # Whether the class finds it only since it was taught.


def rank_finds(
    label: str, pictures: Iterable[tuple[Truth, Detections, Detections]], conf: float
) -> list[Suggestion]:
    """Return a class's unjudged finds, with those first whose judging would teach most.

    New finds lead, because nothing shows yet whether teaching was right to make them.

    Args:
        pictures: For each, what is known of it, what the classes find as taught so far, and what they found
            before. Detect at a tenth of `conf`, so that near misses are among the finds.
        conf: The threshold at which the class is used.
    """
    finds = []
    for truth, taught, original in pictures:
        if truth.is_complete_for(label):
            continue
        judged = [*truth.objects, *(box for box in (*truth.rejected, *truth.ignored) if box.name == label)]
        is_open = overlaps(taught.boxes, [box.box for box in judged]).max(1, initial=0) < MIN_IOU
        former = original.boxes[(original.names == label) & (original.scores > conf)]
        is_new = (taught.scores > conf) & (overlaps(taught.boxes, former).max(1, initial=0) < MIN_IOU)
        finds += [
            Suggestion(truth, taught.boxes[row].tolist(), float(taught.scores[row]), bool(is_new[row]))
            for row in np.flatnonzero(is_open & (taught.names == label))
        ]
    new, others = ([find for find in finds if find.is_new == wanted] for wanted in (True, False))
    return _mixed(new, conf) + _mixed(others, conf)


def _mixed(finds: list[Suggestion], conf: float) -> list[Suggestion]:
    """Take two doubtful finds for each sure one, whose mistakes move a fit furthest."""
    numbers = range(len(finds))
    sure = iter(sorted(numbers, key=lambda number: -finds[number].score))
    doubtful = iter(sorted(numbers, key=lambda number: abs(finds[number].score - conf)))
    turns: dict[int, int] = {}
    seen = Counter[str]()
    while len(turns) < len(finds):
        number = next(n for n in (doubtful if len(turns) % 3 else sure) if n not in turns)
        turns[number] = seen[finds[number].truth.group]
        seen[finds[number].truth.group] += 1
    # No picture or video gives a second find before every other has given one.
    return [finds[number] for number in sorted(turns, key=turns.__getitem__)]
