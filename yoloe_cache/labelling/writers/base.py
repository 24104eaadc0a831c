"""The contract that every format's writer keeps."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from yoloe_cache.labelling.detections import Labelled
from yoloe_cache.labelling.folder import OutputFolder
from yoloe_cache.labelling.records import Record
from yoloe_cache.labelling.sources import Source


@dataclass(frozen=True)
class Dataset:
    """What holds for every frame in an output folder."""

    names: dict[int, str]
    # JSON data: "model", "weights", "prompts" by label, "conf", "class_conf" by label, and other settings.
    provenance: Mapping[str, Any] = field(default_factory=dict)
    split: float | None = None  # The share of the sources that is set aside for validation.


class Writer:
    """A format has files for each source, files about all of them, or both.

    A resumed run skips finished sources, so `finish` may rely only on the records and on files in the folder.
    The constructor writes nothing, and raises a ValueError if the run can't succeed.
    """

    whole_files: tuple[
        str, ...
    ] = ()  # What `finish` writes. A user's file of that name stops the run at once.

    def __init__(self, folder: OutputFolder, dataset: Dataset) -> None:
        self.folder, self.dataset = folder, dataset
        for name in self.whole_files:
            folder.check_is_ours(name)

    @contextmanager
    def source(self, source: Source) -> Iterator[Callable[[Labelled], None]]:
        """Yield a function that gets each of its frames, and keeps none.

        Its files are whole after the block.
        """
        yield lambda labelled: None

    def finish(self, records: Iterable[Record]) -> None:
        """Write the files about all sources.

        `records` may be too many for memory, and can be iterated again.
        """
