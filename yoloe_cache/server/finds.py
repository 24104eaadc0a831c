"""Single boxes from all over the folder, for a person to judge one after another."""

import heapq
from collections.abc import Collection, Iterator
from itertools import chain, islice, zip_longest

from yoloe_cache.labelling.edits import NO_ID, resolve
from yoloe_cache.labelling.labelled import record_of
from yoloe_cache.labelling.records import Detection
from yoloe_cache.server.scanning import Photo
from yoloe_cache.server.session import Session
from yoloe_cache.teaching.suggestions import rank_finds
from yoloe_cache.teaching.truth import Truth

MAX_RANKED = 1_000  # Photos, which are spread evenly over a larger folder.

Find = tuple[Photo, Detection]


def teaching_most(session: Session, names: Collection[str], limit: int) -> list[Find]:
    """Return the finds whose judging would teach most. The classes take turns."""
    scans = [(path, photo.scan) for path, photo in session.by_path.items() if photo.scan and photo.scan.found]
    pictures = [
        (session.truths.get(path) or Truth(path, None, path, [], [], False, []), scan.found, scan.untaught)
        for path, scan in scans[:: len(scans) // (MAX_RANKED + 1) + 1]
    ]

    def ranked(name: str) -> Iterator[Find]:
        for find in rank_finds(name, pictures, session.thresholds.get(name, session.conf)):
            yield session.by_path[find.truth.path], Detection(name, NO_ID, find.score, find.box)

    return list(islice(filter(None, chain.from_iterable(zip_longest(*map(ranked, names)))), limit))


def surest(session: Session, names: Collection[str], limit: int) -> list[Find]:
    """Return the best finds that nobody has judged, even if they are under the threshold."""

    def unjudged() -> Iterator[Find]:
        for photo in session.photos.values():
            if scan := photo.scan:
                labels = resolve(record_of(photo.source, None, None, scan.found), photo.edits, session.setup)
                boxes = (box for box in labels.detections if box.name in names)
                yield from ((photo, box) for box in boxes if not labels.is_persons(box))

    return heapq.nlargest(limit, unjudged(), key=lambda find: find[1].confidence)
