"""A vocabulary: embeddings, and the labels that they stand for."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from itertools import chain
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from yoloe_cache.fingerprint import Fingerprint
from yoloe_cache.messages import quoted
from yoloe_cache.vocabulary.names import MAX_CLASSES

SAME_PROMPT = 1 - 1e-5  # The cosine above which two embeddings differ only by rounding.


def unit_rows(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    lengths: NDArray[np.float32] = np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]
    return np.ascontiguousarray(rows / np.maximum(lengths, 1e-12), np.float32)


class Vocabulary:
    """Labels with their embeddings. It never changes, and it takes over the array that it is given.

    Args:
        prompt_names: For each prompt, the name of its label.
        embeddings: (prompts, dimensions).
        merged: Whether the prompts of one name are one label, whose score is their best. Otherwise each is
            a class, as in Ultralytics.
        ids: The number under which each label is reported. By default its place.
        thresholds: The `conf` of those labels that have their own.
    """

    origin: Fingerprint | None = None  # Of the weights that made the embeddings, if that is known.
    taught_from: tuple[dict[str, Any], ...] = ()  # A record of each time that `teach` changed it.

    def __init__(
        self,
        prompt_names: Sequence[str],
        embeddings: NDArray[np.float32],
        merged: bool = False,
        ids: Sequence[int] | None = None,
        thresholds: Mapping[str, float] | None = None,
    ) -> None:
        self.thresholds = dict(thresholds or {})
        self.prompt_names = tuple(prompt_names)
        self.embeddings = embeddings
        self.labels = tuple(dict.fromkeys(prompt_names)) if merged else self.prompt_names
        self.merged = len(self.labels) < len(self.prompt_names)
        self.ids = np.arange(len(self.labels)) if ids is None else np.array(ids)
        self.embeddings.flags.writeable = self.ids.flags.writeable = False
        self.label_of_prompt = np.arange(len(self.prompt_names))
        if self.merged:
            numbers = {label: number for number, label in enumerate(self.labels)}
            self.label_of_prompt = np.array([numbers[name] for name in prompt_names])
            self._by_label = np.argsort(self.label_of_prompt, kind="stable")
            self._label_starts = np.searchsorted(
                self.label_of_prompt[self._by_label], np.arange(len(numbers))
            )

    @property
    def names(self) -> dict[int, str]:
        """The labels by their ids."""
        return dict(zip(self.ids.tolist(), self.labels, strict=True))

    def made_with(self, origin: Fingerprint | None, taught_from: Iterable[dict[str, Any]] = ()) -> Self:
        marked = copy(self)
        marked.origin, marked.taught_from = origin, (*self.taught_from, *taught_from)
        return marked

    def by_label(self, scores: NDArray[Any]) -> NDArray[Any]:
        """Turn a column for each prompt into a column for each label, which has its best score."""
        if not self.merged:
            return scores
        return np.maximum.reduceat(scores[:, self._by_label], self._label_starts, axis=1)

    def plus(self, other: Self) -> Self:
        """Add another's labels after these. A label that is here already gains the prompts that it lacks."""
        if self.origin and other.origin and not self.origin.fits(other.origin):
            raise ValueError("These vocabularies were made with different weights.")
        new, own, added = [], unit_rows(self.embeddings), unit_rows(other.embeddings)
        blocks = (added[start : start + 256] @ own.T for start in range(0, len(added), 256))
        for row, cosines in enumerate(chain.from_iterable(blocks)):
            name = other.prompt_names[row]
            owners = [self.prompt_names[n] for n in np.flatnonzero(cosines > SAME_PROMPT)]
            if owners and name not in owners:
                raise ValueError(f"{name!r} would never be detected: {owners[0]!r} has the same prompt.")
            if not owners:
                new.append(row)
        names = [*self.prompt_names, *(other.prompt_names[row] for row in new)]
        if len(names) > MAX_CLASSES:
            raise ValueError(f"There are more than {MAX_CLASSES:,} prompts, which is the limit.")
        has_namesakes = len(set(self.labels)) < len(self.labels)
        if has_namesakes and len(set(names)) < len(set(self.labels)) + len(new):
            raise ValueError("Some of these classes share a name, so no label can get several prompts.")
        rows = np.concatenate([self.embeddings, other.embeddings[new]])
        taught_from = self.taught_from + other.taught_from
        return type(self)(names, rows, not has_namesakes).made_with(self.origin or other.origin, taught_from)

    def without(self, labels: Iterable[str]) -> Self:
        """Remove these labels. Later ones move up."""
        unwanted = dict.fromkeys(labels)
        if unknown := [label for label in unwanted if label not in self.labels]:
            raise ValueError(f"{quoted(unknown)}: not among the classes.")
        kept = [row for row, name in enumerate(self.prompt_names) if name not in unwanted]
        if not kept:
            raise ValueError("That would remove every class. Keep at least one.")
        names = [self.prompt_names[row] for row in kept]
        return type(self)(names, self.embeddings[kept], self.merged).made_with(self.origin, self.taught_from)
