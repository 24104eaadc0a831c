"""One CSV file, with a row for each detection."""

import csv
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from yoloe_cache.labelling.detections import Labelled
from yoloe_cache.labelling.folder import PLACES, OutputFolder

COLUMNS = ("source", "frame", "name", "class", "confidence", "x1", "y1", "x2", "y2", "track")


@contextmanager
def writer(folder: OutputFolder, names: dict[int, str]) -> Iterator[Callable[[Labelled], None]]:
    def write(labelled: Labelled) -> None:
        where = _as_text(labelled.frame.source.name), labelled.frame.number
        for one in labelled.detections:
            box = (round(n, 2) for n in one.box)
            rows.writerow([*where, _as_text(one.name), one.id, round(one.confidence, 5), *box, one.track])

    with (
        folder.writing(PLACES["csv"]) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        rows = csv.writer(file)
        rows.writerow(COLUMNS)
        yield write


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell[0] in "\t\r" else cell
