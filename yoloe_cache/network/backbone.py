"""The contract that every runtime keeps.

Class scores are linear in the embedding: the head's last layers fold into one small matrix for each level.
So a runtime computes only what depends on the image alone, and the classes come in afterwards.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from yoloe_cache.vocabulary.vocabulary import Vocabulary, unit_rows

Array = Any  # float32: a numpy array, or a torch tensor on a GPU.


def to_numpy(array: Array) -> NDArray[Any]:
    return array if isinstance(array, np.ndarray) else np.asarray(array.cpu())


def sigmoid(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(1 / (1 + np.exp(np.minimum(-logits, 80))), np.float32)


def row_maxima(array: Array) -> NDArray[np.float32]:
    return to_numpy(array.max(1) if isinstance(array, np.ndarray) else array.amax(1))


class Masks(NamedTuple):
    coefficients: Array  # (anchors, prototypes)
    prototypes: Array  # (height / 4, width / 4, prototypes)


class Features(NamedTuple):
    """What the network computes from one image alone."""

    size: tuple[int, int]  # The network's input: height and width.
    boxes: Array  # (anchors, 4): left, top, right and bottom.
    levels: tuple[Array, ...]  # (the level's anchors, channels)
    masks: Masks | None = None
    pyramid: Sequence[Any] = ()  # What `with_masks` starts from, in the runtime's own form.


class Projection(NamedTuple):
    """For one level, a logit is embedding @ (features @ weight + bias) + features @ shift + offset."""

    weight: NDArray[np.float32]  # (channels, dimensions)
    bias: NDArray[np.float32]
    offset: NDArray[np.float32]
    shift: NDArray[np.float32] | None = None  # (channels,). YOLOE has none.

    @property
    def shifts(self) -> NDArray[np.float32]:
        return np.zeros(len(self.weight), np.float32) if self.shift is None else self.shift


class Classifier(NamedTuple):
    """Turns one level's features into logits."""

    weight: Array  # (prompts, channels)
    bias: Array


class Backbone(ABC):
    """A network on one runtime. Any number of threads may use it at once."""

    runtime: str
    batch_size = 1  # On a CPU, a batch is no faster.
    on_device = False  # Whether features and products are tensors, which are dear to copy back.

    def __init__(self, projections: Sequence[Projection], has_masks: bool, without_nms: bool) -> None:
        self.projections = projections
        self.has_masks = has_masks
        self.without_nms = without_nms
        # All levels as one layer: each has its channels, and then its bias.
        self._stacked = (
            np.vstack([part for level in projections for part in (level.weight, level.bias)]),
            np.hstack([part for level in projections for part in (level.shifts, level.offset)]),
        )
        self._classifiers: WeakKeyDictionary[Vocabulary, list[Classifier]] = WeakKeyDictionary()

    @property
    @abstractmethod
    def identity(self) -> str:
        """A digest that is equal on any runtime whose features are equal up to rounding."""

    @property
    def lowered_precision(self) -> str:
        """Describe this thread's rounding beyond what `identity` covers. It is empty at full precision."""
        return ""

    def check_process(self) -> None:  # noqa: B027
        """Refuse to work in a forked process that can't reach the device."""

    @abstractmethod
    def features(self, images: Array) -> list[Features]:
        """Run resized images, each (height, width, 3) in BGR from 0 to 255. No result has masks yet."""

    @abstractmethod
    def masks(self, pyramid: Sequence[Any]) -> Masks:
        """Run the mask branch. It is a quarter of the network's work, so only images that need it do."""

    def with_masks(self, features: Features) -> Features:
        if features.masks or not self.has_masks:
            return features
        return features._replace(masks=self.masks(features.pyramid))

    @abstractmethod
    def linear(self, rows: Array, weight: Array, bias: Array | None = None) -> Array:
        """Compute rows @ weight.T + bias on the runtime's threads or device. Each may be a numpy array."""

    def classifiers(self, vocabulary: Vocabulary) -> list[Classifier]:
        """Return a classifier for each level. They are remembered while the vocabulary lives."""
        if (known := self._classifiers.get(vocabulary)) is None:
            folded, known, start = self.linear(unit_rows(vocabulary.embeddings), *self._stacked), [], 0
            for projection in self.projections:
                end = start + len(projection.weight)
                known.append(Classifier(_contiguous(folded[:, start:end]), _contiguous(folded[:, end])))
                start = end + 1
            self._classifiers[vocabulary] = known
        return known


def _contiguous(array: Array) -> Array:
    return np.ascontiguousarray(array) if isinstance(array, np.ndarray) else array.contiguous()
