"""Tracing a module to ONNX with torch's TorchScript exporter, which needs no onnxscript."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from cache_core.forks import ForkSafeLock

OPSET = 17

_lock = ForkSafeLock()  # The exporter has global state.


def traced(
    module: nn.Module, example: Sequence[Tensor], inputs: dict[str, Any], outputs: dict[str, Any]
) -> bytes:
    """Return a module's graph. `inputs` and `outputs` have each one's name, and those of its varying axes."""
    file: Any = io.BytesIO()
    # What the exporter warns of, the check of a conversion covers.
    with _lock, _without_custom_functions(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            tuple(example),
            file,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes=inputs | outputs,
            opset_version=OPSET,
            dynamo=False,
        )
    return bytes(file.getvalue())


@contextmanager
def _without_custom_functions() -> Iterator[None]:
    """Skip the search for onnxscript functions, of which we have none. It imports onnx, which is slow."""
    steps = vars(import_module("torch.onnx._internal.torchscript_exporter.onnx_proto_utils"))
    search, steps["_add_onnxscript_fn"] = steps["_add_onnxscript_fn"], lambda graph, opsets: graph
    try:
        yield
    finally:
        steps["_add_onnxscript_fn"] = search
