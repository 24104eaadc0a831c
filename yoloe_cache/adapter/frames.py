"""`Detector`'s interface over a `CachedYOLOE`, for tracking and for models that only Ultralytics opens."""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cache_core.installs import MissingPackageError
from yoloe_cache.adapter.model import CachedYOLOE
from yoloe_cache.detection.detections import Detections
from yoloe_cache.detection.detector import IMAGES_AHEAD, NoClassesError
from yoloe_cache.detection.masks import Mask
from yoloe_cache.detection.settings import Settings
from yoloe_cache.detection.tiling import detect_in_tiles
from yoloe_cache.media.pictures import Picture
from yoloe_cache.media.streams import batches, read_ahead
from yoloe_cache.network.checkpoint import classes_of
from yoloe_cache.network.torch_backbone import GPU_BATCH
from yoloe_cache.upstream import networks, predictors
from yoloe_cache.vocabulary.embedder import AnyClasses
from yoloe_cache.vocabulary.prompts import Classes
from yoloe_cache.vocabulary.vocabulary import Vocabulary


class UltralyticsDetector:
    """Unlike a `Detector` it has state: the latest classes, and the tracks of the video at hand."""

    def __init__(self, model: CachedYOLOE, track: bool, device: str | int | None, nms: bool | None) -> None:
        predictors.stop_usage_reports(model)
        self._model, self._track = model, track
        self._options = {"device": device, "nms": nms, "verbose": False}
        self.cache, self.has_masks = model.cache, model.task == "segment"
        network = model.model
        self._takes_prompts = networks.is_network(network) and not networks.why_classes_are_fixed(network)
        self.image_cache = model.image_cache if model.cache_images else None

    def vocabulary(
        self, classes: AnyClasses | None = None, template: str | None = None, imgsz: Any = None
    ) -> Vocabulary:
        """Set the model's classes. If they are fixed, the result has no embeddings."""
        model = self._model
        if isinstance(classes, os.PathLike):
            model.load_prompt_embeddings(classes)
        elif isinstance(classes, Classes):
            is_plain = all(prompts == [label] for label, prompts in classes.items())
            model.set_classes(list(classes) if is_plain else classes.prompts, template=template, imgsz=imgsz)
        elif classes is not None:
            model.set_classes(classes, template=template)
        elif self._takes_prompts and not networks.has_prompts(model.model):
            raise NoClassesError
        own = (classes.ids, classes.thresholds) if isinstance(classes, Classes | Vocabulary) else ()
        if self._takes_prompts:
            in_use = classes_of(model.model)
            return Vocabulary(in_use.prompt_names, in_use.embeddings, in_use.merged, *own)
        try:
            labels = list(model.names.values())
        except ModuleNotFoundError as error:  # An export's names come from its runtime.
            raise MissingPackageError(f"{model.model} needs {error.name}. Install it with pip.") from error
        return Vocabulary(labels, np.empty((len(labels), 0), np.float32), False, *own)

    def save_prompt_embeddings(self, file: str | os.PathLike[str], classes: Vocabulary) -> Path:
        if self._takes_prompts:
            self._model.set_classes(Vocabulary(classes.prompt_names, classes.embeddings, classes.merged))
        return self._model.save_prompt_embeddings(file)

    def read(self, image: Any) -> Picture:
        picture = image if isinstance(image, Picture) else Picture(image)
        picture.pixels  # noqa: B018 (it decodes)
        return picture

    def stream(self, images: Iterable[Any], classes: Vocabulary, **options: Any) -> Iterator[Detections]:
        settings = Settings(**options)
        detect = partial(self._detect, classes=classes, settings=settings)
        with closing(read_ahead(map(self.read, images), IMAGES_AHEAD)) as pictures:
            if settings.tile:
                yield from (detect_in_tiles(picture, settings, detect) for picture in pictures)
            else:
                yield from detect(pictures)

    def _detect(
        self, pictures: Iterable[Picture], classes: Vocabulary, settings: Settings
    ) -> Iterator[Detections]:
        rules, model = settings.rules(classes), self._model
        thresholds = np.broadcast_to(rules.conf, len(classes.labels))
        options = rules._asdict() | self._options | {"conf": float(thresholds.min()), "imgsz": settings.imgsz}
        options = {name: value for name, value in options.items() if value is not None}
        is_batched = not self._track and model.predictor is not None and model.predictor.device.type != "cpu"
        for batch in batches(pictures, GPU_BATCH if is_batched else 1, Picture.batch_key):
            pixels, frame = [picture.pixels for picture in batch], batch[0].frame
            if self._track and frame is not None:
                run = partial(model.track, persist=frame > 0)
            else:
                run = partial(model.predict, cache_images=frame is None and model.cache_images)
            for result in run(pixels, retina_masks=settings.masks, **options):
                sure = result[result.boxes.conf.cpu().numpy() > thresholds[result.boxes.cls.int().tolist()]]
                yield _detections(sure, classes, settings.masks).limited(settings.limit)


def _detections(result: Any, classes: Vocabulary, masks: bool) -> Detections:
    boxes = result.boxes.cpu().numpy()
    labels, crops = boxes.cls.astype(int), None
    if masks:
        wholes = result.masks.data.cpu().numpy() if result.masks else ()
        crops = [Mask.within(whole > 0) for whole in wholes]
    names = np.array([classes.labels[label] for label in labels], object)
    tracks = boxes.id.astype(np.int64) if boxes.is_track else None
    return Detections(boxes.xyxy, boxes.conf, classes.ids[labels], names, result.orig_shape, crops, tracks)
