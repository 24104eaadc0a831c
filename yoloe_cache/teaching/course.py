"""Teaching several classes that compete in one NMS, and checking the outcome by really detecting."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from yoloe_cache.detection.detector import Detector
from yoloe_cache.media.boxes import overlaps
from yoloe_cache.teaching import matching, sampling
from yoloe_cache.teaching.choosing import FOLDS, Candidate, Trial
from yoloe_cache.teaching.exercise import Exercise
from yoloe_cache.teaching.fitting import Floats, unit
from yoloe_cache.teaching.folds import folds_of_groups
from yoloe_cache.teaching.sampling import Sample
from yoloe_cache.teaching.truth import Truth, pictures_of
from yoloe_cache.vocabulary.vocabulary import Vocabulary, unit_rows


class Course:
    """Teaches `labels`, which are some of the original's. Each method reads the pictures anew."""

    def __init__(
        self,
        detector: Detector,
        truths: Sequence[Truth],
        original: Vocabulary,
        labels: Sequence[str],
        settings: dict[str, Any],
    ) -> None:
        self._detector, self._original, self._labels, self._settings = detector, original, labels, settings
        self._truths = sorted(truths, key=lambda one: (one.frame is not None, one.path, one.frame))
        self._fold_of = folds_of_groups(truths, FOLDS)
        self._rows, self._chosen = unit_rows(original.embeddings), detector.settings(**settings)
        self._floor = math.log(self._chosen.conf / (1 - self._chosen.conf))
        self._iou = 1.0 if detector.model.backbone.without_nms else self._chosen.iou
        self.proposed: dict[str, float] = {}

    def candidates(self) -> dict[str, Candidate]:
        """Return each label's best candidate. Each is fitted to hold its own against those before it."""
        sample, chosen = self._sample([self._draft()]), {}
        rivals = self._untaught_logits(sample)
        for label in self._labels:
            chosen[label] = self._trial(label, sample, rivals).best(self._prompt(label))
            rivals = np.maximum(rivals, [sample.design.logits(row) for row in chosen[label].rows])
        return chosen

    def vocabulary(self, chosen: Mapping[str, Candidate], fold: int = FOLDS) -> Vocabulary:
        """Put a fold's rows in the place of their labels' prompts. A label's further prompts come last."""
        original, firsts, others = self._original, {}, []
        for name, row in zip(original.prompt_names, original.embeddings, strict=True):
            if name not in firsts:
                firsts[name] = chosen[name].rows[fold] if name in chosen else row
            elif name not in chosen:
                others.append((name, row))
        names, rows = zip(*firsts.items(), *others, strict=True)
        thresholds = {label: conf for label, conf in original.thresholds.items() if label not in chosen}
        return Vocabulary(names, np.stack(rows), True, original.ids.tolist(), thresholds)

    def check(self, chosen: Mapping[str, Candidate]) -> dict[str, matching.Counts]:
        """Detect in each picture with all classes, as they were made without it, and count for each label."""
        by_fold = [self.vocabulary(chosen, fold) for fold in range(FOLDS)]
        totals = {label: np.zeros(3, int) for label in self._labels}
        for truth, picture in pictures_of(self._truths, self._detector.read):
            found = self._detector.detect(picture, by_fold[self._fold_of[truth.group]], **self._settings)
            for label, total in totals.items():
                total += matching.counts([matching.match_class(found, truth, label)])
        return {label: matching.Counts(*total.tolist()) for label, total in totals.items()}

    def _draft(self) -> Vocabulary:
        """Fit once in haste. Where that fit scores well are the anchors that the real one must get right."""
        sample = self._sample([])
        rivals = self._untaught_logits(sample)
        rows = [self._trial(label, sample, rivals).fitted(self._prompt(label)) for label in self._labels]
        return Vocabulary(self._labels, np.stack(rows))

    def _sample(self, guides: Iterable[Vocabulary]) -> Sample:
        prompts = Vocabulary(self._labels, np.stack([*map(self._prompt, self._labels)]))
        pictures = pictures_of(self._truths, self._detector.read)
        all_guides = [self._original, prompts, *guides]
        return sampling.sample(self._detector, pictures, len(self._truths), all_guides, self._settings)

    def _prompt(self, label: str) -> Any:
        return unit(self._rows[[name == label for name in self._original.prompt_names]].mean(0))

    def _untaught_logits(self, sample: Sample) -> Floats:
        best, taught = np.full(len(sample.boxes), self._floor, np.float32), set(self._labels)
        for name, row in zip(self._original.prompt_names, self._rows, strict=True):
            if name not in taught:
                best = np.maximum(best, sample.design.logits(row))
        return np.tile(best, (FOLDS + 1, 1))

    def _trial(self, label: str, sample: Sample, rivals: Floats) -> Trial:
        is_suspect = sample.design.logits(self._prompt(label)) > self._floor
        exercise = Exercise(label, sample, self._truths, is_suspect, self._iou)
        self.proposed[label] = exercise.proposed
        folds = np.array([self._fold_of[truth.group] for truth in self._truths])
        return Trial(exercise, folds, self._bars(sample, rivals), self._floor)

    def _bars(self, sample: Sample, rivals: Floats) -> Floats:
        """Return the logit that a class must exceed: the threshold, and any rival that NMS would prefer."""
        bars = rivals.copy()
        for rows in sample.rows if self._chosen.agnostic_nms else ():
            firing = rows[rivals[:, rows].max(0) > self._floor + 1e-6]
            near, strong = np.nonzero(overlaps(sample.boxes[rows], sample.boxes[firing]) > self._iou)
            for own, theirs in zip(bars, rivals, strict=True):
                np.maximum.at(own, rows[near], theirs[firing[strong]])
        return bars
