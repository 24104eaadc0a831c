"""transformers' OWL-ViT and OWLv2, cut just before the classes come in."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForZeroShotObjectDetection, AutoProcessor
from transformers.utils import logging

# A patch's own shift of its logits is its last channel. Divided by this it is just the largest, which an
# index's 8 bits keep exactly. With a higher gain, its rounding would outweigh that of all the others.
SHIFT_GAIN = 3.0
NORM_EPSILON = 1e-6  # As in its class head.


def load(folder: Path) -> tuple[Any, Any]:
    """Return the model, in float32 on the CPU, and its processor."""
    with _quietly():
        model, report = AutoModelForZeroShotObjectDetection.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="sdpa", output_loading_info=True
        )
        processor = AutoProcessor.from_pretrained(folder)
    if missing := report["missing_keys"]:  # transformers would fill them with random numbers.
        raise ValueError(f"its weights lack {min(missing)}.")
    # They change the features as weights do, so they must be part of the fingerprint.
    for name in ("image_mean", "image_std"):
        model.register_buffer(name, torch.tensor(getattr(processor.image_processor, name)).view(-1, 1, 1))
    return model.eval().requires_grad_(False), processor


def text_vectors(model: Any, tokens: Tensor) -> Tensor:
    pooled = model.base_model.text_model(input_ids=tokens).pooler_output
    return F.normalize(model.base_model.text_projection(pooled), dim=-1)


class Patches(nn.Module):
    """Images, in RGB from 0 to 1, to one map of patches' embeddings."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def normalized(self, images: Tensor) -> Tensor:
        return torch.div(images - self.model.image_mean, self.model.image_std)

    def forward(self, images: Tensor) -> list[Tensor]:
        # At the model's own size, interpolating its positions changes nothing.
        return [self.model.image_embedder(self.normalized(images), interpolate_pos_encoding=True)[0]]


class Heads(nn.Module):
    """The heads for boxes and classes, with the methods of `split.Branches` and a patch for each anchor."""

    has_masks = without_nms = False

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self._stride = model, model.config.vision_config.patch_size

    def boxes(self, pyramid: Sequence[Tensor]) -> Tensor:
        (patches,) = pyramid
        shares = self.model.box_predictor(patches.flatten(1, 2), patches, interpolate_pos_encoding=True)
        x, y, width, height = shares.float().unbind(2)
        across, down = patches.shape[2] * self._stride, patches.shape[1] * self._stride
        sides = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        return torch.stack([side * size for side, size in zip(sides, (across, down) * 2, strict=True)], 2)

    def levels(self, pyramid: Sequence[Tensor]) -> list[Tensor]:
        head, patches = self.model.class_head, pyramid[0].flatten(1, 2)
        vectors = head.dense0(patches)
        vectors = vectors / (torch.linalg.norm(vectors, dim=-1, keepdim=True) + NORM_EPSILON)
        channels = torch.cat([vectors, head.logit_shift(patches) / SHIFT_GAIN], 2)
        return [(channels * (F.elu(head.logit_scale(patches)) + 1)).float()]

    def projections(self) -> list[tuple[Tensor, ...]]:
        width = self.model.class_head.dense0.out_features
        identity = torch.eye(width + 1)
        return [(identity[:, :-1].clone(), torch.zeros(width), torch.zeros(1), SHIFT_GAIN * identity[-1])]


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide transformers' progress bar and its report on unused weights."""
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
