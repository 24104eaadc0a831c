"""A text tower's blocks on ONNX Runtime or OpenVINO.

One small graph is a block, and takes its weights as inputs. So they stay in the memory-mapped file that torch
reads too, and no encoder needs a graph of its own.
"""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from yoloe_cache.encoder.tower import Floats, TextTower
from yoloe_cache.runtimes.sessions import GRAPH_RUNTIMES, Session

# Compiled from block.onnxtxt. The parser takes longer to import than 80 names take to encode.
GRAPH = Path(__file__).with_name("block.onnx")

_sessions = {runtime: Session(runtime, GRAPH.read_bytes) for runtime in GRAPH_RUNTIMES}


class GraphBlocks:
    def __init__(self, tower: TextTower, runtime: str) -> None:
        self._session = _sessions[runtime]
        head_width = tower.width // tower.heads
        settings: dict[str, NDArray[Any]] = {
            "heads_shape": np.array([-1, 3 * tower.heads, head_width], np.int64),
            "scale": np.array([head_width**-0.5], np.float32),
            "is_quick_gelu": np.array([tower.activation == "quick_gelu"]),
        }
        self._blocks = [
            settings | {name.replace(".", "_"): weight for name, weight in block.items()}
            for block in tower.blocks()
        ]

    def __call__(self, nodes: Floats, ancestors: NDArray[np.bool_], ends: list[int]) -> Floats:
        mask = np.where(ancestors, np.float32(0), np.float32(-np.inf))
        for block in self._blocks:
            rows = np.array(ends if block is self._blocks[-1] else range(len(nodes)), np.int64)
            nodes = self._session({"x": nodes, "rows": rows, "mask": mask[rows], **block})["y"]
        return nodes
