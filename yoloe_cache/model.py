"""`CachedYOLOE`: Ultralytics' YOLOE, with its text prompts served from the cache."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cache_core import Budget, Cache
from cache_core.digests import file_state
from cache_core.stores import Location
from yoloe_cache import bundled, npz, upstream
from yoloe_cache.checkpoints import fingerprint_of, locate_checkpoint
from yoloe_cache.embedder import Embedder
from yoloe_cache.names import check_distinct, checked_names
from yoloe_cache.predictor import MaskPredictor, Predictor


class CachedYOLOE(upstream.YOLOE):  # type: ignore[misc]
    """An `ultralytics.YOLOE` whose text encoder runs once per class name, across processes and checkpoints.

    Args:
        model: As in Ultralytics, or "shapes" for the bundled toy.
        task: As in Ultralytics.
        verbose: As in Ultralytics.
        encoder: A TorchScript file, an open_clip folder, or an open_clip "model:tag". By default the file
            that Ultralytics would use.
        cache: A folder or "memory://". By default `PROMPT_CACHE_URL`, or else the user's cache folder.
        budget: Byte limits for the embeddings.
    """

    def __init__(
        self,
        model: str | Path | upstream.YOLOE = "yoloe-11s-seg.pt",
        task: str | None = None,
        verbose: bool = False,
        *,
        encoder: str | os.PathLike[str] | None = None,
        cache: Location = None,
        budget: Budget | None = None,
    ) -> None:
        embedder = Embedder(encoder, cache, budget)
        file = locate_checkpoint(model) if isinstance(model, str | Path) else None
        state = file_state([file]) if file else None
        super().__init__(file or model, task, verbose)
        self.__dict__ = dict(self.__dict__)  # Given another model, Ultralytics shares its very attributes.
        self._embedder = embedder
        self._prompts: Tensor | None = None  # What `set_classes` last gave the network.
        self._outdated_prompts: Tensor | None = None  # What the network had when its weights changed.
        if isinstance(self.model, torch.nn.Module):
            if not upstream.is_network(self.model):
                raise ValueError(f"{self.model_name} is a {type(self.model).__name__}, not a YOLOE model.")
            self._identify(state if file and state == file_state([file]) else None)

    @property
    def cache(self) -> Cache[NDArray[Any]]:
        """The cache of class embeddings."""
        return self._embedder.cache

    @property
    def task_map(self) -> dict[str, dict[str, Any]]:
        tasks: dict[str, dict[str, Any]] = super().task_map
        tasks["detect"]["predictor"], tasks["segment"]["predictor"] = Predictor, MaskPredictor
        return tasks

    def get_text_pe(self, texts: Iterable[str]) -> Tensor:
        """The embeddings of some names, as (1, names, dimensions)."""
        network = self._network()
        return upstream.finish_embeddings(network, self._embedder(network, checked_names(texts)))

    def set_classes(self, classes: Iterable[str], embeddings: Tensor | NDArray[Any] | None = None) -> None:
        """Detect these classes from now on. The encoder makes at most one pass, over unseen names only.

        With `embeddings`, of shape (1, classes, dimensions), the names are mere labels and may repeat.
        """
        names = checked_names(classes)
        if self._has_fixed_classes(names):
            return
        if renamed := upstream.renamed_class(names):
            raise ValueError(
                f"Ultralytics takes {renamed[0]!r} for an ImageNet id and would rename it {renamed[1]!r}. "
                "Use the word, or don't start the list with such a name."
            )
        if embeddings is None:
            check_distinct(names)
            embeddings = self.get_text_pe(names)
        embeddings = self._checked_embeddings(embeddings, len(names))
        current = getattr(self.model, "pe", None)
        # The predictor has a copy of the network, so it hasn't seen prompts that were set by other means.
        same_names = current is self._prompts and names == list(self.names.values())
        if not (same_names and current is not None and torch.equal(current.to(embeddings), embeddings)):
            self.model.set_classes(names, embeddings)
            self.predictor, self._prompts = None, embeddings
        self._outdated_prompts = None

    def save_prompt_embeddings(self, file: str | os.PathLike[str]) -> Path:
        """Save the current classes to an NPZ file, which Ultralytics can load too."""
        embeddings = getattr(self._network(), "pe", None)
        if embeddings is None:
            raise ValueError("There are no prompt embeddings to save. Call set_classes first.")
        if embeddings is self._outdated_prompts:
            raise ValueError("The weights have changed since the classes were set. Call set_classes again.")
        names = list(self.names.values())
        array = self._checked_embeddings(embeddings, len(names)).float().cpu().numpy()
        saved = npz.PromptEmbeddings(names, array, upstream.npz_model_name(self), self._fingerprint)
        return npz.save_prompt_embeddings(file, saved)

    def load_prompt_embeddings(self, file: str | os.PathLike[str]) -> None:
        """Set the classes from an NPZ file that was made with these weights."""
        saved = npz.load_prompt_embeddings(file)
        self._check_origin(saved, str(file))
        self.set_classes(saved.names, saved.embeddings)

    def get_vocab(self, names: Iterable[str]) -> Any:
        names = checked_names(names.values() if isinstance(names, dict) else names)
        if reason := upstream.why_classes_are_fixed(self._network()):
            raise ValueError(f"This model's classes can't change: {reason}.")
        with upstream.embedding_with(self._embedder):
            return super().get_vocab(names)

    def val(self, *args: Any, **kwargs: Any) -> Any:
        with upstream.embedding_with(self._embedder):
            return super().val(*args, **kwargs)

    def export(self, **kwargs: Any) -> Any:
        if getattr(self.model, "pt_path", None) == str(bundled.CHECKPOINT):
            self.model.pt_path = bundled.CHECKPOINT.name  # Or the export would land inside the package.
        with upstream.embedding_with(self._embedder):
            return super().export(**kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        config = self._network().yaml
        if Path(config.get("yaml_file", "")).name == bundled.CONFIG.name:
            config["yaml_file"] = str(bundled.CONFIG)  # Trainers build their network from this file.
        try:
            with upstream.embedding_with(self._embedder):
                return super().train(*args, **kwargs)
        finally:  # An interrupted run has changed the weights too.
            self._identify()

    def load(self, weights: Any = "yoloe-11s-seg.pt") -> Self:
        super().load((isinstance(weights, str | Path) and locate_checkpoint(weights)) or weights)
        self._renew_identity()
        return self

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().load_state_dict(*args, **kwargs)
        finally:
            self.predictor = None
            self._renew_identity()

    def reset_weights(self) -> Self:
        super().reset_weights()
        self._renew_identity()
        return self

    def _network(self) -> upstream.Network:
        if not upstream.is_network(self.model):
            raise ValueError(f"{self.model} is an exported model, which has no prompts. Use its .pt file.")
        return self.model

    def _renew_identity(self) -> None:
        """Call after changing the weights in place, which keeps the prompts of the former ones."""
        former = self._fingerprint
        self._identify()
        if self._fingerprint != former:
            self._outdated_prompts = getattr(self.model, "pe", None)

    def _identify(self, state_of_file: str | None = None) -> None:
        """Fingerprint the weights as they are now, which is before any fusing or casting."""

        def compute() -> str:
            return " ".join(fingerprint_of(self.model))

        digests = self._embedder.digests
        text = digests.remember("checkpoint", state_of_file, compute) if state_of_file else compute()
        self._fingerprint = npz.Fingerprint(*text.split())
        if self.ckpt_path:
            self._embedder.checkpoint_folders.append(Path(self.ckpt_path).absolute().parent)

    def _has_fixed_classes(self, wanted: list[str]) -> bool:
        """True if the model can only detect the classes wanted. Raises if it can only detect others."""
        reason = upstream.why_classes_are_fixed(self._network())
        # As in Ultralytics, what follows a slash is a synonym.
        if reason and [n.split("/")[0] for n in wanted] != [n.split("/")[0] for n in self.names.values()]:
            raise ValueError(
                f"This model's classes can't change: {reason}. Use a checkpoint that takes prompts."
            )
        return bool(reason)

    def _checked_embeddings(self, embeddings: Tensor | NDArray[Any], count: int) -> Tensor:
        """A copy on the model's device."""
        if not isinstance(embeddings, Tensor | np.ndarray):
            raise TypeError(f"Embeddings are a tensor or a numpy array, not {type(embeddings).__name__}.")
        tensor = (
            embeddings.detach() if isinstance(embeddings, Tensor) else torch.from_numpy(embeddings.copy())
        )
        shape = (1, count, upstream.head_of(self.model).embed)
        if tensor.shape != shape:
            raise ValueError(f"Embeddings for {count} classes have shape {shape}, not {tuple(tensor.shape)}.")
        tensor = tensor.to(self.device, torch.float32, copy=True)
        if not tensor.isfinite().all():
            raise ValueError("Embeddings must be finite, and these hold NaN or infinity.")
        return tensor

    def _check_origin(self, saved: npz.PromptEmbeddings, title: str) -> None:
        self._network()
        name = upstream.npz_model_name(self)
        if not (saved.fingerprint.fits(self._fingerprint) if saved.fingerprint else saved.model == name):
            origin = "other weights of the same name" if saved.model == name else repr(saved.model)
            raise ValueError(
                f"{title} was made with {origin}, not with this {name!r}. Embed the names again."
            )
