"""Running an ONNX graph on a runtime that is chosen by name."""

import os
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from numpy.typing import NDArray

from cache_core.forks import ForkSafeLock
from yoloe_cache.runtimes.threads import thread_count

GRAPH_RUNTIMES = {"onnx": "onnx_runtime", "openvino": "openvino_runtime"}

# From inputs by name to outputs by name. Safe from several threads.
Run = Callable[[Mapping[str, NDArray[Any]]], dict[str, NDArray[Any]]]


def compiler(runtime: str) -> Callable[[bytes, int], Run]:
    """Import a runtime's `compile_graph(graph, threads)`."""
    module = import_module(f"yoloe_cache.runtimes.{GRAPH_RUNTIMES[runtime]}")
    compile_graph: Callable[[bytes, int], Run] = module.compile_graph
    return compile_graph


class Session:
    """A graph that is read and compiled on its first run in each process."""

    def __init__(self, runtime: str, read_graph: Callable[[], bytes]) -> None:
        self._runtime, self._read_graph = runtime, read_graph
        # A forked child lacks its parent's threads. It keeps what it inherits, since freeing that joins them.
        self._by_process: dict[int, Run] = {}
        self._lock = ForkSafeLock()

    def __call__(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        with self._lock:
            if (run := self._by_process.get(os.getpid())) is None:
                run = self._by_process[os.getpid()] = self.compile(thread_count())
        return run(inputs)

    def compile(self, threads: int) -> Run:
        return compiler(self._runtime)(self._read_graph(), threads)
