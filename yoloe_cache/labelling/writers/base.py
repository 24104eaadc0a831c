"""The contract that every format's writer keeps."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from yoloe_cache.labelling.folder import OutputFolder
from yoloe_cache.labelling.labelled import Labelled
from yoloe_cache.labelling.records import Record
from yoloe_cache.labelling.splits import SUBSETS, subset_of
from yoloe_cache.media.sources import Source

MODEL_LABELLED = "Model-labelled"


def _title(record: Record) -> str:
    return record.source.name if record.number is None else f"{record.source.name}, frame {record.number}"


@dataclass(frozen=True)
class Dataset:
    """What holds for every frame in an output folder."""

    names: dict[int, str]
    # JSON data: "model", "weights", "prompts" by label, "conf", "class_conf" by label, and other settings.
    provenance: Mapping[str, Any] = field(default_factory=dict)
    split: float | None = None  # The share of the sources that is set aside for validation.
    placeholders: Mapping[int, str] = field(default_factory=dict)  # Names of ids that no object has.
    only_reviewed: bool = False  # Whether it has just the pictures that a person finished.

    def info(self, records: Iterable[Record]) -> dict[str, Any]:
        """Return what a data set of these frames says of its making."""
        info = {"description": MODEL_LABELLED, **self.provenance}
        if self.split is not None:
            info["split"] = self.split
        if self.only_reviewed:
            info["only_reviewed"] = True
        lists: dict[str, list[str]] = {}
        for record in records:
            if record.is_corrected or record.is_partly_corrected:
                key = "corrected" if record.is_corrected else "partly_corrected"
                lists.setdefault(key, []).append(_title(record))
        if lists:
            info |= {"description": f"{MODEL_LABELLED}, with a person's corrections", **lists}
        return info

    @property
    def subsets(self) -> tuple[str, ...]:
        """List the subsets. Without a split there is only one, which has no name."""
        return ("",) if self.split is None else SUBSETS

    def subset_of(self, source: Source) -> str:
        return "" if self.split is None else subset_of(source, self.split)

    def only(self, subset: str, records: Iterable[Record]) -> Iterator[Record]:
        return (record for record in records if self.subset_of(record.source) == subset)

    def filled_subsets(self, records: Iterable[Record]) -> set[str]:
        return {subset for subset in self.subsets if any(self.only(subset, records))}


class Writer:
    """A format has files for each source, files about all of them, or both.

    A resumed run skips finished sources, so `finish` may rely only on the records and on files in the folder.
    The constructor writes nothing, and raises a ValueError if the run can't succeed.
    """

    # What `finish` writes. A user's file of that name stops the run at once.
    whole_files: tuple[str, ...] = ()

    def __init__(self, folder: OutputFolder, dataset: Dataset) -> None:
        self.folder, self.dataset = folder, dataset
        for name in self.whole_files:
            folder.check_is_ours(name)

    @contextmanager
    def source(self, source: Source) -> Iterator[Callable[[Labelled], None]]:
        """Yield a function that gets each of its frames, and keeps none.

        Its files are whole after the block. If they can't be written, the block raises a ValueError or
        an OSError, and other sources can still be written.
        """
        yield lambda labelled: None

    def finish(self, records: Iterable[Record]) -> None:
        """Write the files about all sources.

        `records` may be too many for memory, and can be iterated again.
        """
