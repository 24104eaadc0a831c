"""The half of `CachedYOLOE` that sets, saves and loads classes, and knows which weights they are for."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cache_core import Cache
from yoloe_cache.adapter.classes import NetworkClasses, check_not_renamed
from yoloe_cache.adapter.predictor import Predictor
from yoloe_cache.encoder.vectors import TextVectors
from yoloe_cache.network import torch_backbone
from yoloe_cache.network.checkpoint import DEFAULT_IMGSZ
from yoloe_cache.upstream import YOLOE, Network, hooks, networks, predictors
from yoloe_cache.vocabulary import npz
from yoloe_cache.vocabulary.embedder import AnyClasses, Embedder, PromptHead
from yoloe_cache.vocabulary.names import checked_names
from yoloe_cache.vocabulary.text_layer import TextLayer
from yoloe_cache.vocabulary.vocabulary import Vocabulary


class PromptedYOLOE(YOLOE):  # type: ignore[misc]
    predictor: Any
    _vectors: TextVectors
    _classes: NetworkClasses
    _outdated_prompts: Tensor | None  # What the network had when its weights changed.

    @property
    def cache(self) -> Cache[NDArray[Any]]:
        """The cache of class embeddings."""
        return self._vectors.cache

    @property
    def names(self) -> dict[int, str]:
        """The labels by their numbers."""
        if networks.is_network(self.model):
            return self._classes.read(self.model).names
        return dict(super().names)

    def get_text_pe(self, texts: Iterable[str]) -> Tensor:
        """Return the names' embeddings, as (1, names, dimensions)."""
        embeddings = self._embedder().texts(checked_names(texts))
        return torch.from_numpy(embeddings)[None].to(next(self.model.parameters()))

    def set_classes(
        self,
        classes: AnyClasses,
        embeddings: Tensor | NDArray[Any] | None = None,
        *,
        template: str | None = None,
        imgsz: Any = None,
    ) -> None:
        """Detect these classes from the next frame on. The encoder runs at most once, over unseen texts.

        Args:
            classes: Names, or labels with their prompts: {"vehicle": ["car", "truck"], "logo": {"image":
                "shop.jpg", "boxes": [[left, top, right, bottom]]}}. A label's score is its best prompt's.
            embeddings: Of shape (1, classes, dimensions). The names are then mere labels, and may repeat.
            template: Wraps each text, as in "a photo of a {}".
            imgsz: The size at which example images are read. By default the model's.
        """
        if embeddings is not None and template is not None:
            raise ValueError("A template has no effect on ready embeddings. Give one or the other.")
        if embeddings is not None:
            self._set(self._embedder().from_embeddings(classes, embeddings))  # type: ignore[arg-type]
        elif networks.why_classes_are_fixed(self._network()):
            self._check_can_be(checked_names(classes))  # type: ignore[arg-type]
        else:
            vocabulary = self._embedder().vocabulary(classes, template, predictors.parsed_imgsz(imgsz))
            if template is None and not isinstance(classes, Mapping):
                self._warn_of_lost_prompts(vocabulary)
            self._set(vocabulary)

    def add_classes(self, classes: AnyClasses, *, template: str | None = None, imgsz: Any = None) -> None:
        """Add what `set_classes` takes. The classes in use keep their numbers and their embeddings.

        A label that is in use already gains the new prompts.
        """
        self._check_can_change()
        added = self._embedder().vocabulary(classes, template, predictors.parsed_imgsz(imgsz))
        self._set(self._prompts_in_use().plus(added) if networks.has_prompts(self.model) else added)

    def remove_classes(self, labels: Iterable[str]) -> None:
        """Stop looking for these labels. Those after them move up."""
        self._check_can_change()
        remaining = self._prompts_in_use().without(checked_names(labels))
        check_not_renamed(remaining.labels)  # Another may be first now.
        self._set(remaining)

    def save_prompt_embeddings(self, file: str | os.PathLike[str]) -> Path:
        """Save the current classes to an NPZ file, which Ultralytics can load too."""
        return npz.save_prompt_embeddings(file, self._embedder().to_saved(self._prompts_in_use()))

    def load_prompt_embeddings(self, file: str | os.PathLike[str]) -> None:
        """Set the classes from an NPZ file that was made with these weights."""
        self._set(self._embedder().from_saved(npz.load_prompt_embeddings(file), str(file)))

    def get_vocab(self, names: Iterable[str]) -> Any:
        names = checked_names(names.values() if isinstance(names, dict) else names)
        self._check_can_change()
        with hooks.embedding_with(self._raw_vectors):
            return super().get_vocab(names)

    def _network(self) -> Network:
        if not networks.is_network(self.model):
            raise ValueError(
                f"{self.model} takes no prompts, because it is not a .pt file. Use a YOLOE checkpoint."
            )
        return self.model

    def _renew_identity(self) -> None:
        """Call after changing the weights in place, which keeps the prompts of the former ones."""
        former = self._fingerprint
        self._identify()
        if self._fingerprint != former:
            self._outdated_prompts = networks.prompts_of(self.model)

    def _identify(self, state_of_file: str | None = None) -> None:
        """Fingerprint the weights as they are now, which is before any fusing or casting."""
        if state_of_file:
            self._fingerprint = networks.remembered_fingerprint(
                self.model, self._vectors.digests, state_of_file
            )
        else:
            self._fingerprint = networks.fingerprint_of(self.model)
        if self.ckpt_path:
            self._vectors.checkpoint_folders.append(Path(self.ckpt_path).absolute().parent)

    def _embedder(self) -> Embedder:
        """Build an embedder for the network as it is now, since anybody may move, cast or edit it."""
        network = self._network()
        head = PromptHead(
            name=networks.npz_model_name(self),
            fingerprint=self._fingerprint,
            encoder=networks.encoder_name(network),
            engine=str(next(network.parameters()).device),
            text_layer=TextLayer(networks.text_layer_weights(network)),
            linear=torch_backbone.linear,
            width=networks.embedding_width(network),
            imgsz=self.overrides.get("imgsz") or DEFAULT_IMGSZ,
            stride=networks.stride_of(network),
            box_embedder=partial(predictors.box_embedder, network),
            current_weights=lambda: networks.fingerprint_of(network).weights,
            check_labels=check_not_renamed,
        )
        return Embedder(self._vectors, head)

    def _raw_vectors(self, network: Network, texts: Sequence[str]) -> NDArray[np.float32]:
        """Return the encoder's vectors for a network that a trainer or a validator built."""
        width, device = networks.embedding_width(network), next(network.parameters()).device
        return self._vectors.of(texts, networks.encoder_name(network), width, str(device))

    def _has_current_prompts(self) -> bool:
        prompts = networks.prompts_of(self.model)
        return prompts is not None and prompts is not self._outdated_prompts

    def _prompts_in_use(self) -> Vocabulary:
        if not networks.has_prompts(self._network()):
            raise ValueError("This model has no prompt embeddings. Call set_classes first.")
        if not self._has_current_prompts():
            raise ValueError("The weights have changed since the classes were set. Call set_classes again.")
        return self._classes.read(self.model)

    def _set(self, vocabulary: Vocabulary) -> None:
        if networks.why_classes_are_fixed(self.model):
            self._check_can_be(vocabulary.labels)
            return
        if vocabulary.ids[-1] != len(vocabulary.ids) - 1:
            warnings.warn(
                "Ultralytics numbers classes from 0 without gaps. Detector keeps a file's ids.", stacklevel=3
            )
        if vocabulary.thresholds:
            warnings.warn(
                "Ultralytics has one conf for all classes. Detector keeps a file's own.", stacklevel=3
            )
        self._classes.write(self.model, vocabulary)
        if not isinstance(self.predictor, Predictor):  # Others have a copy of the former classes.
            self.predictor = None

    def _warn_of_lost_prompts(self, new: Vocabulary) -> None:
        """`set_classes([*model.names.values(), "new"])` takes each label for a text."""
        if not self._has_current_prompts():
            return
        current = self._classes.read(self.model)
        count = len(current.labels)
        is_extension = len(new.labels) > count and new.labels[:count] == current.labels
        if is_extension and (
            current.merged or not np.allclose(new.embeddings[:count], current.embeddings, atol=1e-3)
        ):
            warnings.warn(
                "The labels in use had other prompts, and are now texts. add_classes would keep them.",
                stacklevel=3,
            )

    def _check_can_change(self) -> None:
        if reason := networks.why_classes_are_fixed(self._network()):
            raise ValueError(
                f"This model's classes can't change: {reason}. Use a checkpoint that takes prompts."
            )

    def _check_can_be(self, labels: Sequence[str]) -> None:
        """Refuse other labels than its own for a model whose classes are fixed."""
        # As in Ultralytics, what follows a slash is a synonym.
        if [n.split("/")[0] for n in labels] != [n.split("/")[0] for n in self.names.values()]:
            self._check_can_change()
