"""ONNX Runtime, on the CPU."""

import platform
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]
from numpy.typing import NDArray

from yoloe_cache.runtimes.sessions import Run

WEIGHTS_FILE = "weights"
CACHE_LINE_BYTES = 64


class OptimisedGraph(NamedTuple):
    """A graph with its operators fused and its weights reordered. It is valid only for one `target`."""

    graph: NDArray[np.uint8]
    weights: NDArray[np.uint8]


def target() -> str:
    """Name this build and this processor's instructions, which decide how weights are reordered."""
    instructions = sorted(name for name, is_present in __cpu_features__.items() if is_present)
    build = onnxruntime.__version__, onnxruntime.get_build_info(), platform.system(), platform.machine()
    return " ".join([*build, *instructions])


def compile_graph(graph: bytes, threads: int) -> Run:
    return _Graph(graph, _options(threads))


def optimise(graph: bytes) -> OptimisedGraph:
    """Do the slow part of `compile_graph`, so that its result can be kept."""
    with tempfile.TemporaryDirectory() as folder:
        graph_file, weights_file = Path(folder, "graph.onnx"), Path(folder, WEIGHTS_FILE)
        options = _options(threads=1)
        options.optimized_model_filepath = str(graph_file)
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", WEIGHTS_FILE
        )
        _Graph(graph, options)
        return OptimisedGraph(np.fromfile(graph_file, np.uint8), np.fromfile(weights_file, np.uint8))


def load_optimised(optimised: OptimisedGraph, threads: int, in_place: bool = False) -> Run:
    """`in_place` suits a transformer: aligning and packing its weights triples its memory, and gains 3%."""
    options, weights = _options(threads), optimised.weights if in_place else _aligned(optimised.weights)
    options.add_session_config_entry("session.disable_prepacking", str(int(in_place)))
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_external_initializers_from_files_in_memory([WEIGHTS_FILE], [weights], [len(weights)])
    options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    return _Graph(optimised.graph.tobytes(), options, weights)


class _Graph:
    def __init__(self, graph: bytes, options: Any, weights: NDArray[np.uint8] | None = None) -> None:
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self._weights = weights  # The session reads them in place, and doesn't keep them alive.
        self._names = [output.name for output in self._session.get_outputs()]

    def __call__(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        return dict(zip(self._names, self._session.run(self._names, dict(inputs)), strict=True))


def _options(threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Between runs its threads would keep the cores busy, which the next graph and the decoder need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _aligned(data: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Copy bytes to the start of a cache line, where the kernels' vector loads are quickest."""
    room = np.empty(len(data) + CACHE_LINE_BYTES, np.uint8)
    aligned = room[-room.ctypes.data % CACHE_LINE_BYTES :][: len(data)]
    aligned[:] = data
    return aligned
