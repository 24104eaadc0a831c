"""Bringing formats up to date with new corrections and names, from the journal and with no model."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from yoloe_cache.detection.detections import Detections
from yoloe_cache.labelling.corrections import Corrections
from yoloe_cache.labelling.folder import OutputFolder, places_of
from yoloe_cache.labelling.formats import FORMATS
from yoloe_cache.labelling.inventory import is_unchanged
from yoloe_cache.labelling.journal import Journal, Setup, SourceEntry, Whole
from yoloe_cache.labelling.label_files import place_of
from yoloe_cache.labelling.labelled import Labelled
from yoloe_cache.labelling.outputs import Goal, Outputs, UnwritableError
from yoloe_cache.labelling.records import Record
from yoloe_cache.media.frames import Fault, Frame, read_frames
from yoloe_cache.media.kinds import Clip
from yoloe_cache.media.pictures import Picture
from yoloe_cache.media.sources import Source


@dataclass(frozen=True)
class Updater:
    _journal: Journal
    _folder: OutputFolder
    _corrections: Corrections
    _goal: Goal
    _setups: Mapping[str, Setup]
    _fitting: Collection[str]  # The keys of the setups whose class numbers still hold.

    def update_other_formats(
        self, everyone: Sequence[tuple[Source, SourceEntry]], has_losses: bool = False
    ) -> set[str]:
        """Carry new corrections, names and deletions into the formats that this run doesn't name.

        Returns the formats that can't be brought up to date.
        """
        behind = set()
        for name, whole in self._journal.wholes().items():
            outdated = any(name in entry.outdated for _, entry in everyone)
            outdated |= has_losses and FORMATS[name].is_data_set
            places = [self._folder.path / place for place in places_of([name])]
            if name in self._goal.formats or not outdated or not any(map(Path.exists, places)):
                continue
            if not self._update(name, whole, everyone):
                behind.add(name)
                warnings.warn(
                    f"{places[0]} lacks new corrections, names or deletions, because it was made with other "
                    f"settings. Add --format {name} to write it again.",
                    stacklevel=1,
                )
        return behind

    def _update(self, name: str, whole: Whole, everyone: Sequence[tuple[Source, SourceEntry]]) -> bool:
        if not whole.settings or whole.settings not in self._fitting:
            return False
        setup = self._setups[whole.settings]._replace(names=self._goal.setup.names)
        goal = replace(self._goal, settings=whole.settings, setup=setup, formats=[name], split=whole.split)
        outputs = Outputs(self._journal, self._folder, self._corrections, goal)
        places = places_of([name])
        if outputs.per_source:
            files = {entry: list(self._journal.files_of(entry)) for _, entry in everyone}
            everyone = [(s, e) for s, e in everyone if any(place_of(f.name) in places for f in files[e])]
        has_label_files = any(any(self._folder.labels_of(entry, places)) for _, entry in everyone)
        # Otherwise its labels are written from the records, which a later run may have replaced.
        if not has_label_files and any(entry.settings != whole.settings for _, entry in everyone):
            return False
        self.write_again(outputs, name, everyone)
        outputs.finish(name, everyone, 0, is_changed=False)
        return True

    def write_again(
        self, outputs: Outputs, name: str, everyone: Iterable[tuple[Source, SourceEntry]]
    ) -> None:
        """Write the outdated sources' files in one format, from their records."""
        journal = self._journal
        for source, entry in everyone if name in outputs.per_source else ():
            if name not in entry.outdated or outputs.has(entry, name):
                continue
            if (
                entry.id in self._corrections.problems
                or not entry.settings
                or not is_unchanged(journal, entry)
            ):
                continue
            with suppress(UnwritableError):  # It stays outdated, and the run that names it reports the cause.
                with outputs.writing(source, [name]) as write:
                    for one in _replay(journal, source, entry, self._setups[entry.settings].provenance):
                        if isinstance(one, Fault):
                            raise UnwritableError(one.cause)
                        write(self._corrections.applied_to_frame(entry, one))
                outputs.remove_stale(entry, [name])
                entry.formats[name] = outputs.goal.split
                journal.put(entry)


def _replay(
    journal: Journal, source: Source, entry: SourceEntry, provenance: Mapping[str, Any]
) -> Iterator[Labelled | Fault]:
    """Yield a source's frames with the labels that the journal remembers."""
    records = {record.number: record for record in journal.records(entry, source)}
    clip = Clip(**{name: provenance[name] for name in ("stride", "start", "end") if name in provenance})
    for frame in read_frames([source], Picture, clip):
        if isinstance(frame, Fault):
            yield frame
        elif frame.number in records:
            yield _labelled(frame, records[frame.number])


def _labelled(frame: Frame, record: Record) -> Labelled:
    rows = record.detections
    tracks = [one.track for one in rows if one.track is not None]
    found = Detections(
        np.array([one.box for one in rows], np.float32).reshape(-1, 4),
        np.array([one.confidence for one in rows], np.float32),
        np.array([one.id for one in rows], np.int64),
        np.array([one.name for one in rows], object),
        (record.height, record.width),
        track_ids=np.array(tracks, np.int64) if tracks else None,
    )
    labelled = Labelled(frame, found)
    vars(labelled)["record"] = record  # It has the polygons, whose masks are gone.
    return labelled
