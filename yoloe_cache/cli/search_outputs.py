"""Writing a search's matches in `detect`'s formats. A folder shows its latest search alone."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from yoloe_cache.cli import report
from yoloe_cache.cli.request import Request
from yoloe_cache.labelling.formats import FORMATS
from yoloe_cache.labelling.job import Job, Policy
from yoloe_cache.labelling.journal import Journal, Setup
from yoloe_cache.labelling.labelled import Labelled
from yoloe_cache.labelling.outputs import Goal
from yoloe_cache.media.frames import Fault
from yoloe_cache.media.sources import Found, Source, common_root
from yoloe_cache.search.index import PhotoIndex, facts_of
from yoloe_cache.search.ranking import Match
from yoloe_cache.search.verifying import frame_of

SECONDS_A_FRAME = 1.0  # In the video that is made of a video's matches.


def search_into(
    save_dir: Path,
    formats: Sequence[str],
    index: PhotoIndex,
    request: Request,
    top: int | None,
    verify: bool,
    inputs: Iterable[Path],
) -> list[Match]:
    wanted = request.classes or request.embeddings
    assert wanted
    facts = facts_of(index, wanted, request.template, verify)
    settings = request.settings | {"search": "verified" if verify else "approximate"}
    request = replace(request, detector=replace(request.detector, model=facts.model), settings=settings)
    if not facts.has_masks and (masked := [name for name in formats if FORMATS[name].needs_masks]):
        raise ValueError(f"{facts.model} has no masks, so it can't write {masked[0]}. Use a -seg checkpoint.")
    masks = verify and facts.has_masks and any(FORMATS[name].uses_masks for name in formats)
    with Journal(save_dir) as journal:
        setups = journal.setups().values()
        if any("search" not in setup.provenance for setup in setups) or (
            not setups and any(journal.entries())
        ):
            raise ValueError(f"{save_dir} holds the outputs of detect. Choose another folder.")
        chosen = {name: value for name, value in settings.items() if name != "search"}
        matches = index.search(facts.vocabulary, top, verify=verify, masks=masks, **chosen)
        by_path = defaultdict[str, list[Match]](list)
        for match in matches:
            by_path[match.path].append(match)
        root = common_root([*filter(None, [facts.root]), *map(os.path.dirname, by_path)] or ["/"])
        setup = Setup(facts.vocabulary.names, facts.has_masks, request.provenance)
        goal = Goal(request.key, setup, masks, formats, None)
        policy = Policy(keeps_root=False, keeps_others=False)
        job = Job(journal, Found(root, {path: path for path in by_path}), goal, policy, inputs)
        for outcome in job.write(one for source in job.todo for one in _frames(source, by_path[source.path])):
            if isinstance(outcome, Fault):
                report.print_fault(outcome.source.path, outcome.cause, as_json=False)
        job.finish()
    return matches


def _frames(source: Source, matches: list[Match]) -> Iterator[Labelled | Fault]:
    for match in sorted(matches, key=lambda match: match.frame or 0):
        frame = frame_of(match, source)
        if isinstance(frame, Fault):
            yield frame
        else:
            yield Labelled(frame._replace(duration=SECONDS_A_FRAME), match.detections)
