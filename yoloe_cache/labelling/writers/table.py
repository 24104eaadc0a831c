"""One CSV file, with a row for each detection."""

import csv
from collections.abc import Iterable

from yoloe_cache.labelling.records import Record
from yoloe_cache.labelling.writers.base import Writer

COLUMNS = ("source", "frame", "name", "class", "confidence", "x1", "y1", "x2", "y2", "track")


class TableWriter(Writer):
    whole_files = ("detections.csv",)

    def finish(self, records: Iterable[Record]) -> None:
        with (
            self.folder.writing("detections.csv") as draft,
            draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            rows = csv.writer(file)
            is_split = self.dataset.split is not None
            has_corrections = any(record.is_corrected or record.is_partly_corrected for record in records)
            rows.writerow([*COLUMNS, *["corrected"] * has_corrections, *["subset"] * is_split])
            for record in records:
                where = _as_text(record.source.name), record.number
                subset = [self.dataset.subset_of(record.source)] if is_split else []
                for detection in record.detections:
                    last = *["true" if record.is_persons(detection) else "false"] * has_corrections, *subset
                    what = _as_text(detection.name), detection.id, round(detection.confidence, 5)
                    rows.writerow(
                        [*where, *what, *(round(n, 2) for n in detection.box), detection.track, *last]
                    )


def _as_text(cell: str) -> str:
    """Escape a cell that starts like a formula, which a spreadsheet would run."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell[0] in "\t\r" else cell
