"""Writing sources and whole data sets in some formats, with one choice of settings."""

import errno
import json
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from typing import Any, Self

from cache_core import make_key
from yoloe_cache.labelling.corrections import Corrections
from yoloe_cache.labelling.folder import OutputFolder, places_of
from yoloe_cache.labelling.formats import FORMATS
from yoloe_cache.labelling.journal import File, Journal, Setup, SourceEntry, Whole
from yoloe_cache.labelling.label_files import LABEL_SUFFIXES, frame_of, place_of
from yoloe_cache.labelling.labelled import Labelled
from yoloe_cache.labelling.records import Record
from yoloe_cache.labelling.writers.base import Dataset, Writer
from yoloe_cache.media.changes import state_of
from yoloe_cache.media.sources import Source

_FOLDER_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)  # Every other source would fail too.


@dataclass(frozen=True)
class Goal:
    """What each source should have when the job is done."""

    settings: str  # The key of all that decides the detections.
    setup: Setup
    masks: bool
    formats: Sequence[str]
    split: float | None = None
    placeholders: Mapping[int, str] = field(default_factory=dict)

    @classmethod
    def of(cls, settings: str, setup: Setup, formats: Sequence[str], **others: Any) -> Self:
        """Return the goal that has masks if a format uses them. Refuse a format that the model can't give."""
        if not setup.has_masks and (masked := [name for name in formats if FORMATS[name].needs_masks]):
            model = setup.provenance["model"]
            raise ValueError(f"{model} has no masks, so it can't write {masked[0]}. Use a YOLOE -seg model.")
        masks = setup.has_masks and any(FORMATS[name].uses_masks for name in formats)
        return cls(settings, setup, masks, formats, **others)


class UnwritableError(Exception):
    """One source can't be written, and the others still may."""


@dataclass(frozen=True)
class _Records:
    journal: Journal
    corrections: Corrections
    entries: Sequence[tuple[Source, SourceEntry]]

    def __iter__(self) -> Iterator[Record]:
        for source, entry in self.entries:
            for record in self.journal.records(entry, source):
                yield self.corrections.applied(entry, record)


class Outputs:
    """Drives the writers of a goal's formats. The constructor checks them, and changes no output."""

    def __init__(self, journal: Journal, folder: OutputFolder, corrections: Corrections, goal: Goal) -> None:
        self._journal, self._folder, self._corrections, self.goal = journal, folder, corrections, goal
        dataset = Dataset(goal.setup.names, goal.setup.provenance, goal.split, goal.placeholders)
        self._writers: dict[str, Writer] = {
            name: resolve_name(f"yoloe_cache.labelling.writers.{FORMATS[name].writer}")(folder, dataset)
            for name in goal.formats
        }
        self.per_source = [n for n, one in self._writers.items() if type(one).source is not Writer.source]

    def has(self, entry: SourceEntry, name: str) -> bool:
        """Tell whether a source has its files in a format that has any."""
        return name not in self.per_source or entry.formats.get(name, -1) == self.goal.split

    def lacking(self, entry: SourceEntry) -> list[str]:
        holed = {place_of(file.name) for file in self._journal.files_of(entry) if not self._folder.has(file)}
        return [n for n in self.per_source if not self.has(entry, n) or holed & places_of([n])]

    @contextmanager
    def writing(self, source: Source, formats: Iterable[str]) -> Iterator[Callable[[Labelled], None]]:
        """Yield a function that writes a frame. A writer's failure becomes an `UnwritableError`."""
        self._folder.settings = self.goal.settings
        with ExitStack() as stack:
            with _blaming_the_source():
                functions = [stack.enter_context(self._writers[name].source(source)) for name in formats]

            def write(labelled: Labelled) -> None:
                with _blaming_the_source():
                    for function in functions:
                        function(labelled)

            yield write
            with _blaming_the_source():
                stack.close()

    def remove_stale(self, entry: SourceEntry, formats: Collection[str]) -> None:
        """Delete the files that a source had under another name or split, or for frames that it has lost."""
        journal, places = self._journal, places_of(formats)
        # The correction of a frame that is no longer taken has no other file to move to.
        stranded = set(self._corrections.of(entry))
        if stranded:
            stranded -= {record.number for record in journal.records(entry, entry.source())}

        def is_stale(file: File) -> bool:
            is_stranded = file.name.endswith(LABEL_SUFFIXES) and frame_of(entry, file.name) in stranded
            return file.run != journal.run and place_of(file.name) in places and not is_stranded

        self._folder.remove_files(entry, is_stale)

    def finish(
        self, name: str, covered: Sequence[tuple[Source, SourceEntry]], left_out: int, is_changed: bool
    ) -> None:
        """Write a format's files about all sources, unless nothing that goes into them has changed."""
        journal, goal, writer = self._journal, self.goal, self._writers[name]
        if writer.whole_files and left_out:
            warnings.warn(
                f"{writer.whole_files[0]} leaves out {left_out:,} sources of earlier runs, which had other "
                "classes, formats or another split. Name them too, with --resume.",
                stacklevel=1,
            )
        if keys := sorted({entry.settings for _, entry in covered if entry.settings} - {goal.settings}):
            setups = journal.setups()
            provenance = {**goal.setup.provenance, "earlier": [setups[key].provenance for key in keys]}
            writer.dataset = replace(writer.dataset, provenance=provenance)
        contents = [(*source, entry.settings, entry.digest, entry.has_masks) for source, entry in covered]
        inputs = json.dumps([goal.setup.provenance, goal.settings, goal.split, goal.placeholders, contents])
        whole, outdated = journal.wholes().get(name), [one for _, one in covered if name in one.outdated]
        # Reading every record again would be most of the time of a run that had nothing to do.
        if is_changed or outdated or not whole or whole.key != self._key(name, inputs):
            self._folder.settings = goal.settings
            writer.finish(_Records(journal, self._corrections, covered))
            with journal.transaction():
                journal.put_whole(name, Whole(self._key(name, inputs), goal.settings, goal.split))
                for entry in outdated:
                    if self.has(entry, name):
                        entry.outdated.remove(name)
                        journal.put(entry)

    def _key(self, name: str, inputs: str) -> str:
        files = (one.name for one in self._journal.files_of(None) if place_of(one.name) in places_of([name]))
        return make_key(inputs, *(str(state_of(f"{self._folder.path}/{file}")) for file in sorted(files)))


@contextmanager
def _blaming_the_source() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UnwritableError(str(error).removesuffix(".")) from error
    except OSError as error:
        if error.errno in _FOLDER_ERRORS:
            raise
        raise UnwritableError(
            f"{error.filename or 'its output'} can't be written: {error.strerror}"
        ) from error
