"""From features to detections, by Ultralytics' rules but without its table of every score."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from yoloe_cache.predict.network import Classifier, Features, linear
from yoloe_cache.vocabulary import Vocabulary

BLOCK_LOGITS = 2**19  # Small enough to stay in the processor's cache.
# As in Ultralytics.
MOST_CANDIDATES = 30_000
CLASS_OFFSET = 7680
LEAST_TOP_K = 300


class Rules(NamedTuple):
    conf: float
    iou: float
    max_det: int
    classes: Sequence[int] | int | None
    agnostic: bool
    without_nms: bool

    @property
    def top_k(self) -> int:
        return max(self.max_det, LEAST_TOP_K)


class Candidates(NamedTuple):
    """On the CPU, best first."""

    anchors: np.ndarray
    scores: np.ndarray
    labels: np.ndarray

    def take(self, index: np.ndarray | slice) -> "Candidates":
        return Candidates(self.anchors[index], self.scores[index], self.labels[index])


def candidates(
    features: Features, classifiers: list[Classifier], vocabulary: Vocabulary, rules: Rules
) -> Candidates:
    """What passes the confidence threshold and the class filter."""
    # A little low, so that the exact test on the score decides.
    floor = math.log(rules.conf / (1 - rules.conf)) - 0.01 if 0 < rules.conf < 0.999 else -math.inf
    parts = []
    for first_anchor, logits in _blocks(features, classifiers):
        rows = (logits.amax(1) > floor).nonzero()[:, 0]
        logits = _by_label(logits[rows], vocabulary)
        if rules.without_nms and not rules.agnostic:  # Only here can one box have several labels.
            best, index = logits.flatten().topk(min(rules.top_k, logits.numel()))
            rows, labels = rows[index // logits.shape[1]], index % logits.shape[1]
        else:
            best, labels = logits.max(1)
        parts.append((rows + first_anchor, best.float().sigmoid(), labels))
    found = Candidates(*(torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True)))
    found = found.take(np.argsort(-found.scores, kind="stable")[: (found.scores > rules.conf).sum()])
    if rules.without_nms:
        found = found.take(slice(rules.top_k))
    return found if rules.classes is None else found.take(np.isin(found.labels, rules.classes))


def suppressed(found: Candidates, features: Features, rules: Rules) -> Candidates:
    if rules.without_nms or not len(found.anchors):
        return found.take(slice(rules.max_det))
    found = found.take(slice(MOST_CANDIDATES))
    boxes = features.boxes.cpu().numpy()[found.anchors]
    if not rules.agnostic:
        boxes += found.labels[:, None].astype(np.float32) * CLASS_OFFSET
    boxes[:, 2:] -= boxes[:, :2]
    # OpenCV's, because importing torchvision takes as long as importing torch.
    kept = cv2.dnn.NMSBoxes(boxes, found.scores, 0, rules.iou)  # type: ignore[arg-type]
    return found.take(np.asarray(kept)[: rules.max_det])


def _blocks(features: Features, classifiers: list[Classifier]) -> Iterator[tuple[int, Tensor]]:
    first_anchor = 0
    for level, (weight, bias) in zip(features.levels, classifiers, strict=True):
        for block in level.split(max(BLOCK_LOGITS // len(bias), 64)):
            yield first_anchor, linear(block, weight, bias)
            first_anchor += len(block)


def _by_label(logits: Tensor, vocabulary: Vocabulary) -> Tensor:
    if vocabulary.label_of_prompt is None:
        return logits
    index = vocabulary.label_of_prompt.to(logits.device).expand_as(logits)
    merged = logits.new_empty(len(logits), len(vocabulary.labels))
    return merged.scatter_reduce_(1, index, logits, "amax", include_self=False)
