"""A text tower's blocks on ONNX Runtime or OpenVINO.

One small graph is a block, and takes its weights as inputs. So they stay in the memory-mapped file that torch
reads too. The graph is written out rather than traced, so that making it needs no torch.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from yoloe_cache.encoder.tower import NORM_EPSILON, Floats, TextTower
from yoloe_cache.network.sessions import Session

_BLOCK = """
<ir_version: 8, opset_import: ["" : 17]>
block (
    float[N, {width}] x, int64[R] rows, float[R, N] mask,
    float[{width}] ln_1_weight, float[{width}] ln_1_bias,
    float[{qkv_width}, {width}] attn_in_proj_weight, float[{qkv_width}] attn_in_proj_bias,
    float[{width}, {width}] attn_out_proj_weight, float[{width}] attn_out_proj_bias,
    float[{width}] ln_2_weight, float[{width}] ln_2_bias,
    float[H, {width}] mlp_c_fc_weight, float[H] mlp_c_fc_bias,
    float[{width}, H] mlp_c_proj_weight, float[{width}] mlp_c_proj_bias
) => (float[R, {width}] y) {{
    apart = Constant <value = int64[3] {{0, {qkv_heads}, {head_width}}}> ()
    together = Constant <value = int64[2] {{0, {width}}}> ()
    scale = Constant <value = float {{{scale}}}> ()

    normed = LayerNormalization <epsilon = {epsilon:f}> (x, ln_1_weight, ln_1_bias)
    qkv = Gemm <transB = 1> (normed, attn_in_proj_weight, attn_in_proj_bias)
    heads = Reshape (qkv, apart)
    heads_first = Transpose <perm = [1, 0, 2]> (heads)
    queries, key, value = Split <axis = 0> (heads_first)
    query = Gather <axis = 1> (queries, rows)
    key_columns = Transpose <perm = [0, 2, 1]> (key)
    products = MatMul (query, key_columns)
    scores = Mul (products, scale)
    masked = Add (scores, mask)
    attention = Softmax <axis = -1> (masked)
    mixed = MatMul (attention, value)
    rows_first = Transpose <perm = [1, 0, 2]> (mixed)
    joined = Reshape (rows_first, together)
    attended = Gemm <transB = 1> (joined, attn_out_proj_weight, attn_out_proj_bias)
    kept = Gather <axis = 0> (x, rows)
    halfway = Add (kept, attended)

    normed_again = LayerNormalization <epsilon = {epsilon:f}> (halfway, ln_2_weight, ln_2_bias)
    hidden = Gemm <transB = 1> (normed_again, mlp_c_fc_weight, mlp_c_fc_bias)
    {activation}
    change = Gemm <transB = 1> (activated, mlp_c_proj_weight, mlp_c_proj_bias)
    y = Add (halfway, change)
}}
"""
_ACTIVATIONS = {
    "gelu": """
        root_two = Constant <value = float {1.4142135381698608}> ()
        one = Constant <value = float {1.0}> ()
        half = Constant <value = float {0.5}> ()
        scaled = Div (hidden, root_two)
        erf = Erf (scaled)
        gate = Add (erf, one)
        doubled = Mul (hidden, gate)
        activated = Mul (doubled, half)
    """,
    "quick_gelu": """
        slope = Constant <value = float {1.702}> ()
        scaled = Mul (hidden, slope)
        gate = Sigmoid (scaled)
        activated = Mul (hidden, gate)
    """,
}


def block_graph(tower: TextTower) -> bytes:
    import onnx.parser  # An export brings its graph, and needs no onnx.

    head_width = tower.width // tower.heads
    text = _BLOCK.format(
        width=tower.width,
        qkv_width=3 * tower.width,
        qkv_heads=3 * tower.heads,
        head_width=head_width,
        scale=head_width**-0.5,
        epsilon=NORM_EPSILON,
        activation=_ACTIVATIONS[tower.activation],
    )
    return bytes(onnx.parser.parse_model(text).SerializeToString())


class GraphBlocks:
    def __init__(self, tower: TextTower, runtime: str, read_graph: Callable[[], bytes]) -> None:
        self._session = Session(runtime, read_graph)
        self._blocks = [{name.replace(".", "_"): w for name, w in block.items()} for block in tower.blocks()]

    def __call__(self, nodes: Floats, ancestors: NDArray[np.bool_], ends: list[int]) -> Floats:
        mask = np.where(ancestors, np.float32(0), np.float32(-np.inf))
        for block in self._blocks:
            rows = np.array(ends if block is self._blocks[-1] else range(len(nodes)), np.int64)
            nodes = self._session({"x": nodes, "rows": rows, "mask": mask[rows], **block})["y"]
        return nodes
