"""OpenVINO, on the CPU."""

import sys
import threading
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from cache_core.installs import needing_extra
from yoloe_cache.runtimes.sessions import Run

# OpenVINO reports each import to Intel, unless it can't import this package.
_TELEMETRY = "openvino_telemetry"
_is_blocked = sys.modules.setdefault(_TELEMETRY, None) is None  # type: ignore[arg-type]
try:
    with needing_extra("openvino", "The openvino runtime"):
        import openvino
finally:
    if _is_blocked:
        del sys.modules[_TELEMETRY]


def compile_graph(graph: bytes, threads: int) -> Run:
    core = openvino.Core()
    # It would choose bfloat16 on a processor that has it.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    model, local = core.compile_model(core.read_model(graph), "CPU", settings), threading.local()

    def run(inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        if not hasattr(local, "request"):
            local.request = model.create_infer_request()
        outputs = local.request.infer(dict(inputs), share_inputs=True)
        return {name: array for port, array in outputs.items() for name in port.names}

    return run
