"""The classes in use.

Their one record is the network, because Ultralytics sets, saves and exports them there.
"""

from collections.abc import Sequence
from typing import Any

import torch

from cache_core.forks import ForkSafeLock
from yoloe_cache.network.checkpoint import MERGED_FLAG, classes_of
from yoloe_cache.upstream import Network, networks
from yoloe_cache.vocabulary.vocabulary import Vocabulary

_lock = ForkSafeLock()  # One for all, since several models may wrap one network.


class NetworkClasses:
    """A network's names and embeddings as a `Vocabulary`, which is rebuilt only when they change."""

    def __init__(self) -> None:
        self._latest: tuple[Any, Any, Vocabulary] | None = None

    def read(self, network: Network) -> Vocabulary:
        with _lock:
            embeddings, latest = networks.prompts_of(network), self._latest
            if latest is None or latest[0] is not embeddings or latest[1] != network.names:
                latest = self._latest = embeddings, network.names.copy(), classes_of(network)
            return latest[2]

    def write(self, network: Network, vocabulary: Vocabulary) -> None:
        embeddings = torch.tensor(vocabulary.embeddings[None], device=next(network.parameters()).device)
        with _lock:
            network.set_classes(list(vocabulary.prompt_names), embeddings)
            setattr(network, MERGED_FLAG, vocabulary.merged)


def check_not_renamed(labels: Sequence[str]) -> None:
    if renamed := networks.renamed_class(list(labels)):
        raise ValueError(
            f"Ultralytics takes {renamed[0]!r} for an ImageNet id and would rename it {renamed[1]!r}. "
            "Use the word, or don't start the list with such a name."
        )
