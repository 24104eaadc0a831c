"""Writing a search's matches in `detect`'s formats. A folder shows its latest search alone."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from cache_core.files import user_path
from yoloe_cache.labelling.apply import Job
from yoloe_cache.labelling.detectors import LazyDetector
from yoloe_cache.labelling.formats import checked_formats
from yoloe_cache.labelling.journal import Journal
from yoloe_cache.labelling.labelled import Labelled
from yoloe_cache.labelling.plan import Wish
from yoloe_cache.labelling.request import Request
from yoloe_cache.media.frames import Fault
from yoloe_cache.media.sources import Found, Source, common_root
from yoloe_cache.search.index import PhotoIndex
from yoloe_cache.search.ranking import Match, frame_of
from yoloe_cache.vocabulary.embedder import AnyClasses

SECONDS_A_FRAME = 1.0  # In the video that is made of a video's matches.


def save_search(
    index: PhotoIndex,
    classes: AnyClasses,
    save_dir: str | os.PathLike[str],
    formats: Iterable[str] = (),
    top: int | None = 20,
    *,
    verify: bool = False,
    template: str | None = None,
    on_skip: Callable[[str, str], None],
    **settings: Any,
) -> list[Match]:
    """Search as `PhotoIndex.search` does, and write the matches as `label` does.

    `on_skip` gets the path and the cause for each match that can't be written.
    """
    formats, kind = checked_formats(formats), {"search": "verified" if verify else "approximate"}
    request = Request(LazyDetector(**index.model.options), classes, template, settings | kind)
    assert request.wanted is not None
    detector, vocabulary = index.model.for_search(request.wanted, template, verify)
    request.detector = replace(request.detector, model=str(detector.model.path))
    setup = request.setup(vocabulary, detector.has_masks)
    wish = Wish(*setup, formats, keeps_root=False, allows_masks=verify)
    with Journal(user_path(save_dir)) as journal:
        setups = journal.setups().values()
        if any(not setup.is_search for setup in setups) or (not setups and any(journal.entries())):
            raise ValueError(f"{save_dir} holds the outputs of detect. Choose another folder.")
        matches = index.search(vocabulary, top, verify=verify, masks=wish.masks, **settings)
        by_path = defaultdict[str, list[Match]](list)
        for match in matches:
            by_path[match.path].append(match)
        folders = [index.folder.manifest().root, *map(os.path.dirname, by_path)]
        root = common_root([*filter(None, folders)] or ["/"])
        job = Job(journal, Found(root, {path: path for path in by_path}), wish, request.inputs)
        frames = (frame for source in job.plan.detect for frame in _frames(source, by_path[source.path]))
        for outcome in job.run(frames):
            if isinstance(outcome, Fault):
                on_skip(outcome.source.path, outcome.cause)
    return matches


def _frames(source: Source, matches: list[Match]) -> Iterator[Labelled | Fault]:
    for match in sorted(matches, key=lambda match: match.frame or 0):
        frame = frame_of(match, source)
        if isinstance(frame, Fault):
            yield frame
        else:
            yield Labelled(frame._replace(duration=SECONDS_A_FRAME), match.detections)
