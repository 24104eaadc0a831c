"""Running a text encoder as its makers wrote it, on torch."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cache_core.installs import needing_full_install
from yoloe_cache.encoder.tokens import OPEN_CLIP, tokenizer
from yoloe_cache.families import OWL_ENCODER

with needing_full_install("Loading a text encoder that has not been converted"):
    import torch
    from torch import Tensor

    from yoloe_cache.runtimes.precision import full_precision

BATCH = 80


@dataclass(frozen=True)
class SourceModel:
    tokenize: Callable[[Sequence[str]], Tensor]
    forward: Callable[[Tensor], Tensor]
    dialect: str = OPEN_CLIP

    def __call__(self, names: Sequence[str]) -> NDArray[np.float32]:
        batches = (names[start : start + BATCH] for start in range(0, len(names), BATCH))
        with torch.inference_mode(), full_precision():
            return torch.cat([self.forward(self.tokenize(batch)).float() for batch in batches]).numpy()


def load_torchscript(path: Path) -> SourceModel:
    # torch reads a path in a quarter of an open file's time, but on Windows only an ASCII one.
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*deprecated")  # Ultralytics publishes no other form.
        module = torch.jit.load(path if str(path).isascii() else file, map_location="cpu")
    return SourceModel(lambda names: torch.tensor(tokenizer(None).padded(names)), module)


def load_open_clip(name: str, weights: str | None) -> SourceModel:
    with needing_full_install("Loading an open_clip encoder"):
        import open_clip

    model = open_clip.create_model(name, weights, require_pretrained=True).eval()
    return SourceModel(open_clip.get_tokenizer(name), lambda ids: model.encode_text(ids, normalize=True))


def load_owl(folder: Path) -> SourceModel:
    from yoloe_cache.upstream import owl

    model, processor = owl.load(folder)
    length = model.config.text_config.max_position_embeddings
    tokenize = partial(processor.tokenizer, padding="max_length", truncation=True, max_length=length)
    return SourceModel(
        lambda names: torch.tensor(tokenize(list(names)).input_ids),
        partial(owl.text_vectors, model),
        OWL_ENCODER,
    )
