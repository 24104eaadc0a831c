"""`val` with the prompts in use. Ultralytics' validators would take the data set's names for prompts."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from yoloe_cache.messages import quoted
from yoloe_cache.upstream import Network, hooks, networks
from yoloe_cache.vocabulary.vocabulary import Vocabulary


def scoring(vocabulary: Vocabulary, validator: type[Any], embed: Callable[[list[str]], Tensor]) -> type[Any]:
    """Subclass the validator to use the vocabulary. `embed` serves the data set's other classes."""

    def get_model(self: Any, *args: Any, **kwargs: Any) -> Network:
        with hooks.embedding_with(lambda _, names: np.zeros((len(names), vocabulary.embeddings.shape[1]))):
            network = validator.get_model(self, *args, **kwargs)  # A copy, with the data set's names.
        prompts = [
            rows.to(self.device) for rows in _prompts_for(networks.names_of(network), vocabulary, embed)
        ]
        networks.replace_prompts(network, torch.stack([rows[0] for rows in prompts])[None])
        if any(len(rows) > 1 for rows in prompts):
            for heads in networks.contrastive_heads(network):
                for level, head in enumerate(heads):
                    heads[level] = _BestPrompt(head, prompts)
        return network

    return type(validator.__name__, (validator,), {"get_model": get_model})


def _prompts_for(
    names: list[str], vocabulary: Vocabulary, embed: Callable[[list[str]], Tensor]
) -> list[Tensor]:
    """Return the embeddings of the prompts for each class of a data set."""
    labels = [label.partition("/")[0] for label in vocabulary.labels]  # As the names were cut.
    rows = torch.tensor(vocabulary.embeddings)
    prompts = [rows[vocabulary.label_of_prompt == number] for number in range(len(labels))]
    number_of = {label: number for number, label in enumerate(labels)}
    if len(names) == len(labels) and all(
        name == label or name not in number_of for name, label in zip(names, labels, strict=True)
    ):
        if renamed := [
            f"{label} as {name}" for name, label in zip(names, labels, strict=True) if name != label
        ]:
            warnings.warn(
                f"Classes are paired with the data set's by number: {quoted(renamed)}.", stacklevel=2
            )
        return prompts
    by_name = {name: prompts[number] for name, number in number_of.items()}
    if unknown := list(dict.fromkeys(name for name in names if name not in by_name)):
        warnings.warn(f"{quoted(unknown)}: not among the classes, so the name is the prompt.", stacklevel=2)
        by_name |= zip(unknown, embed(unknown)[0].float().split(1), strict=True)
    return [by_name[name] for name in names]


class _BestPrompt(nn.Module):
    """A contrastive head that gives each class the logit of its best prompt."""

    embeddings: Tensor

    def __init__(self, head: nn.Module, prompts: Sequence[Tensor]) -> None:
        super().__init__()
        self.head = head
        self.counts = [len(rows) for rows in prompts]
        self.register_buffer("embeddings", torch.cat(list(prompts))[None])

    def forward(self, features: Tensor, _: Tensor) -> Tensor:
        logits = self.head(features, self.embeddings.to(features).expand(len(features), -1, -1))
        return torch.stack([part.amax(1) for part in logits.split(self.counts, 1)], 1)
