"""Moving KV to other positions. Under RoPE that is a rotation of the keys, and nothing else changes.

Models differ in which channels they pair, and in which layers rotate at all. So each model is tried.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from text_cache.local.transformers import upstream


class Rotation(NamedTuple):
    frequencies: str  # The buffer's name. Casting a model rounds it, so it is read for each prompt.
    pairs_neighbours: bool  # Otherwise a channel in the first half pairs with one in the second.

    def turns(self, model: upstream.Model, distances: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cosines and sines for each token's distance: (tokens, pairs)."""
        angles = distances.cpu().double()[:, None] * model.get_buffer(self.frequencies).cpu().double()
        return angles.cos().float().to(model.device), angles.sin().float().to(model.device)

    def apply(self, keys: Tensor, cos: Tensor, sin: Tensor) -> None:
        """Rotate keys of shape (…, tokens, width) in place. Channels beyond the pairs have no position."""
        cos, sin, pairs = cos.to(keys.device), sin.to(keys.device), cos.shape[1]
        rotary = keys[..., : 2 * pairs]
        x, y = (rotary[..., ::2], rotary[..., 1::2]) if self.pairs_neighbours else rotary.chunk(2, -1)
        x[:], y[:] = (x * cos).addcmul_(y, sin, value=-1), (y * cos).addcmul_(x, sin)


def streams_of(cache: Any) -> list[Tensor]:
    """List each layer's keys and values."""
    layers = (layer for layer in cache.layers if getattr(layer, "keys", None) is not None)
    return [stream for layer in layers for stream in (layer.keys, layer.values)]


def find_rotations(
    model: upstream.Model, here: list[Tensor], there: list[Tensor], distance: int, tolerance: float
) -> list[Rotation | None] | None:
    """Find what turns each stream into that of the same tokens `distance` further on, if anything does."""
    candidates = [
        (Rotation(name, pairs_neighbours), 2 * len(buffer))
        for name, buffer in upstream.rotary_frequencies(model).items()
        for pairs_neighbours in (False, True)
    ]
    rotations = []
    for start, goal in zip(here, there, strict=True):
        moved: dict[Rotation | None, Tensor] = {None: start}
        for rotation, width in candidates:
            if width <= start.shape[-1]:
                moved[rotation] = start.clone()
                rotation.apply(moved[rotation], *rotation.turns(model, torch.tensor([distance])))
        errors = {
            candidate: float((kv.float() - goal).norm() / goal.float().norm())
            for candidate, kv in moved.items()
        }
        closest = min(errors, key=errors.__getitem__)
        if not errors[closest] <= tolerance:
            return None
        rotations.append(closest)
    return rotations


def move(model: upstream.Model, cache: Any, rotations: list[Rotation | None], distances: Tensor) -> None:
    """Move each of a cache's last tokens by its distance."""
    turns = {rotation: rotation.turns(model, distances) for rotation in set(rotations) if rotation}
    for stream, rotation in zip(streams_of(cache), rotations, strict=True):
        if rotation:
            rotation.apply(stream[:, :, stream.shape[2] - len(distances) :], *turns[rotation])
