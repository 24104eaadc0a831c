"""Labels with several prompts in a model whose classes are fixed. Its network has a class for each prompt."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from yoloe_cache.network.checkpoint import MERGED_FLAG
from yoloe_cache.vocabulary.vocabulary import Vocabulary


def merged_classes(model: Any, names: dict[int, str]) -> Vocabulary | None:
    """Return the labels, or None if each class is one. In an export, equal names always are one label."""
    is_export = not isinstance(model, torch.nn.Module)
    merged = is_export or getattr(model, MERGED_FLAG, False)
    classes = Vocabulary(list(names.values()), np.empty((len(names), 0), np.float32), merged)
    return classes if classes.merged else None


def by_label(predictions: Any, classes: Vocabulary, without_nms: bool) -> Any:
    """Rewrite the network's output as if it had a class for each label.

    Its first tensor has the boxes and scores.
    """
    if not isinstance(predictions, Tensor):
        return type(predictions)([by_label(predictions[0], classes, without_nms), *predictions[1:]])
    labels = torch.from_numpy(classes.label_of_prompt).to(predictions.device)
    if without_nms:  # (images, detections, box + score + class + mask), best first.
        rows = predictions.clone()
        rows[..., 5] = labels[rows[..., 5].long()]
        for image in rows:  # A box may be listed once for each of a label's prompts.
            _, firsts = np.unique(image[:, [0, 1, 2, 3, 5]].float().cpu().numpy(), return_index=True, axis=0)
            image[np.setdiff1d(np.arange(len(image)), firsts), 4] = 0
        return rows
    boxes, scores, rest = predictions.tensor_split([4, 4 + len(labels)], dim=1)
    best = scores.new_zeros(len(scores), len(classes.labels), scores.shape[2])
    best.scatter_reduce_(1, labels[None, :, None].expand_as(scores), scores, "amax")
    return torch.cat([boxes, best, rest], 1)
