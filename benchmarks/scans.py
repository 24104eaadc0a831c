"""The search's scan beside plain numpy, FAISS and USearch, each in a process that asks one question.

`benchmarks.search exact approximate` runs this, with faiss-cpu and usearch. The libraries get the easier job:
they ignore each object's scale, and give a segment's best objects, not every frame's best score.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray

from benchmarks.measure import THREADS, duration, medians, process, timed
from yoloe_cache.detection.selection import Rules
from yoloe_cache.network.backbone import Classifier
from yoloe_cache.search import scan
from yoloe_cache.search.segments import Segment
from yoloe_cache.vocabulary.vocabulary import Vocabulary

TOP = 100
SAMPLE_OBJECTS = 100_000  # A graph of all objects would take hours to build.

child = partial(process, "-m", "benchmarks.scans")


def stored_segments() -> list[Segment]:
    (folder,) = Path("index").glob("segments-*")
    return Segment.all_in(folder)


def classifiers(prompts: int) -> list[Classifier]:
    saved = np.load("classifiers.npz")
    return [
        Classifier(w[:prompts], b[:prompts]) for w, b in zip(saved["weights"], saved["biases"], strict=True)
    ]


def as_codes(rows: NDArray[np.float32]) -> NDArray[np.int8]:
    return np.rint(rows * (127 / np.abs(rows).max())).astype(np.int8)


def with_ours(segments: list[Segment], levels: list[Classifier]) -> None:
    count = len(levels[0].bias)
    vocabulary = Vocabulary(list(map(str, range(count))), np.eye(count, dtype=np.float32))
    conf = json.loads(Path("conf.json").read_text())[str(count)]
    query = scan.Query(vocabulary, levels, Rules(conf, 0.7, 300, True))
    for segment in segments:
        query.best_scores(segment.table())


def with_numpy(segments: list[Segment], levels: list[Classifier]) -> None:
    """Ours, with numpy's product at its best block size."""
    with patch.multiple(scan, linear=lambda rows, weight: np.dot(weight, rows.T).T, ROWS_AT_ONCE=2048):
        with_ours(segments, levels)


def with_usearch(segments: list[Segment], levels: list[Classifier]) -> None:
    from usearch.index import MetricKind, search

    for segment in segments:
        for level, (weight, _) in zip(segment.table().levels, levels, strict=True):
            if top := min(TOP, len(level.codes)):
                search(level.codes, as_codes(weight), top, MetricKind.IP, exact=True, threads=THREADS)


def with_faiss(segments: list[Segment], levels: list[Classifier]) -> None:
    """Over files of its own, which it maps. They get our checksum."""
    import faiss
    import xxhash

    for segment in segments:
        for number, (weight, _) in enumerate(levels):
            file = f"faiss/{segment.name}.{number}"
            xxhash.xxh3_128(np.memmap(file, mode="r").data).digest()
            faiss.read_index(file, faiss.IO_FLAG_MMAP_IFC).search(as_codes(weight).astype(np.float32), TOP)


SCANS = {"ours": with_ours, "numpy": with_numpy, "FAISS": with_faiss, "USearch": with_usearch}


def scan_once(library: str, prompts: str) -> dict[str, float]:
    work = partial(SCANS[library], stored_segments(), classifiers(int(prompts)))
    start = time.process_time()
    return {"scan": timed(work)["seconds"], "cpu": time.process_time() - start}


def write_for_faiss() -> dict[str, float]:
    import faiss

    Path("faiss").mkdir(exist_ok=True)
    for segment in stored_segments():
        for number, level in enumerate(segment.table().levels):
            if not (file := Path(f"faiss/{segment.name}.{number}")).exists():
                kind = faiss.ScalarQuantizer.QT_8bit_direct_signed
                index = faiss.IndexScalarQuantizer(level.codes.shape[1], kind, faiss.METRIC_INNER_PRODUCT)
                index.add_sa_codes(level.codes.view(np.uint8) ^ 128)
                faiss.write_index(index, str(file))
    return {}


Search = Callable[[NDArray[np.float32]], Any]


def inverted_lists(rows: NDArray[np.float32]) -> tuple[Search, int]:
    import faiss

    index = faiss.index_factory(rows.shape[1], "IVF256,SQ8", faiss.METRIC_INNER_PRODUCT)
    index.train(rows)
    index.add(rows)
    index.nprobe = 16
    return lambda query: index.search(query[None], TOP)[1][0], len(faiss.serialize_index(index))


def graph(rows: NDArray[np.float32]) -> tuple[Search, int]:
    from usearch.index import Index

    index = Index(ndim=rows.shape[1], metric="ip", dtype="i8", expansion_search=2 * TOP)
    index.add(np.arange(len(rows)), as_codes(rows), threads=THREADS)
    return lambda query: index.search(as_codes(query), TOP).keys, index.serialized_length


APPROXIMATE = {"FAISS IVF256,SQ8": inverted_lists, "USearch HNSW": graph}


def approximate(library: str) -> dict[str, float]:
    tables = [segment.table() for segment in stored_segments()[:10]]
    largest = int(np.argmax([len(level.codes) for level in tables[0].levels]))
    levels = [table.levels[largest] for table in tables]
    rows = np.concatenate([level.codes * level.scales[:, None] for level in levels])[:SAMPLE_OBJECTS]
    start = time.process_time()
    search, size = APPROXIMATE[library](rows)
    seconds, queries = time.process_time() - start, classifiers(100)[largest].weight
    recall = np.mean([np.isin(np.argsort(rows @ query)[-TOP:], search(query)).mean() for query in queries])
    return {"build": seconds / len(rows), "bytes": size / len(rows), "recall": float(recall)}


def compare_exact(prompts: tuple[int, ...], repeats: int) -> None:
    child("write_for_faiss")
    scans = {f"{name}, {n} prompts": partial(child, "scan_once", name, n) for n in prompts for name in SCANS}
    for name, run in medians(scans, repeats).items():
        times = f"{duration(run['scan'])}, {duration(run['cpu'])} of CPU"
        print(f"  {name}: {times}; peak memory {run['megabytes']:.0f} MB", flush=True)


def compare_approximate() -> None:
    for name in APPROXIMATE:
        run = child("approximate", name)
        print(
            f"  {name}: built in {1e6 * run['build']:.0f} s of CPU a million objects, "
            f"{run['bytes']:.0f} bytes an object, finds {run['recall']:.1%} of the best {TOP}",
            flush=True,
        )


if __name__ == "__main__":
    parts: dict[str, Any] = {part.__name__: part for part in (scan_once, write_for_faiss, approximate)}
    print(json.dumps(parts[sys.argv[1]](*sys.argv[2:])))
