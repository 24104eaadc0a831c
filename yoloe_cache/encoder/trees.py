"""Prompts as prefix trees, so that each distinct token prefix is computed once.

Under a causal mask a position depends only on the tokens before it. So padding after the end token can be
dropped, and prompts that begin alike share those positions. Each node attends to its ancestors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

# Attention over a tree is quadratic in its nodes. A cap keeps time linear in the prompts and memory flat.
MAX_NODES = 512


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

    def ancestor_mask(self) -> NDArray[np.bool_]:
        mask = np.eye(len(self.nodes), dtype=np.bool_)
        for (parent, _), node in self.nodes.items():
            if parent >= 0:
                mask[node] |= mask[parent]
        return mask


def prefix_trees(prompts: Sequence[Sequence[int]]) -> Iterator[PrefixTree]:
    """Split prompts among trees of bounded size. Sorting puts those that begin alike in one tree."""
    tree = PrefixTree()
    for row in sorted(range(len(prompts)), key=lambda row: tuple(prompts[row])):
        if tree.ends and len(tree.nodes) + len(prompts[row]) > MAX_NODES:
            yield tree
            tree = PrefixTree()
        tree.add(row, prompts[row])
    yield tree
