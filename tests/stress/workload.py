"""Work whose right answers are known, and what must hold of a cache after any fault."""

import multiprocessing
import random
import sqlite3
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from cache_core import Budget, BytesCodec, Cache, Namespace

KIND, BUDGET, KEYS = "stress", 3_000_000, 150
OUR_FILES = {"yoloe-cache.txt", "index.lock", "index.sqlite3", "index.sqlite3-wal", "index.sqlite3-shm"}


@dataclass
class Trial:
    folder: Path
    chance: random.Random
    is_quick: bool

    def size(self, full, quick):
        return quick if self.is_quick else full

    def seed(self):
        return self.chance.randrange(2**32)


def value_of(key):
    """A third are large enough to be files. All together they are several budgets."""
    chance = random.Random(key)
    return chance.randbytes(chance.choice([100, 9000, 150_000]) + int(key))


def open_cache(location, hot=0, **options):
    return Cache(Namespace(KIND), BytesCodec(), location, budget=Budget(hot, BUDGET), **options)


def ask(cache, keys):
    keys = list(map(str, keys))
    served = cache.get_or_compute_many(keys, lambda missing: map(value_of, missing))
    assert served == list(map(value_of, keys)), "A wrong value was served."


def work(cache, seed, seconds):
    chance, end = random.Random(seed), time.monotonic() + seconds
    while time.monotonic() < end:
        ask(cache, chance.sample(range(KEYS), 4))
        if chance.random() < 0.3:
            cache.flush()
    cache.flush()


def start(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments, daemon=True)
    process.start()
    return process


def finish(*processes):
    for process in processes:
        process.join(120)
        assert process.exitcode == 0, f"A process ended with {process.exitcode}."


def check_working(cache):
    """Whatever it holds is right, and it stores, hits and keeps its budget."""
    for first in range(0, KEYS, 10):
        ask(cache, range(first, first + 10))
    cache.flush()
    ask(cache, [0])
    cache.flush()
    assert cache.get("0") == value_of("0"), "The cache no longer stores."
    cache.flush()


def check_folder(folder):
    check_working(open_cache(folder))
    open_cache(folder)  # Opening sweeps.
    root = folder / "prompt-cache"
    with closing(sqlite3.connect(root / "index.sqlite3")) as db:
        [(inline,)] = db.execute("SELECT total(length(value)) FROM entries")
        listed = {root / "values" / file for (file,) in db.execute("SELECT file FROM entries") if file}
    files = {file for file in root.rglob("*") if file.is_file() and file.name not in OUR_FILES}
    assert files == listed, f"Stray or missing files: {files ^ listed}"
    assert inline + sum(file.stat().st_size for file in files) <= BUDGET, "The folder is over its budget."
