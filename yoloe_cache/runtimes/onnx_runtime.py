"""ONNX Runtime, on the CPU."""

import os

from yoloe_cache.runtimes.sessions import Run

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Its builds report usage otherwise, from the import on.
import onnxruntime


def compile_graph(graph: bytes, threads: int) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Between runs its threads would keep the cores busy, which the next graph and the decoder need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, dict(inputs)), strict=True))
