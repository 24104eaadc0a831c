"""Ruling out most objects with 8-bit products, and never one that float32 would keep.

A prompt's weight w is rounded to whole steps: w = step * q + e. For an object's codes c, the product c.q is
an exact integer, and |c.e| <= |c| |e|. So its logit is at most scale * step * c.q + size * |e| + bias, where
size is the largest scale * |c| in its block. It passes if that reaches the floor for any prompt.
"""

from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from yoloe_cache.network.backbone import Classifier
from yoloe_cache.runtimes.sessions import Run, compiler
from yoloe_cache.search.tables import SHIFT, BlockLevel

# screen.onnx is this, as `onnx.parser.parse_model` compiles it. The slim install has no such parser.
# The weights are q + SHIFT. A zero point would slow the product, so the stored offsets undo the shift.
SOURCE = """
<ir_version: 8, opset_import: ["": 17]>
screen (
    int8[B, C, W] codes, float[B, 1, W] scales, int32[B, 1, W] offsets, float[B, 1, 1] sizes,
    uint8[N, C] weight, float[N, 1] errors, float[N, 1] floors
) => (bool[B, N, W] passes) {
    shifted = MatMulInteger (weight, codes)
    whole = Sub (shifted, offsets)
    products = Cast <to = 1> (whole)
    scaled = Mul (products, scales)
    margins = Mul (sizes, errors)
    needed = Sub (floors, margins)
    passes = GreaterOrEqual (scaled, needed)
}
"""
GRAPH = Path(__file__).with_suffix(".onnx")

# Without VNNI, x86 adds pairs of products in 16 bits. Weights of at most 128 can't overflow them.
STEPS = SHIFT
LOGITS_AT_ONCE = 2**17  # They stay in the processor's cache.


@cache
def _graph() -> Run:
    """Compile it without threads of its own, since each segment has one. So it also outlives a fork."""
    return compiler("onnx")(GRAPH.read_bytes(), 1)


class Screen:
    """Finds the objects to which one level's classifier may give a high logit."""

    def __init__(self, classifier: Classifier) -> None:
        weight, bias = classifier.weight.astype(np.float64), classifier.bias.astype(np.float64)[:, None]
        self._steps = np.maximum(np.abs(weight).max(1, keepdims=True) / STEPS, 1e-20)
        exact = weight / self._steps
        rounded = np.rint(exact)
        # This is twice what float32 can lose, in the graph and in any order of summing the true logit.
        rounding = (weight.shape[1] + 16) * 2.0**-23
        errors = np.linalg.norm(exact - rounded, axis=1) + rounding * np.linalg.norm(exact, axis=1)
        self._bias, self._run = bias + rounding * np.abs(bias), _graph()
        self._prompts = {
            "weight": (rounded + SHIFT).astype(np.uint8),
            "errors": errors[:, None].astype(np.float32),
        }

    def passes(self, level: BlockLevel, floor: float) -> NDArray[np.bool_]:
        """Tell for each object whether any of its logits may reach `floor`."""
        inputs = self._prompts | {"floors": ((floor - self._bias) / self._steps).astype(np.float32)}
        blocks, _, width = level.codes.shape
        count = max(LOGITS_AT_ONCE // (width * len(self._steps)), 1)
        passes = np.empty((blocks, width), np.bool_)
        for start in range(0, blocks, count):
            part = slice(start, start + count)
            inputs |= {name: getattr(level, name)[part] for name in ("codes", "scales", "offsets", "sizes")}
            self._run(inputs)["passes"].any(1, out=passes[part])
        return passes.ravel()[: len(level.frames)]
