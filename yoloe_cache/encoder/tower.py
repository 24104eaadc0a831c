"""A causal CLIP text tower: its weights, and the fast pass over prefix trees."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save_file

from cache_core.files import replacing
from yoloe_cache.encoder.tokens import OPEN_CLIP
from yoloe_cache.encoder.trees import prefix_trees

Floats = NDArray[np.float32]
# Runs the transformer's blocks, which are nearly all the work, on some runtime. Given a row for each node,
# the ancestor mask and the end nodes, it returns a row for each end node.
RunBlocks = Callable[[Floats, NDArray[np.bool_], list[int]], Floats]

ACTIVATIONS = ("gelu", "quick_gelu")
NORM_EPSILON = 1e-5  # Also ONNX's default, which block.onnxtxt relies on.

_DTYPES = {"F16": np.float16, "F32": np.float32, "F64": np.float64}


@dataclass(frozen=True)
class TextTower:
    """The weights of an open_clip `TextTransformer`, under its names."""

    weights: Mapping[str, NDArray[Any]]
    heads: int
    activation: str
    dialect: str = OPEN_CLIP  # Of its tokenizer.

    @classmethod
    def load(cls, path: Path) -> Self:
        """Memory-map a file written by `save`."""
        # safetensors maps a file only for torch. It has checked that the tensors fill the file's end.
        data, weights = np.asarray(np.memmap(path, mode="c")), {}
        with safe_open(path, "np") as file:
            metadata = file.metadata()
            for name in reversed(file.offset_keys()):
                layout = file.get_slice(name)
                dtype, shape = np.dtype(_DTYPES[layout.get_dtype()]), layout.get_shape()
                data, tensor = np.split(data, [len(data) - prod(shape) * dtype.itemsize])
                weights[name] = tensor.view(dtype).reshape(shape)
        tower = cls(
            weights, int(metadata["heads"]), metadata["activation"], metadata.get("dialect", OPEN_CLIP)
        )
        if tower._checksum() != metadata["checksum"]:
            raise ValueError(f"{path} is damaged: its checksum is wrong.")
        return tower

    def save(self, path: Path) -> None:
        metadata = self._settings() | {"checksum": self._checksum()}
        with replacing(Path(path)) as draft:
            save_file({name: np.ascontiguousarray(w) for name, w in self.weights.items()}, draft, metadata)

    @property
    def context_length(self) -> int:
        return len(self.weights["positional_embedding"])

    @property
    def width(self) -> int:
        return int(self.weights["token_embedding.weight"].shape[1])

    def blocks(self) -> list[dict[str, Floats]]:
        """Return each block's weights. Those that are in fp32 already stay memory-mapped."""
        count = sum(name.endswith(".ln_1.weight") for name in self.weights)
        return [
            {name.removeprefix(block): self._fp32(name) for name in self.weights if name.startswith(block)}
            for block in (f"transformer.resblocks.{index}." for index in range(count))
        ]

    def encode(self, prompts: Sequence[Sequence[int]], run_blocks: RunBlocks) -> Floats:
        """Return unit vectors for unpadded token sequences that finish with the end token."""
        x = np.empty((len(prompts), self.width), np.float32)
        for tree in prefix_trees(prompts):
            tokens = self.weights["token_embedding.weight"][[token for _, token in tree.nodes]]
            nodes = tokens.astype(np.float32) + self._fp32("positional_embedding")[tree.depths]
            x[list(tree.ends)] = run_blocks(nodes, tree.ancestor_mask(), list(tree.ends.values()))
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + NORM_EPSILON)
        x = (x * self._fp32("ln_final.weight") + self._fp32("ln_final.bias")) @ self._fp32("text_projection")
        vectors: Floats = x / np.linalg.norm(x, axis=1, keepdims=True)
        return vectors

    def _fp32(self, name: str) -> Floats:
        return self.weights[name].astype(np.float32, copy=False)

    def _settings(self) -> dict[str, str]:
        dialect = {} if self.dialect == OPEN_CLIP else {"dialect": self.dialect}
        return {"heads": str(self.heads), "activation": self.activation, **dialect}

    def _checksum(self) -> str:
        checksum = xxhash.xxh3_128(" ".join(self._settings().values()).encode())
        for name, weight in sorted(self.weights.items()):
            checksum.update(f"{name} {weight.shape}".encode())
            checksum.update(np.ascontiguousarray(weight).data)
        return checksum.hexdigest()
