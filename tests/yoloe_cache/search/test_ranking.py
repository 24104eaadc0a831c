"""Keeping only the best frames, on several threads, changes no result."""

import threading
import time
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from tests.support.processes import run_python
from tests.yoloe_cache.search.test_scan import query_of
from yoloe_cache.media.changes import state_of
from yoloe_cache.network.backbone import Classifier
from yoloe_cache.search import leaders, ranking
from yoloe_cache.search.folder import IndexFolder, Manifest
from yoloe_cache.search.objects import Objects
from yoloe_cache.search.segments import FrameRun, Segment
from yoloe_cache.search.tables import Table

SEGMENTS, FRAMES = 8, 25


def ranking_of(stale_share, kinds):
    """Each frame has one of so many kinds of object, so that scores tie."""
    random = np.random.default_rng(0)
    folder, manifest = IndexFolder(Path()), Manifest("0" * 16, "")
    folder.write(manifest)
    codes, boxes = random.integers(-127, 128, (kinds, 1, 16), np.int8), np.float32([[0, 0, 5, 5]])
    objects = [Objects((9, 9), boxes, np.uint8([0]), one, np.float32([0.003])) for one in codes]
    for _ in range(SEGMENTS):
        entries = []
        for place in range(FRAMES):
            (file := Path(f"{random.integers(2**60)}.jpg")).touch()
            state = "changed" if random.random() < stale_share else state_of(str(file))
            entries.append(FrameRun(str(file), 0, state, "digest", {}, first=place, count=1))
        table = Table.of([(None, objects[n]) for n in random.integers(kinds, size=FRAMES)], 1)
        Segment.write(folder.segments_folder(manifest.weights), table, entries)
    query = query_of(Classifier(random.standard_normal((1, 16), np.float32), np.float32([0])), 1e-6)
    return ranking.Ranking(folder, manifest, query), partial(
        leaders.Leaders, query, folder.segments(manifest)
    )


@pytest.mark.parametrize(("stale_share", "kinds"), [(0, 500), (0, 12), (0.9, 40)])
def test_the_best_few_are_those_of_a_scan_that_keeps_everything(stale_share, kinds, monkeypatch):
    monkeypatch.setattr(leaders, "thread_count", lambda: 3)
    monkeypatch.setattr(ranking, "DEEPER", 2)
    ranked, scan = ranking_of(stale_share, kinds)
    whole, best = scan(None), scan(10)
    everything = whole.frames()
    assert (len(everything), whole.has_all, best.has_all) == (SEGMENTS * FRAMES, True, False)
    assert best.frames().tolist() == everything[everything["score"] >= everything["score"][9]].tolist()

    def results(expected, count):
        return [(match.path, match.score) for match in islice(ranked.best_first(expected), count)]

    cases = (1, 1), (5, 5), (2, None)
    ours = [results(*case) for case in cases]
    monkeypatch.setattr(ranking, "FIRST_DEPTH", 10**6)
    assert ours == [results(*case) for case in cases] and len(ours[2]) > 10


def test_a_scan_works_after_the_main_thread_has_ended(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    code = """
        import threading
        from tests.yoloe_cache.search.test_ranking import leaders, ranking_of

        leaders.thread_count = lambda: 3
        _, scan = ranking_of(0, 12)
        main = threading.main_thread()
        threading.Thread(target=lambda: main.join() or print(len(scan(None).frames()))).start()
    """
    assert run_python(code) == f"{SEGMENTS * FRAMES}\n"


def test_an_error_in_any_thread_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(leaders, "thread_count", lambda: 3)
    _, scan = ranking_of(0, 12)
    table, caller = Segment.table, threading.current_thread()

    def fail_in_a_helper(segment, buffer):
        if threading.current_thread() is not caller:
            raise PermissionError("unreadable")
        time.sleep(0.05)
        return table(segment)

    monkeypatch.setattr(Segment, "table", fail_in_a_helper)
    with pytest.raises(PermissionError, match="unreadable"):
        scan(None)
