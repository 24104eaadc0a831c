"""`CachedYOLOE`: Ultralytics' YOLOE, with its prompts served from the cache."""

import os
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from cache_core import Budget
from cache_core.digests import file_state
from cache_core.forks import ForkSafeRLock
from cache_core.stores.locations import Location
from yoloe_cache import bundled
from yoloe_cache.adapter import validation
from yoloe_cache.adapter.classes import NetworkClasses
from yoloe_cache.adapter.predictor import Call, MaskPredictor, Predictor
from yoloe_cache.adapter.prompted import PromptedYOLOE
from yoloe_cache.detection.image_cache import ImageCache
from yoloe_cache.encoder.vectors import TextVectors
from yoloe_cache.upstream import (
    YOLOE,
    ThreadPoolGuard,
    hooks,
    keeping_thread_count,
    networks,
    predictors,
    validators,
)
from yoloe_cache.vocabulary.embedder import AnyClasses
from yoloe_cache.weights import hub, is_out_of_sight, locate_checkpoint

_choosing = ForkSafeRLock()  # Never held while a frame is computed.


class CachedYOLOE(PromptedYOLOE):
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

    _hidden_checkpoint: Path | None = None  # One that was given by name, and that we keep for the user.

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
        if isinstance(model, str | Path) and hub.means_owl(model):
            raise ValueError(f"{model} is no YOLOE checkpoint. For OWL-ViT and OWLv2, use Detector.")
        other = model if isinstance(model, CachedYOLOE) else None
        vectors = (
            other._vectors.changed(encoder, cache, budget) if other else TextVectors(encoder, cache, budget)
        )
        file = locate_checkpoint(model) if isinstance(model, str | Path) else None
        state = file_state([file]) if file else None
        super().__init__(file or model, task, verbose)
        self.__dict__ = dict(self.__dict__)  # Given another model, Ultralytics shares its very attributes.
        if file:
            self._hidden_checkpoint = file if is_out_of_sight(file, model) else None
        self._guard = ThreadPoolGuard()
        hooks.keep_class_when_wrapped(self)
        self._vectors, self._classes = vectors, NetworkClasses()
        self.cache_images: bool = bool(other and other.cache_images) if cache_images is None else cache_images
        self._image_cache: ImageCache | None = None
        if other and other._image_cache and cache is None and image_budget is None:
            self._image_cache = other._image_cache
        elif self.cache_images or image_budget:
            self._image_cache = ImageCache(vectors.location, image_budget)
        self._outdated_prompts = None
        if isinstance(self.model, torch.nn.Module):
            if not networks.is_network(self.model):
                raise ValueError(f"{self.model_name} is a {type(self.model).__name__}, not a YOLOE model.")
            self._identify(state if file and state == file_state([file]) else None)

    def __getstate__(self) -> dict[str, Any]:
        # These hold locks, open files and data loaders, and are built again on demand.
        return {**super().__getstate__(), "predictor": None, "trainer": None}

    @property
    def image_cache(self) -> ImageCache:
        """The cache of images' features, which `predict` uses while `cache_images` is set."""
        if self._image_cache is None:
            self._image_cache = ImageCache(self._vectors.location, None)
        return self._image_cache

    @property
    def task_map(self) -> dict[str, dict[str, Any]]:
        tasks: dict[str, dict[str, Any]] = super().task_map
        tasks["detect"]["predictor"], tasks["segment"]["predictor"] = Predictor, MaskPredictor
        return tasks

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
        if np.iterable(numbers := kwargs.get("classes")) and not isinstance(numbers, str):
            kwargs["classes"] = [int(number) for number in numbers]
        if kwargs.get("visualize") and not visual_prompts:
            predictor = predictor or super().task_map[self.task]["predictor"]
        if visual_prompts or predictor:
            if prompts is not None:
                raise ValueError("prompts can't be combined with visual_prompts, predictor or visualize.")
            with keeping_thread_count():
                return super().predict(source, stream, visual_prompts, refer_image, predictor, **kwargs)
        images = self.image_cache if (self.cache_images if cache_images is None else cache_images) else None
        if prompts is None:
            return _start_call(
                self, Call(partial(self._classes.read, self.model), images), source, stream, kwargs
            )
        self._check_can_change()
        vocabulary = self._embedder().vocabulary(
            prompts, template, predictors.parsed_imgsz(kwargs.get("imgsz"))
        )
        return _start_call(self, Call(lambda: vocabulary, images), source, stream, kwargs)

    def val(self, validator: Any = None, load_vp: bool = False, *args: Any, **kwargs: Any) -> Any:
        """As in Ultralytics, but a class of the data set is looked for with its prompts, if any are set.

        On a data set without polygons, a model with masks is scored by its boxes.
        """
        try:
            return self._val(validator, load_vp, *args, **kwargs)
        except ValueError as error:
            if validator or not validators.is_about_missing_masks(error):
                raise
        return self._val(validators.BoxValidator, load_vp, *args, **kwargs)

    def _val(self, validator: Any, load_vp: bool, *args: Any, **kwargs: Any) -> Any:
        is_prompted = self._has_current_prompts() and not networks.why_classes_are_fixed(self.model)
        validator = validator or self.task_map[self.task]["validator"]
        if is_prompted and not load_vp and isinstance(validator, type):
            validator = validation.scoring(self._classes.read(self.model), validator, self.get_text_pe)
        with hooks.embedding_with(self._raw_vectors):
            return super().val(validator, load_vp, *args, **kwargs)

    def export(self, **kwargs: Any) -> Any:
        if self._hidden_checkpoint:  # Ultralytics would have downloaded it to the current folder.
            networks.export_to_working_folder(self.model, self._hidden_checkpoint)
        with hooks.embedding_with(self._raw_vectors):
            return super().export(**kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        networks.locate_config(self._network(), bundled.CONFIG)
        try:
            with hooks.embedding_with(self._raw_vectors):
                return super().train(*args, **kwargs)
        finally:  # An interrupted run has changed the weights too.
            self._identify()

    def load(self, weights: Any = "yoloe-11s-seg.pt") -> Self:
        file = locate_checkpoint(weights) if isinstance(weights, str | Path) else None
        super().load(file or weights)
        if file:
            self._hidden_checkpoint = file if is_out_of_sight(file, weights) else None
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


def _start_call(model: YOLOE, call: Call, source: Any, stream: bool, settings: dict[str, Any]) -> Any:
    """Use the model's predictor if it is free, and otherwise a clone that shares its network."""
    with _choosing:
        own = model.predictor if isinstance(model.predictor, Predictor) else None
        is_tracking = settings.get("mode") == "track"
        # A predictor with tracks is kept free for the next `track(persist=True)`.
        needs_clone = own is not None and (own.is_busy or (hasattr(own, "trackers") and not is_tracking))
        chosen = predictors.clone(own) if needs_clone else own
        predictor, frames = predictors.prepare(model, chosen, source, stream, **settings)
        if is_tracking or not needs_clone or predictor is not chosen:
            model.predictor = predictor
        results = predictor.serve(call, frames)
    return results if stream else list(results)
