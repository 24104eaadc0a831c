"""`CachedYOLOE`: Ultralytics' YOLOE, with its prompts served from the cache."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cache_core import Budget, Cache
from cache_core.digests import file_state
from cache_core.stores.locations import Location
from yoloe_cache import bundled
from yoloe_cache.adapter import calls, validation
from yoloe_cache.adapter.classes import NetworkClasses, check_not_renamed
from yoloe_cache.adapter.predictor import Call, MaskPredictor, Predictor
from yoloe_cache.encoder.vectors import TextVectors
from yoloe_cache.image_cache import ImageCache
from yoloe_cache.network import torch_backbone
from yoloe_cache.network.checkpoint import DEFAULT_IMGSZ
from yoloe_cache.upstream import (
    YOLOE,
    Network,
    ThreadPoolGuard,
    hooks,
    keeping_thread_count,
    networks,
    predictors,
)
from yoloe_cache.vocabulary import npz
from yoloe_cache.vocabulary.embedder import AnyClasses, Embedder, PromptHead
from yoloe_cache.vocabulary.names import checked_names
from yoloe_cache.vocabulary.text_layer import TextLayer
from yoloe_cache.vocabulary.vocabulary import Vocabulary
from yoloe_cache.weights import locate_checkpoint


class CachedYOLOE(YOLOE):  # type: ignore[misc]
    """An `ultralytics.YOLOE` whose text encoder runs once per class name, across processes and checkpoints.

    Args:
        model: As in Ultralytics, or "shapes" for the bundled toy.
        task: As in Ultralytics.
        verbose: As in Ultralytics.
        encoder: A TorchScript file, an open_clip folder, or an open_clip "model:tag". By default the file
            that Ultralytics would use.
        cache: A folder, "memory://" or "redis://…". By default `PROMPT_CACHE_URL`, or else the
            user's cache folder.
        cache_images: Keep what the network computes from each still image, so that other classes or another
            `conf` skip the network.
        budget: Byte limits for the embeddings.
        image_budget: Byte limits for the images.

    Given another `CachedYOLOE`, each of these that is left out is the other's.
    """

    _vectors: TextVectors

    def __init__(
        self,
        model: str | Path | YOLOE = "yoloe-11s-seg.pt",
        task: str | None = None,
        verbose: bool = False,
        *,
        encoder: str | os.PathLike[str] | None = None,
        cache: Location = None,
        cache_images: bool | None = None,
        budget: Budget | None = None,
        image_budget: Budget | None = None,
    ) -> None:
        other = model if isinstance(model, CachedYOLOE) else None
        vectors = (
            other._vectors.changed(encoder, cache, budget) if other else TextVectors(encoder, cache, budget)
        )
        file = locate_checkpoint(model) if isinstance(model, str | Path) else None
        state = file_state([file]) if file else None
        super().__init__(file or model, task, verbose)
        self.__dict__ = dict(self.__dict__)  # Given another model, Ultralytics shares its very attributes.
        self._guard = ThreadPoolGuard()
        hooks.keep_class_when_wrapped(self)
        self._vectors, self._classes = vectors, NetworkClasses()
        self.cache_images: bool = bool(other and other.cache_images) if cache_images is None else cache_images
        self._image_cache: ImageCache | None = None
        if other and other._image_cache and cache is None and image_budget is None:
            self._image_cache = other._image_cache
        elif self.cache_images or image_budget:
            self._image_cache = ImageCache(vectors.location, image_budget)
        self._outdated_prompts: Tensor | None = None  # What the network had when its weights changed.
        if isinstance(self.model, torch.nn.Module):
            if not networks.is_network(self.model):
                raise ValueError(f"{self.model_name} is a {type(self.model).__name__}, not a YOLOE model.")
            self._identify(state if file and state == file_state([file]) else None)

    def __getstate__(self) -> dict[str, Any]:
        # These hold locks, open files and data loaders, and are built again on demand.
        return {**super().__getstate__(), "predictor": None, "trainer": None}

    @property
    def cache(self) -> Cache[NDArray[Any]]:
        """The cache of class embeddings."""
        return self._vectors.cache

    @property
    def image_cache(self) -> ImageCache:
        """The cache of images' features, which `predict` uses while `cache_images` is set."""
        if self._image_cache is None:
            self._image_cache = ImageCache(self._vectors.location, None)
        return self._image_cache

    @property
    def names(self) -> dict[int, str]:
        """The labels by their numbers."""
        if networks.is_network(self.model):
            return self._classes.read(self.model).names
        return dict(super().names)

    @property
    def task_map(self) -> dict[str, dict[str, Any]]:
        tasks: dict[str, dict[str, Any]] = super().task_map
        tasks["detect"]["predictor"], tasks["segment"]["predictor"] = Predictor, MaskPredictor
        return tasks

    def get_text_pe(self, texts: Iterable[str]) -> Tensor:
        """The embeddings of some names, as (1, names, dimensions)."""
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
            vocabulary = self._embedder().vocabulary(classes, template, imgsz)
            if template is None and not isinstance(classes, Mapping):
                self._warn_of_lost_prompts(vocabulary)
            self._set(vocabulary)

    def add_classes(self, classes: AnyClasses, *, template: str | None = None, imgsz: Any = None) -> None:
        """Add what `set_classes` takes. The classes in use keep their numbers and their embeddings.

        A label that is in use already gains the new prompts.
        """
        self._check_can_change()
        added = self._embedder().vocabulary(classes, template, imgsz)
        self._set(self._prompts_in_use().plus(added) if hasattr(self.model, "pe") else added)

    def remove_classes(self, labels: Iterable[str]) -> None:
        """Stop looking for these labels. Those after them move up."""
        self._check_can_change()
        remaining = self._prompts_in_use().without(checked_names(labels))
        check_not_renamed(remaining.labels)  # Another may be first now.
        self._set(remaining)

    def predict(
        self,
        source: Any = None,
        stream: bool = False,
        visual_prompts: Any = None,
        refer_image: Any = None,
        predictor: Any = None,
        *,
        prompts: AnyClasses | None = None,
        template: str | None = None,
        cache_images: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """As in Ultralytics, and safe from many threads.

        `prompts` are the classes for this call only: what `set_classes` takes, or loaded embeddings.
        `cache_images` overrides the model's for this call.
        """
        if template is not None and prompts is None:
            raise ValueError("A template needs prompts that are texts.")
        if isinstance(kwargs.get("classes"), Iterable) and not isinstance(kwargs["classes"], str):
            kwargs["classes"] = [int(number) for number in kwargs["classes"]]
        if kwargs.get("visualize") and not visual_prompts:
            predictor = predictor or super().task_map[self.task]["predictor"]
        if visual_prompts or predictor:
            if prompts is not None:
                raise ValueError("prompts can't be combined with visual_prompts, predictor or visualize.")
            with keeping_thread_count():
                return super().predict(source, stream, visual_prompts, refer_image, predictor, **kwargs)
        images = self.image_cache if (self.cache_images if cache_images is None else cache_images) else None
        if prompts is None:
            return calls.start(
                self, Call(partial(self._classes.read, self.model), images), source, stream, kwargs
            )
        self._check_can_change()
        vocabulary = self._embedder().vocabulary(prompts, template, kwargs.get("imgsz"))
        return calls.start(self, Call(lambda: vocabulary, images), source, stream, kwargs)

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

    def val(self, validator: Any = None, load_vp: bool = False, *args: Any, **kwargs: Any) -> Any:
        """As in Ultralytics, but a class of the data set is looked for with its prompts, if any are set."""
        is_prompted = hasattr(self.model, "pe") and not networks.why_classes_are_fixed(self.model)
        is_prompted = is_prompted and self.model.pe is not self._outdated_prompts
        validator = validator or self.task_map[self.task]["validator"]
        if is_prompted and not load_vp and isinstance(validator, type):
            validator = validation.scoring(self._classes.read(self.model), validator, self.get_text_pe)
        with hooks.embedding_with(self._raw_vectors):
            return super().val(validator, load_vp, *args, **kwargs)

    def export(self, **kwargs: Any) -> Any:
        if getattr(self.model, "pt_path", None) == str(bundled.CHECKPOINT):
            self.model.pt_path = bundled.CHECKPOINT.name  # Or the export would land inside the package.
        with hooks.embedding_with(self._raw_vectors):
            return super().export(**kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        config = self._network().yaml
        if Path(config.get("yaml_file", "")).name == bundled.CONFIG.name:
            config["yaml_file"] = str(bundled.CONFIG)  # Trainers build their network from this file.
        try:
            with hooks.embedding_with(self._raw_vectors):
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
            self._outdated_prompts = getattr(self.model, "pe", None)

    def _identify(self, state_of_file: str | None = None) -> None:
        """Fingerprint the weights as they are now, which is before any fusing or casting."""

        def compute() -> str:
            return " ".join(networks.fingerprint_of(self.model))

        digests = self._vectors.digests
        text = digests.remember("checkpoint", state_of_file, compute) if state_of_file else compute()
        self._fingerprint = npz.Fingerprint(*text.split())
        if self.ckpt_path:
            self._vectors.checkpoint_folders.append(Path(self.ckpt_path).absolute().parent)

    def _embedder(self) -> Embedder:
        """For the network as it is now, since anybody may move, cast or edit it."""
        network = self._network()
        head = PromptHead(
            name=networks.npz_model_name(self),
            fingerprint=self._fingerprint,
            encoder=networks.encoder_name(network),
            engine=str(next(network.parameters()).device),
            text_layer=TextLayer(networks.text_layer_weights(network)),
            linear=torch_backbone.linear,
            width=networks.head_of(network).embed,
            imgsz=self.overrides.get("imgsz") or DEFAULT_IMGSZ,
            stride=networks.stride_of(network),
            box_embedder=partial(predictors.box_embedder, network),
            current_weights=lambda: networks.fingerprint_of(network).weights,
            check_labels=check_not_renamed,
        )
        return Embedder(self._vectors, head)

    def _raw_vectors(self, network: Network, texts: Sequence[str]) -> NDArray[np.float32]:
        """For the networks that trainers and validators build."""
        width, device = networks.head_of(network).embed, next(network.parameters()).device
        return self._vectors.of(texts, networks.encoder_name(network), width, str(device))

    def _prompts_in_use(self) -> Vocabulary:
        if getattr(self._network(), "pe", None) is None:
            raise ValueError("This model has no prompt embeddings. Call set_classes first.")
        if self.model.pe is self._outdated_prompts:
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
        self._classes.write(self.model, vocabulary)
        if not isinstance(self.predictor, Predictor):  # Others have a copy of the former classes.
            self.predictor = None

    def _warn_of_lost_prompts(self, new: Vocabulary) -> None:
        """`set_classes([*model.names.values(), "new"])` takes each label for a text."""
        if not hasattr(self.model, "pe") or self.model.pe is self._outdated_prompts:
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
        """A model whose classes are fixed may be told those very classes."""
        # As in Ultralytics, what follows a slash is a synonym.
        if [n.split("/")[0] for n in labels] != [n.split("/")[0] for n in self.names.values()]:
            self._check_can_change()
