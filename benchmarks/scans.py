"""The search's scan beside FAISS's, each in a process that asks one question.

`benchmarks.search scans` runs this, with faiss-cpu. FAISS gets the easier job: it checks no checksum, ignores
each object's scale, and gives a segment's best objects, not the best frames. It maps files of its own. To
save memory they hold only the first segments, which it goes through until it has scanned as many as we do.
Neither side's imports, nor the rounding of its query, are timed.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measure import THREADS, Figures, medians, process, report, timed
from yoloe_cache.detection.selection import Rules
from yoloe_cache.network.backbone import Classifier
from yoloe_cache.search.folder import IndexFolder
from yoloe_cache.search.leaders import Leaders
from yoloe_cache.search.ranking import FIRST_DEPTH
from yoloe_cache.search.scan import Query
from yoloe_cache.vocabulary.vocabulary import Vocabulary

TOP = 20
FAISS_SEGMENTS = 100  # About 1 GB, which is far more than a processor's caches hold.

child = partial(process, "-m", "benchmarks.scans")
folder = IndexFolder(Path("index"))

Scan = Callable[[], object]


def ours(levels: list[Classifier]) -> Scan:
    count, manifest = len(levels[0].bias), folder.manifest()
    vocabulary = Vocabulary(list(map(str, range(count))), np.eye(count, dtype=np.float32))
    conf = json.loads(Path("conf.json").read_text())[str(count)]
    query, segments = Query(vocabulary, levels, Rules(conf, 0.7, 300, True)), folder.segments(manifest)
    return lambda: Leaders(query, segments, FIRST_DEPTH * TOP).frames()


def with_faiss(levels: list[Classifier], pool_threads: int) -> Scan:
    """Either FAISS has the threads, or each segment has one."""
    import faiss

    copies = len(folder.segments(folder.manifest())) - 1  # The first has only the real photos.
    queries = [np.rint(weight * (127 / np.abs(weight).max())) for weight, _ in levels]

    def scan_segment(number: int) -> None:
        faiss.omp_set_num_threads(THREADS // pool_threads)
        for level, query in enumerate(queries):
            faiss.read_index(f"faiss/{number % FAISS_SEGMENTS}.{level}", faiss.IO_FLAG_MMAP_IFC).search(
                query, TOP
            )

    return lambda: list(ThreadPoolExecutor(pool_threads).map(scan_segment, range(copies)))


PEERS = {
    "FAISS with its own threads": partial(with_faiss, pool_threads=1),
    "FAISS with a thread a segment": partial(with_faiss, pool_threads=THREADS),
}
SCANS = {"ours": ours, **PEERS}


def scan_once(library: str, prompts: str) -> Figures:
    saved, count = np.load("classifiers.npz"), int(prompts)
    pairs = zip(saved["weights"], saved["biases"], strict=True)
    scan = SCANS[library]([Classifier(weight[:count], bias[:count]) for weight, bias in pairs])
    start = time.process_time()
    return {"scan": timed(scan)["seconds"], "cpu": time.process_time() - start}


def write_for_faiss() -> Figures:
    import faiss

    Path("faiss").mkdir(exist_ok=True)
    for number, segment in enumerate(folder.segments(folder.manifest())[1 : 1 + FAISS_SEGMENTS]):
        for n, level in enumerate(segment.table().levels):
            codes, _ = level.features(np.arange(len(level.frames)))
            kind = faiss.ScalarQuantizer.QT_8bit_direct_signed
            index = faiss.IndexScalarQuantizer(codes.shape[1], kind, faiss.METRIC_INNER_PRODUCT)
            index.add_sa_codes(codes.view(np.uint8) ^ 128)
            faiss.write_index(index, f"faiss/{number}.{n}")
    os.sync()  # Or the disk would be busy during the first scans.
    return {}


def compare(prompts: tuple[int, ...], repeats: int) -> None:
    child("write_for_faiss")
    for count in prompts:
        runs = medians({name: partial(child, "scan_once", name, count) for name in SCANS}, repeats)
        peer = min(PEERS, key=lambda name: runs[name]["scan"])
        report(f"scan, {count} prompts; the peer is {peer}", runs[peer]["scan"], runs["ours"]["scan"])
        report("  its CPU time", runs[peer]["cpu"], runs["ours"]["cpu"])


if __name__ == "__main__":
    steps: dict[str, Callable[..., Figures]] = {step.__name__: step for step in (scan_once, write_for_faiss)}
    print(json.dumps(steps[sys.argv[1]](*sys.argv[2:])))
