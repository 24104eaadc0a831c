"""llama.cpp as a peer, with our model's weights, in a process that takes turns with ours."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.measure import ROOT, THREADS, Figures

# A Python with gguf, and with llama-cpp-python compiled on this machine. Ready-made builds are far slower.
PYTHON_VARIABLE = "LLAMA_CPP_PYTHON"
MAX_LOGIT_ERROR = 0.25  # It keeps KV in float16.


class LlamaPeer:
    def __init__(self, worker: subprocess.Popen, folder: Path) -> None:
        self._worker, self._folder = worker, folder

    def timed(self, flash: bool, action: str, *arguments: object) -> Figures:
        """Call a method of `llama_worker.Context`, with or without flash attention."""
        print(json.dumps([flash, action, *arguments]), file=self._worker.stdin, flush=True)
        if not (answer := self._worker.stdout.readline()):
            raise RuntimeError(f"llama.cpp's process ended during {action!r}.")
        return {"seconds": float(answer)}

    def checked_error(self, ours: torch.Tensor) -> float:
        """How far its latest logits are from ours. Raises if it can't have run the same model."""
        error = float(np.abs(np.load(self._folder / "logits.npy") - ours.numpy()).max())
        if not error <= MAX_LOGIT_ERROR:
            raise RuntimeError(f"llama.cpp's logits differ from ours by {error:.3g}.")
        return error


@contextmanager
def llama_peer(model: Any, columns: int) -> Iterator[LlamaPeer]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model.config.to_json_file(folder / "config.json")
        np.savez(folder / "weights.npz", **{key: value.detach() for key, value in model.named_parameters()})
        command = [os.environ[PYTHON_VARIABLE], ROOT / "benchmarks/llama_worker.py", folder, columns, THREADS]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(list(map(str, command)), text=True, **pipes) as worker:
            yield LlamaPeer(worker, folder)
