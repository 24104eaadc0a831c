"""Timing by turns, and printing the medians as ratios."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parents[1]
THREADS = int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count() or 1)
Figures = dict[str, float]


@contextmanager
def workplace() -> Iterator[Path]:
    """A temporary current folder, holding the cache and the weights. Enter it before importing torch."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(
            OMP_NUM_THREADS=str(THREADS),
            YOLO_OFFLINE="true",
            YOLO_AUTOINSTALL="false",
            ORT_DISABLE_TELEMETRY="1",
            CI="true",  # Turns OpenVINO's telemetry off for the peers.
            YOLO_VERBOSE="false",
            PROMPT_CACHE_URL=f"{folder}/cache",
            YOLOE_CACHE_WEIGHTS=f"{folder}/weights",
            PYTHONWARNINGS="ignore::FutureWarning",
            PYTHONPATH=str(ROOT),
        )
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # pip compiled the peers, but not this checkout.
        warnings.simplefilter("ignore", FutureWarning)
        os.chdir(folder)
        print(f"{THREADS} threads on each side; medians\n")
        try:
            yield Path(folder)
        finally:
            os.chdir(ROOT)


def timed(work: Callable[[], object]) -> Figures:
    start = time.perf_counter()
    work()
    return {"seconds": time.perf_counter() - start}


def process(*arguments: object) -> Figures:
    """Time and peak memory of a Python process, and any figures in the last line of JSON that it prints.

    A child starts with its parent's peak, so the caller must not have imported torch.
    """
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=output, stderr=errors)
        _, status, usage = os.wait4(child.pid, 0)
        figures = {"seconds": time.perf_counter() - start, "megabytes": usage.ru_maxrss * 1024 / 1e6}
        child.returncode = status
        output.seek(0)
        errors.seek(0)
        if status:
            sys.exit(errors.read().decode())
        printed = json.loads((output.read().splitlines() or [b"{}"])[-1])
    return figures | {name: value for name, value in printed.items() if isinstance(value, float)}


def medians(contenders: Mapping[str, Callable[[], Figures]], repeats: int) -> dict[str, Figures]:
    """The contenders take turns, so that a slow spell of the machine falls on all of them."""
    rounds = [{name: run() for name, run in contenders.items()} for _ in range(repeats)]
    return {
        name: {figure: statistics.median(one[name][figure] for one in rounds) for figure in figures}
        for name, figures in rounds[0].items()
    }


def steady_seconds(contenders: Mapping[str, Callable[[], object]], rounds: int = 5) -> Figures:
    """Each turn is a short burst after untimed runs, in which the last runtime's threads stop spinning."""

    def turn(work: Callable[[], object]) -> Figures:
        settled = time.perf_counter() + 0.2
        while time.perf_counter() < settled:
            work()
        return {"seconds": statistics.median(timed(work)["seconds"] for _ in range(3))}

    turns = {name: partial(turn, work) for name, work in contenders.items()}
    return {name: figures["seconds"] for name, figures in medians(turns, rounds).items()}


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def report(title: str, peer: float, ours: float, show: Callable[[float], str] = duration) -> None:
    ratio = f"peer/ours {peer / ours:.2f}  ours/peer {ours / peer:.3f}"
    print(f"{title:<62} peer {show(peer):>9}  ours {show(ours):>9}  {ratio}", flush=True)
