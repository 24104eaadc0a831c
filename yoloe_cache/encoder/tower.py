"""A causal CLIP text tower that computes each distinct token prefix once.

Under a causal mask a position depends only on the tokens before it. So padding after the end token can be
dropped, and prompts that begin alike share those positions. The prompts are laid out as a prefix tree, and
each node attends to its ancestors.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
import xxhash
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from cache_core.files import replacing

# Attention over a tree is quadratic in its nodes. A cap keeps time linear in the prompts and memory flat.
MAX_NODES = 512

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


@dataclass
class PrefixTree:
    """Token sequences with their common beginnings merged."""

    nodes: dict[tuple[int, int], int] = field(default_factory=dict)  # (parent, token) -> node
    depths: list[int] = field(default_factory=list)
    ends: dict[int, int] = field(default_factory=dict)  # row of the result -> its last node

    def add(self, row: int, tokens: Sequence[int]) -> None:
        node = -1
        for depth, token in enumerate(tokens):
            node = self.nodes.setdefault((node, token), len(self.nodes))
            if node == len(self.depths):
                self.depths.append(depth)
        self.ends[row] = node

    def ancestor_mask(self) -> Tensor:
        mask = torch.eye(len(self.nodes), dtype=torch.bool).numpy()
        for (parent, _), node in self.nodes.items():
            if parent >= 0:
                mask[node] |= mask[parent]
        return torch.from_numpy(mask)


def prefix_trees(prompts: Sequence[Sequence[int]]) -> Iterator[PrefixTree]:
    """Split prompts among trees of bounded size. Sorting puts those that begin alike in one tree."""
    tree = PrefixTree()
    for row in sorted(range(len(prompts)), key=lambda row: tuple(prompts[row])):
        if tree.ends and len(tree.nodes) + len(prompts[row]) > MAX_NODES:
            yield tree
            tree = PrefixTree()
        tree.add(row, prompts[row])
    yield tree


def _exact_dtype(device: torch.device) -> torch.dtype:
    """A process may have traded fp32's precision for speed, but its vectors will serve other processes."""
    backend: Any = {"cpu": torch.backends.mkldnn, "cuda": torch.backends.cuda}.get(device.type)
    return torch.float64 if backend and backend.matmul.fp32_precision in ("tf32", "bf16") else torch.float32


@dataclass(frozen=True)
class TextTower:
    """The weights of an open_clip `TextTransformer`, under its names, and a forward pass over them."""

    weights: Mapping[str, Tensor]
    heads: int
    activation: str

    @classmethod
    def load(cls, path: Path) -> Self:
        """Memory-map a file written by `save`."""
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
            weights = {name: file.get_tensor(name) for name in file.offset_keys()}
        tower = cls(weights, int(metadata["heads"]), metadata["activation"])
        if tower._checksum() != metadata["checksum"]:
            raise ValueError(f"{path} is damaged: its checksum is wrong.")
        return tower

    def save(self, path: Path) -> None:
        metadata = {"heads": str(self.heads), "activation": self.activation, "checksum": self._checksum()}
        with replacing(Path(path)) as draft:
            save_file({name: weight.contiguous() for name, weight in self.weights.items()}, draft, metadata)

    def to(self, device: torch.device) -> Self:
        """The tower in fp32 on `device`. Weights that are so already stay memory-mapped."""
        weights = {name: weight.to(device, torch.float32) for name, weight in self.weights.items()}
        return type(self)(weights, self.heads, self.activation)

    @property
    def context_length(self) -> int:
        return len(self.weights["positional_embedding"])

    @torch.inference_mode()
    def encode(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """Unit vectors, on the CPU, for unpadded token sequences that finish with the end token."""
        vectors = torch.empty(len(prompts), self.weights["text_projection"].shape[1], dtype=torch.float32)
        for tree in prefix_trees(prompts):
            vectors[list(tree.ends)] = self._encode_tree(tree).to(vectors)
        return vectors

    def _encode_tree(self, tree: PrefixTree) -> Tensor:
        x = self.weights["token_embedding.weight"][[token for _, token in tree.nodes]]
        x = x.to(_exact_dtype(x.device)) + self.weights["positional_embedding"][tree.depths]
        mask = tree.ancestor_mask().to(x.device)
        layers = sum(name.endswith(".ln_1.weight") for name in self.weights)
        for layer in range(layers):
            block = f"transformer.resblocks.{layer}."
            qkv = self._linear(self._norm(x, block + "ln_1."), block + "attn.in_proj_")
            query, key, value = qkv.view(1, len(x), 3, self.heads, -1).permute(2, 0, 3, 1, 4)
            if layer == layers - 1:  # From here on only the end tokens matter.
                ends = list(tree.ends.values())
                x, query, mask = x[ends], query[:, :, ends], mask[ends]
            attended = F.scaled_dot_product_attention(query, key, value, mask)
            x = x + self._linear(attended[0].transpose(0, 1).flatten(1), block + "attn.out_proj.")
            hidden = self._linear(self._norm(x, block + "ln_2."), block + "mlp.c_fc.")
            x = x + self._linear(ACTIVATIONS[self.activation](hidden), block + "mlp.c_proj.")
        return F.normalize(self._norm(x, "ln_final.") @ self.weights["text_projection"].to(x), dim=-1)

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return F.linear(x, *self._weight_and_bias(name, x))

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], *self._weight_and_bias(name, x))

    def _weight_and_bias(self, name: str, like: Tensor) -> tuple[Tensor, Tensor]:
        return self.weights[name + "weight"].to(like), self.weights[name + "bias"].to(like)

    def _checksum(self) -> str:
        checksum = xxhash.xxh3_128(f"{self.heads} {self.activation}".encode())
        for name, weight in sorted(self.weights.items()):
            checksum.update(f"{name} {tuple(weight.shape)}".encode())
            checksum.update(weight.detach().contiguous().view(torch.uint8).numpy().data)
        return checksum.hexdigest()
