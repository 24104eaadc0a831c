"""Faults of a cache folder. Each is followed by `check_folder`."""

import os
import resource
import threading
import time

from cache_core import forks
from cache_core.stores import open_store
from tests.stress.workload import KEYS, KIND, ask, check_folder, finish, open_cache, start, value_of, work

NOBODY = 65534


def _work_without_errors(folder, seed, seconds):
    forks.may_end_abruptly = lambda: False  # This fork stands for a main process, which writes behind.
    cache = open_cache(folder, hot=seed % 2 * 300_000, write_behind=seed % 3 > 0)
    work(cache, seed, seconds)
    assert cache.stats.hits and not cache.stats.errors, cache.stats


def _filled(trial):
    """By another process, so that no connection of ours keeps a copy of the index."""
    finish(start(lambda seed: work(open_cache(trial.folder), seed, 0.1), trial.seed()))
    return trial.folder / "prompt-cache"


def _flipped(data, chance):
    place = chance.randrange(len(data))
    return data[:place] + bytes([data[place] ^ 1 << chance.randrange(8)]) + data[place + 1 :]


def killed_writers(trial):
    for number in range(trial.size(200, 20) // 2):
        writers = [start(_work_without_errors, trial.folder, trial.seed(), 60) for _ in range(2)]
        for writer in writers:
            time.sleep(trial.chance.uniform(0, 0.08))
            writer.kill()
            writer.join()
            assert writer.exitcode == -9, "A writer failed before it was killed."
        if number % 5 == 4:
            finish(start(check_folder, trial.folder))


def eight_processes(trial):
    finish(*(start(_work_without_errors, trial.folder, trial.seed(), trial.size(60, 1.5)) for _ in range(8)))
    assert open_store(trial.folder).usage()[KIND].counters["evictions"]


def forks_of_a_busy_cache(trial):
    cache = open_cache(trial.folder, hot=300_000, write_behind=True)
    busy = threading.Thread(target=work, args=(cache, trial.seed(), trial.size(10, 1)))
    busy.start()
    while busy.is_alive():
        finish(start(work, cache, trial.seed(), 0.05))
    assert not cache.stats.errors


def damaged_values(trial):
    for _ in range(trial.size(30, 3)):
        files = sorted(_filled(trial).glob("values/*/*"))
        for file in files:
            data = file.read_bytes()
            file.write_bytes(trial.chance.choice([_flipped(data, trial.chance), data[: len(data) // 2], b""]))
        cache = open_cache(trial.folder)
        cache.peek_many(map(str, range(KEYS)))
        assert cache.stats.errors == len(files) > 0
        check_folder(trial.folder)


def damaged_index(trial):
    def with_flips(data):
        # Where rows, trees and the schema are: most other bytes are values, or unused.
        pages = [data[start : start + 16384] for start in range(0, len(data), 16384)]
        number = trial.chance.randrange(len(pages))
        pages[number] = pages[number][:-600] + _flipped(pages[number][-600:], trial.chance)
        return b"".join(pages)

    harms = [
        None,
        lambda data: trial.chance.randbytes(len(data)),
        lambda data: data[: trial.chance.randrange(len(data))],
        lambda data: data[:20_000] + trial.chance.randbytes(len(data) - 20_000),
        *[with_flips] * 4,
    ]
    for harm in harms * trial.size(30, 1):
        index = _filled(trial) / "index.sqlite3"
        index.write_bytes(harm(index.read_bytes())) if harm else index.unlink()
        finish(start(lambda seed: work(open_cache(trial.folder), seed, 0.05), trial.seed()))
        finish(start(check_folder, trial.folder))


def full_disk(trial):
    """No file can grow past a limit, so writes fail part of the way through, as on a full disk."""

    def work_within(limit, seed):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        cache = open_cache(trial.folder, write_behind=seed % 2)
        assert cache.get("0") == value_of("0"), "A hit needs no room."
        work(cache, seed, 0.2)
        assert cache.stats.errors

    for limit in [0, 40_000, 100_000, 400_000] * trial.size(5, 1):
        finish(start(check_folder, trial.folder))
        finish(start(work_within, limit, trial.seed()))


def read_only_folder(trial):
    def read():
        if os.getuid() == 0:  # Permissions don't bind root.
            os.setuid(NOBODY)
        cache = open_cache(trial.folder)
        assert cache.get_many(map(str, range(12))) == {str(key): value_of(str(key)) for key in range(12)}
        work(cache, trial.seed(), 0.2)

    finish(start(lambda: ask(open_cache(trial.folder), range(12))))
    paths = [trial.folder, *trial.folder.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    before = {path: path.read_bytes() for path in paths if path.is_file()}
    finish(start(read))
    assert before == {path: path.read_bytes() for path in trial.folder.rglob("*") if path.is_file()}
    for path in paths:
        path.chmod(0o700)


def clearing_a_home_folder_during_reads(trial):
    names = ["notes.txt", "values/stress/a.bin", "index.sqlite3", f"photos/{'0' * 32}.bin"]
    foreign = [trial.folder / name for name in names]
    for file in foreign:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    readers = [start(_work_without_errors, trial.folder, trial.seed(), trial.size(10, 1)) for _ in range(3)]
    store, removed = open_store(trial.folder), 0
    while any(reader.is_alive() for reader in readers):
        removed += sum(store.prune(kind, 100_000) + store.clear(kind) for kind in store.kinds())
        time.sleep(trial.chance.uniform(0, 0.1))
    finish(*readers)
    assert removed and all(file.read_text() == "mine" for file in foreign)


FAULTS = [
    killed_writers,
    eight_processes,
    forks_of_a_busy_cache,
    damaged_values,
    damaged_index,
    full_disk,
    read_only_folder,
    clearing_a_home_folder_during_reads,
]


def run(fault, trial):
    fault(trial)
    check_folder(trial.folder)
