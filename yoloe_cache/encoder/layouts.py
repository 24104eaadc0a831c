"""Finding a text tower's weights by how the model uses them, and giving them open_clip's names.

Names are no guide: each maker has its own, and a frozen TorchScript file has none, since its weights are
constants of the graph. So the model runs once while we note the operands of its norms and matrix products.
Unlike reading the graph, that also follows a scripted model's branches and sees each weight as it is applied.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from yoloe_cache.encoder.source_models import SourceModel


class UnknownLayout(Exception):
    """The model is not a stack of pre-norm transformer blocks."""


@dataclass
class _Affine:
    weight: Tensor  # A matrix has a row for each output, as in nn.Linear.
    bias: Tensor | None = None


@dataclass
class _Stage:
    """A layer norm, and the linear layers between it and the next."""

    norm: _Affine
    linears: list[_Affine] = field(default_factory=list)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tokens: Tensor | None = None
        self.positions: Tensor | None = None
        self.stages: list[_Stage] = []
        self._unbiased: Tensor | None = None  # The latest product, to which a bias may yet be added.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes seconds.

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        names = (argument.name for argument in func._schema.arguments)
        self._note(func.overloadpacket.__name__, dict(zip(names, args, strict=False)), result)
        return result

    def _note(self, operator: str, given: Mapping[str, Any], result: Any) -> None:
        match operator:
            case "embedding" if self.tokens is None:
                self.tokens = given["weight"]
            case "add" | "add_" if isinstance(given["other"], Tensor):
                self._add(given["self"], given["other"])
            case "layer_norm":
                ones = given["input"].new_ones(given["normalized_shape"])
                self._norm(ones if given.get("weight") is None else given["weight"], given.get("bias"))
            case "linear" | "mkldnn_linear":
                self._linear(given["weight"], given.get("bias"))
            case "addmm":
                self._linear(given["mat2"].T, given["self"])
            case "matmul" | "mm" if (matrix := given.get("other", given.get("mat2"))).ndim == 2:
                self._linear(matrix.T, None)  # Attention's own products have a batch on both sides.
                self._unbiased = result
            case "_native_multi_head_attention":
                self._attention(given)
            case "_transformer_encoder_layer_fwd":
                self._norm(given["norm_weight_1"], given["norm_bias_1"])
                self._attention(given)
                self._norm(given["norm_weight_2"], given["norm_bias_2"])
                self._linear(given["ffn_weight_1"], given["ffn_bias_1"])
                self._linear(given["ffn_weight_2"], given["ffn_bias_2"])

    def _add(self, *terms: Tensor) -> None:
        smaller, larger = sorted(terms, key=Tensor.numel)
        if not self.stages:
            if smaller.is_floating_point() and self.tokens is not None and self.positions is None:
                self.positions = smaller  # The other term has a row for each prompt.
        elif larger is self._unbiased and smaller.ndim == 1:
            self.stages[-1].linears[-1].bias = smaller

    def _norm(self, weight: Tensor, bias: Tensor | None) -> None:
        self.stages.append(_Stage(_Affine(weight, bias)))
        self._unbiased = None

    def _linear(self, weight: Tensor, bias: Tensor | None) -> None:
        if self.stages:
            self.stages[-1].linears.append(_Affine(weight, bias))

    def _attention(self, given: Mapping[str, Any]) -> None:
        self._linear(given["qkv_weight"], given["qkv_bias"])
        self._linear(given["proj_weight"], given["proj_bias"])


def text_weights(model: SourceModel) -> dict[str, NDArray[Any]]:
    """Collect the tower's tensors. Only a probe can tell that they are complete."""
    # TorchScript's optimiser would fuse operators out of sight.
    with torch.jit.optimized_execution(False), _Recorder() as seen:  # type: ignore[attr-defined]
        model(["one", "two"])
    if seen.tokens is None or seen.positions is None or len(seen.stages) < 3 or len(seen.stages) % 2 == 0:
        raise UnknownLayout
    *blocks, final = seen.stages
    if len(final.linears) != 1:
        raise UnknownLayout
    weights = {
        "token_embedding.weight": seen.tokens.detach(),
        "positional_embedding": _joined([seen.positions.flatten(0, -2)]),
        "text_projection": _joined([final.linears[0].weight.to_dense().T]),
    }
    for name, parts in [*_block_layers(blocks), ("ln_final.", [final.norm])]:
        biases = [torch.zeros(len(part.weight)) if part.bias is None else part.bias for part in parts]
        weights[name + "weight"] = _joined([part.weight for part in parts])
        weights[name + "bias"] = _joined(biases)
    # numpy has no bfloat16.
    return {name: (w.float() if w.dtype == torch.bfloat16 else w).numpy() for name, w in weights.items()}


def _block_layers(stages: Sequence[_Stage]) -> Iterator[tuple[str, list[_Affine]]]:
    for index, (attention, mlp) in enumerate(zip(stages[::2], stages[1::2], strict=True)):
        if len(attention.linears) < 2 or len(mlp.linears) != 2:
            raise UnknownLayout
        block = f"transformer.resblocks.{index}."
        yield block + "ln_1.", [attention.norm]
        yield block + "attn.in_proj_", attention.linears[:-1]  # Query, key and value, in one or apart.
        yield block + "attn.out_proj.", attention.linears[-1:]
        yield block + "ln_2.", [mlp.norm]
        yield block + "mlp.c_fc.", mlp.linears[:1]
        yield block + "mlp.c_proj.", mlp.linears[1:]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """Join tensors into a copy: freezing merges equal constants, and safetensors refuses shared memory."""
    return torch.cat([part.detach().to_dense() for part in parts]).contiguous()
