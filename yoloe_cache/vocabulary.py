"""A vocabulary: embeddings, and the labels that they stand for."""

from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cache_core.forks import ForkSafeLock
from yoloe_cache import upstream
from yoloe_cache.names import checked_names

_MERGED = "merges_equal_names"  # A plain flag on the network, so that a saved checkpoint loads without us.


class Vocabulary:
    """Never changes, so a frame that has started keeps its classes.

    `embeddings` is (1, prompts, dimensions), with a name for each prompt. If `merged`, the prompts of one
    name are one label, whose score is their best. Otherwise each is a class, as in Ultralytics.
    """

    def __init__(self, prompt_names: Sequence[str], embeddings: Tensor, merged: bool = False) -> None:
        self.prompt_names = dict(enumerate(prompt_names))
        self.embeddings = embeddings
        self.labels = dict(enumerate(dict.fromkeys(prompt_names) if merged else prompt_names))
        self.merged = len(self.labels) < len(prompt_names)
        self.label_of_prompt: Tensor | None = None
        if self.merged:
            index = {label: number for number, label in self.labels.items()}
            self.label_of_prompt = torch.tensor([index[name] for name in prompt_names])


def ready_vocabulary(
    network: upstream.Network, names: Iterable[str], embeddings: Tensor | NDArray[Any], merged: bool = False
) -> Vocabulary:
    """With a checked copy of the embeddings, on the network's device."""
    names = checked_names(names)
    check_not_renamed(names)
    if not isinstance(embeddings, Tensor | np.ndarray):
        raise TypeError(f"Embeddings are a tensor or a numpy array, not {type(embeddings).__name__}.")
    tensor = embeddings.detach() if isinstance(embeddings, Tensor) else torch.from_numpy(embeddings.copy())
    shape = (1, len(names), upstream.head_of(network).embed)
    if tensor.shape != shape:
        raise ValueError(
            f"Embeddings for {len(names)} classes have shape {shape}, not {tuple(tensor.shape)}."
        )
    tensor = tensor.to(next(network.parameters()).device, torch.float32, copy=True)
    if not tensor.isfinite().all():
        raise ValueError("Embeddings must be finite, and these hold NaN or infinity.")
    return Vocabulary(names, tensor, merged)


def check_not_renamed(names: list[str]) -> None:
    if renamed := upstream.renamed_class(names):
        raise ValueError(
            f"Ultralytics takes {renamed[0]!r} for an ImageNet id and would rename it {renamed[1]!r}. "
            "Use the word, or don't start the list with such a name."
        )


# The network stays the one record of its classes, because Ultralytics sets and reads them there.
_latest: WeakKeyDictionary[upstream.Network, Vocabulary] = WeakKeyDictionary()
_lock = ForkSafeLock()


def install(network: upstream.Network, vocabulary: Vocabulary) -> None:
    with _lock:
        network.set_classes(dict(vocabulary.prompt_names), vocabulary.embeddings)
        setattr(network, _MERGED, vocabulary.merged)
        _latest[network] = vocabulary


def vocabulary_of(network: upstream.Network) -> Vocabulary:
    with _lock:
        known, embeddings = _latest.get(network), getattr(network, "pe", None)
        if known is None or known.embeddings is not embeddings or known.prompt_names != network.names:
            names = upstream.names_of(network)
            if embeddings is None:  # Like Ultralytics, look for nothing.
                embeddings = torch.zeros(1, len(names), upstream.head_of(network).embed)
            known = _latest[network] = Vocabulary(names, embeddings, getattr(network, _MERGED, False))
        return known
