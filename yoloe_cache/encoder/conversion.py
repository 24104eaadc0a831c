"""Converting a source model to a `TextTower` once, and trusting the result only after a check."""

import warnings
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from safetensors import SafetensorError

from cache_core.installs import MissingPackageError
from yoloe_cache.encoder.encoders import Encoder
from yoloe_cache.encoder.sources import EncoderFile, Source
from yoloe_cache.encoder.tower import ACTIVATIONS, Floats, TextTower
from yoloe_cache.messages import notices
from yoloe_cache.runtimes.sessions import GRAPH_RUNTIMES
from yoloe_cache.weights import weights_folder

if TYPE_CHECKING:
    from yoloe_cache.encoder.source_models import SourceModel

# Shared beginnings, case, accents, digits, and one prompt that fills every position.
PROBES = ("bus", "a photo of a fire truck", "a photo of a cat", "Crème brûlée, 12 人!", "far too long " * 30)
TOLERANCE = 1e-5


def converted_encoder(digest: str) -> Encoder | None:
    """Load the copy that was converted earlier, if it is there and sound."""
    with suppress(OSError, SafetensorError, ValueError, KeyError, TypeError):
        return Encoder(TextTower.load(_converted_path(digest)))
    return None


def load_encoder(source: Source, digest: str, engine: str = "cpu") -> Encoder:
    """Load a source, and convert it for next time."""
    try:
        if isinstance(source, EncoderFile) and source.path.suffix == ".safetensors":
            return Encoder(TextTower.load(source.path))
        model = source.load()
        notices.info("Converting the text encoder and checking it, once, so that new names are quick.")
        expected = model(PROBES)
    except MissingPackageError:
        raise
    except Exception as error:  # Whatever torch or open_clip make of a damaged or foreign file.
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"{source} is damaged or is not a text encoder: {cause}") from error
    try:
        tower = _matching_tower(model, expected, engine)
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


def _matching_tower(model: "SourceModel", expected: Floats, engine: str) -> TextTower:
    """Weights don't record the number of heads or the activation, so the probes find those too."""
    from yoloe_cache.encoder.layouts import UnknownLayout, text_weights

    def matches(tower: TextTower, engine: str) -> bool:
        return bool(np.abs(Encoder(tower).encode(PROBES, engine) - expected).max() <= TOLERANCE)

    try:
        weights = text_weights(model)
        width = weights["token_embedding.weight"].shape[1]
        head_counts = sorted((n for n in range(1, 33) if width % n == 0), key=lambda n: width != 64 * n)
        for heads in head_counts:
            for activation in ACTIVATIONS:
                tower = TextTower(weights, heads, activation, model.dialect)
                if matches(tower, "cpu") and (engine not in GRAPH_RUNTIMES or matches(tower, engine)):
                    return tower
    except (UnknownLayout, IndexError, RuntimeError, ValueError) as error:
        raise ValueError("the layout of its weights is unknown.") from error
    raise ValueError("the fast pass gives other vectors than it does.")


def _converted_path(digest: str) -> Path:
    return weights_folder() / f"{digest}.safetensors"
