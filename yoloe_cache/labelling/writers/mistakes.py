"""The review page of an evaluation, on which wrong detections and missed objects are marked."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from yoloe_cache.labelling.folder import OutputFolder
from yoloe_cache.labelling.journal import Journal
from yoloe_cache.labelling.records import Detection, Record
from yoloe_cache.labelling.writers.base import Dataset
from yoloe_cache.labelling.writers.page import PageWriter, Shown
from yoloe_cache.media.frames import Frame


class Compared(NamedTuple):
    """A frame's detections, set against its true objects."""

    frame: Frame
    right: list[Detection]
    wrong: list[Detection]
    missed: list[Detection]


def write_mistakes(
    folder: Path, names: Mapping[int, str], compared: Iterable[Compared], provenance: Mapping[str, Any]
) -> Path:
    """Write the page in place of an earlier evaluation's, and return its path."""
    with Journal(folder) as journal:
        if journal.entries():
            raise ValueError(f"{folder} holds labels and their own review page. Choose another folder.")
        output = OutputFolder(journal)
        writer = PageWriter(output, Dataset(dict(names), provenance))
        shown = list(_with_pictures_written(writer, compared))
        writer.write_page([frame.record for frame in shown], shown, is_evaluation=True)
        output.remove_files(file for file in journal.files_of(None) if file.name not in output.written)
    return folder / "index.html"


def _with_pictures_written(writer: PageWriter, compared: Iterable[Compared]) -> Iterator[Shown]:
    for frame, right, wrong, missed in compared:
        pixels = frame.picture.pixels
        height, width = pixels.shape[:2]
        record = Record(frame.source, frame.number, frame.seconds, width, height, [*right, *wrong])
        writer.write_pictures(record._replace(detections=[*right, *wrong, *missed]), pixels)
        marks = ["right"] * len(right) + ["wrong"] * len(wrong)
        yield Shown(record, marks, missed)
