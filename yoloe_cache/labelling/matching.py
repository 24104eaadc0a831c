"""Telling which boxes are of one object, in time that is linear in their number."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from yoloe_cache.labelling.records import Detection

SAME_BOX_PIXELS = 1.01  # VOC holds only whole pixels.
SAME_OBJECT_IOU = 0.5


class BoxSet:
    """Detections in the order of adding, filed by size and centre so that a look-up meets only a few."""

    def __init__(self, detections: Iterable[Detection] = ()) -> None:
        self._all: dict[int, Detection] = {}
        self._cells = defaultdict[tuple[int, int, int], dict[int, Detection]](dict)
        self.add(detections)

    def __iter__(self) -> Iterator[Detection]:
        return iter(self._all.values())

    def __len__(self) -> int:
        return len(self._all)

    def add(self, detections: Iterable[Detection]) -> None:
        for detection in detections:
            self._all[id(detection)] = self._cells[_cell(detection)][id(detection)] = detection

    def discard(self, detections: Iterable[Detection]) -> None:
        for detection in detections:
            if self._all.pop(id(detection), None):
                del self._cells[_cell(detection)][id(detection)]

    def overlapping(self, wanted: Detection, any_class: bool = False) -> list[Detection]:
        """List those that may be of the same object, the closest first."""
        left, top, right, bottom = map(int, wanted.box)
        own_level, found = _cell(wanted)[0], []
        # At an IoU of a half, sides differ at most twofold, and each box holds the other's centre.
        for level in range(own_level - 1, own_level + 2) if self._all else ():
            columns = range(left - 2 >> level, (right + 2 >> level) + 1)
            for cell in product([level], columns, range(top - 2 >> level, (bottom + 2 >> level) + 1)):
                for other in self._cells[cell].values() if cell in self._cells else ():
                    if (any_class or other.name == wanted.name) and iou(wanted, other) >= SAME_OBJECT_IOU:
                        found.append(other)
        return sorted(found, key=lambda other: -iou(wanted, other))

    def best_iou(self, wanted: Detection, any_class: bool = False) -> float:
        return next((iou(wanted, other) for other in self.overlapping(wanted, any_class)), 0)

    def at(self, wanted: Detection, any_class: bool = False) -> list[Detection]:
        """List those with the same box."""
        return [other for other in self.overlapping(wanted, any_class) if are_close(wanted.box, other.box)]


def _cell(detection: Detection) -> tuple[int, int, int]:
    left, top, right, bottom = detection.box
    level = int(max(right - left, bottom - top, 8)).bit_length()
    return level, int(left + right) >> level + 1, int(top + bottom) >> level + 1


def iou(first: Detection, second: Detection) -> float:
    a, b = first.box, second.box
    shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
    # Rounding to whole pixels can take most of a tiny box.
    return max(shared / union if union else 0, SAME_OBJECT_IOU * are_close(a, b))


def are_close(points: Sequence[float], others: Sequence[float]) -> bool:
    pairs = zip(points, others, strict=True)
    return len(points) == len(others) and all(abs(a - b) <= SAME_BOX_PIXELS for a, b in pairs)


def agree(detections: Iterable[Detection], others: Iterable[Detection]) -> bool:
    """Tell whether two lists have the same objects. Outlines count only where both have one."""
    left = BoxSet(others)
    for detection in detections:
        outline = detection.polygon
        twins = [
            t for t in left.at(detection) if not (outline and t.polygon) or are_close(outline, t.polygon)
        ]
        if not twins:
            return False
        left.discard(twins[:1])
    return not left
