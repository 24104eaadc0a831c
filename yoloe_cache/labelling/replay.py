"""Frames with the labels that the journal remembers, for writing them again with no model."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from yoloe_cache.detection.detections import Detections
from yoloe_cache.labelling.journal import Journal, SourceEntry
from yoloe_cache.labelling.labelled import Labelled
from yoloe_cache.labelling.records import Record
from yoloe_cache.media.frames import Fault, Frame, read_frames
from yoloe_cache.media.kinds import Clip
from yoloe_cache.media.pictures import Picture
from yoloe_cache.media.sources import Source


def replay(
    journal: Journal, source: Source, entry: SourceEntry, provenance: Mapping[str, Any]
) -> Iterator[Labelled | Fault]:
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
