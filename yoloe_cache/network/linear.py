"""Matrix products on ONNX Runtime.

After each of its own, numpy keeps its threads spinning for so long that the next frame takes twice the time.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from yoloe_cache.runtimes.sessions import Session

# linear.onnx is this, as `onnx.parser.parse_model` compiles it. The slim install has no such parser.
SOURCE = """
<ir_version: 8, opset_import: ["": 17]>
linear (float[R, C] rows, float[N, C] weight, float[N, 1] bias) => (float[N, R] product) {
    product = Gemm <transB = 1> (weight, rows, bias)
}
"""
GRAPH = Path(__file__).with_suffix(".onnx")

_session = Session("onnx", GRAPH.read_bytes)

Matrix = NDArray[np.float32]


def linear(rows: Matrix, weight: Matrix, bias: Matrix | None = None) -> Matrix:
    """Compute rows @ weight.T + bias, laid out by columns, in which numpy finds rows' maxima far faster."""
    column = np.zeros((len(weight), 1), np.float32) if bias is None else bias[:, None]
    return _session({"rows": rows, "weight": weight, "bias": column})["product"].T
