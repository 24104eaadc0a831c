"""Spreading work on sources over a Ray cluster. Ray Data schedules it, and repeats what a dead worker had."""

import logging
import os
import pickle
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

from cache_core.installs import needing_extra
from yoloe_cache.media.sources import Source

T = TypeVar("T")
Work = Callable[[list[Source]], Iterable[T]]

MIN_IMAGES_A_TASK = 8
MAX_IMAGE_TASKS = 10_000  # Ray holds an object for each from the start.


def spread(
    address: str, sources: Sequence[Source], start: Callable[[], Work[T]], gpus: float = 0
) -> Generator[T, None, None]:
    """Yield all that the workers yield, in the order of the sources.

    Each worker calls `start` once, and then its result with one video or a few images at a time. That may
    be repeated, so it should change nothing. Workers must see the sources at the same paths, and
    `start` must put its model on the `worker_device`.
    """
    if address == "local" or "://" in address:  # A new cluster, or a client that Ray Data can't use.
        raise ValueError(f"Run on a machine of the Ray cluster, with HOST:PORT or auto, not {address}.")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    with needing_extra("ray", "Running on a Ray cluster"):
        import pyarrow  # noqa: F401 (Ray without its "data" extra lacks it)
        import ray
        import ray.data
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
        raise ValueError(f"Can't join a Ray cluster at {address}: {error}") from error
    try:
        if ray.cluster_resources().get("GPU", 0) < gpus:
            logging.warning("The Ray cluster has no GPU now, so this job waits for one.")
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        tasks = [{"sources": pickle.dumps(some)} for some in _tasks(sources)]
        results = ray.data.from_items(tasks, override_num_blocks=len(tasks)).map_batches(
            _Worker,
            fn_constructor_args=(start, Path.cwd()),
            batch_size=1,  # One task. With GPUs, Ray insists on a number.
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=len(tasks)),
            num_cpus=1,
            num_gpus=gpus,
        )
        for row in results.iter_rows():
            result = pickle.loads(row["result"])
            if isinstance(result, Exception):
                raise ValueError(f"On a Ray worker: {result}") from result
            yield result
    except ray.exceptions.RayError as error:
        raise ValueError(f"The Ray job failed: {str(error).strip().splitlines()[-1]}") from error
    finally:
        ray.shutdown()


def worker_device(asked: str | int | None) -> str:
    """Return the device that Ray gave the calling worker. Of the one asked for, only the kind counts."""
    import ray

    if not (given := ray.get_gpu_ids()):  # Ray doesn't hide the machine's GPUs from such a worker.
        return "cpu"
    if (kind := str(asked).lower().partition(":")[0]) in ("mps", "xpu"):
        return kind
    # torch counts only the visible GPUs. Unless Ray was told otherwise, that is the given one alone.
    gpu = str(given[0])
    visible = (os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES", "")).split(",")
    return f"cuda:{visible.index(gpu) if gpu in visible else gpu}"


def _tasks(sources: Sequence[Source]) -> Iterator[list[Source]]:
    for is_video, alike in groupby(sources, lambda source: source.is_video):
        some, size = list(alike), 1 if is_video else max(MIN_IMAGES_A_TASK, len(sources) // MAX_IMAGE_TASKS)
        yield from (some[first : first + size] for first in range(0, len(some), size))


class _Worker:
    def __init__(self, start: Callable[[], Work[Any]], folder: Path) -> None:
        with suppress(OSError):  # Then only absolute paths work.
            os.chdir(folder)
        self._start = start
        self._work: Work[Any] | None = None

    def __call__(self, batch: dict[str, Any]) -> Iterator[dict[str, Any]]:
        try:
            work = self._work = self._work or self._start()
            for sources in batch["sources"]:
                for result in work(pickle.loads(sources)):
                    yield {"result": [pickle.dumps(result)]}
        except (ValueError, OSError) as error:  # A user's mistake, which Ray would bury in tracebacks.
            yield {"result": [pickle.dumps(ValueError(str(error)))]}
