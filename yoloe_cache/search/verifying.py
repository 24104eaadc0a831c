"""Running the real detector on what the index found."""

import warnings
from collections.abc import Generator, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from yoloe_cache.detection.detector import Detector
from yoloe_cache.media.frames import Fault
from yoloe_cache.media.sources import Source
from yoloe_cache.search.extraction import Recipe
from yoloe_cache.search.ranking import Match, frame_of
from yoloe_cache.vocabulary.vocabulary import Vocabulary

# The index may lack an object's best anchor, so it tends to score low. The shortlist makes up for both.
SHORTLIST_CONF_SHARE = 0.5
SHORTLIST_FACTOR, MIN_SHORTLIST = 3, 30


class Recall(NamedTuple):
    """These counts of images compare a search with `detect`."""

    sampled: int
    detected: int  # Those in which `detect` finds something.
    found: int  # Those of them that a search finds.
    shortlisted: int  # Those of them that a search can find if it verifies.


def detected_again(
    matches: Iterable[Match], detector: Detector, classes: Vocabulary, settings: dict[str, Any]
) -> Generator[tuple[Match, Match], None, None]:
    """Yield each match, and the same with the detector's own result."""
    for match in matches:
        frame = frame_of(match, Source(match.path, Path(match.path).name, ""))
        if isinstance(frame, Fault):
            warnings.warn(f"Left out {match.path}: {frame.cause}.", stacklevel=1)
            continue
        found = detector.detect(frame.picture, classes, **settings, **Recipe(**match.settings).views)
        yield match, replace(match, detections=found)


def verified(pairs: Iterable[tuple[Match, Match]], top: int | None) -> list[Match]:
    """Return the best matches by their real scores, going beyond the shortlist while too few are true."""
    true = []
    for count, (_, match) in enumerate(pairs, 1):
        if len(match.detections):
            true.append(match)
        if top and len(true) >= top and count >= max(SHORTLIST_FACTOR * top, MIN_SHORTLIST):
            break
    return sorted(true, key=lambda match: -match.score)[:top]
