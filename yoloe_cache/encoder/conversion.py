"""Converting a source model to a `TextTower` once, and trusting the result only after a check."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from yoloe_cache.encoder.layouts import UnknownLayout, text_weights
from yoloe_cache.encoder.source_models import SourceModel
from yoloe_cache.encoder.sources import EncoderFile, Source
from yoloe_cache.encoder.tokens import tokenizer
from yoloe_cache.encoder.tower import ACTIVATIONS, TextTower
from yoloe_cache.weights import weights_folder

# Shared beginnings, case, accents, digits, and one prompt that fills every position.
PROBES = ("bus", "a photo of a fire truck", "a photo of a cat", "Crème brûlée, 12 人!", "far too long " * 30)
TOLERANCE = 1e-5


class Encoder:
    """Names in, one fp32 vector each out, on the CPU."""

    def __init__(self, model: TextTower | SourceModel) -> None:
        self._model = model
        self._placed: dict[torch.device, TextTower] = {}

    def encode(self, names: Sequence[str], device: torch.device) -> Tensor:
        if isinstance(self._model, SourceModel):  # A trace may have its device baked in.
            return torch.from_numpy(self._model(names))
        if device not in self._placed:
            self._placed = {device: self._model.to(device)}
        return _run(self._placed[device], names)


def converted_encoder(digest: str) -> Encoder | None:
    """The copy that was converted earlier, if it is there and sound."""
    with suppress(OSError, SafetensorError, ValueError, KeyError, TypeError):
        return Encoder(TextTower.load(_converted_path(digest)))
    return None


def load_encoder(source: Source, digest: str) -> Encoder:
    """Load a source, and convert it for next time."""
    try:
        if isinstance(source, EncoderFile) and source.path.suffix == ".safetensors":
            return Encoder(TextTower.load(source.path))
        model = source.load()
        expected = torch.from_numpy(model(PROBES))
    except Exception as error:  # Whatever torch or open_clip make of a damaged or foreign file.
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"{source} is damaged or is not a text encoder: {cause}") from error
    try:
        tower = _matching_tower(model, expected)
    except ValueError as error:
        warnings.warn(f"{source} will run as it is, which is slower: {error}", stacklevel=2)
        return Encoder(model)
    path = _converted_path(digest)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tower.save(path)
    except (OSError, SafetensorError) as error:
        warnings.warn(f"Can't keep the converted encoder in {path.parent}: {error}", stacklevel=2)
    return converted_encoder(digest) or Encoder(tower)


def _matching_tower(model: SourceModel, expected: Tensor) -> TextTower:
    """Weights don't record the number of heads or the activation, so the probes find those too."""
    try:
        weights = text_weights(model)
        width = weights["token_embedding.weight"].shape[1]
        head_counts = sorted((n for n in range(1, 33) if width % n == 0), key=lambda n: width != 64 * n)
        for heads in head_counts:
            for activation in ACTIVATIONS:
                tower = TextTower(weights, heads, activation)
                if (_run(tower.to(expected.device), PROBES) - expected).abs().max() <= TOLERANCE:
                    return tower
    except (UnknownLayout, IndexError, RuntimeError) as error:
        raise ValueError("the layout of its weights is unknown.") from error
    raise ValueError("the fast pass gives other vectors than it does.")


def _run(tower: TextTower, names: Sequence[str]) -> Tensor:
    return tower.encode(tokenizer().unpadded(names, tower.context_length))


def _converted_path(digest: str) -> Path:
    return weights_folder() / f"{digest}.safetensors"
