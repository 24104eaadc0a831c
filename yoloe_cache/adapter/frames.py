"""`Detector`'s interface over a `CachedYOLOE`, for what only Ultralytics does: tracking and fixed classes."""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

import numpy as np

from cache_core.installs import MissingPackageError
from yoloe_cache.adapter.model import CachedYOLOE
from yoloe_cache.detections import Detections
from yoloe_cache.detector import IMAGES_AHEAD, NoClassesError
from yoloe_cache.masks import Mask
from yoloe_cache.network.torch_backbone import GPU_BATCH
from yoloe_cache.pictures import Picture
from yoloe_cache.settings import Settings
from yoloe_cache.streams import batches, read_ahead
from yoloe_cache.upstream import networks
from yoloe_cache.vocabulary.embedder import AnyClasses
from yoloe_cache.vocabulary.prompts import Classes
from yoloe_cache.vocabulary.vocabulary import Vocabulary


class UltralyticsDetector:
    """Unlike a `Detector` it has state: the latest classes, and the tracks of the video at hand."""

    runtime = "ultralytics"

    def __init__(self, model: CachedYOLOE, track: bool, device: str | None, nms: bool | None) -> None:
        self._model, self._track = model, track
        self._options = {"device": device, "nms": nms, "verbose": False}
        self.cache, self.has_masks = model.cache, model.task == "segment"
        self.image_cache = model.image_cache if model.cache_images else None

    def vocabulary(
        self, classes: AnyClasses | None = None, template: str | None = None, imgsz: Any = None
    ) -> Vocabulary:
        """Sets the model's classes. The result has their labels and ids, but no embeddings."""
        model = self._model
        is_fixed = not networks.is_network(model.model) or networks.why_classes_are_fixed(model.model)
        if isinstance(classes, os.PathLike):
            model.load_prompt_embeddings(classes)
        elif isinstance(classes, Classes):
            is_plain = all(prompts == [label] for label, prompts in classes.items())
            model.set_classes(list(classes) if is_plain else classes.prompts, template=template, imgsz=imgsz)
        elif not is_fixed and not hasattr(model.model, "pe"):
            raise NoClassesError
        try:
            labels = list(model.names.values())
        except ModuleNotFoundError as error:  # An export's names come from its runtime.
            raise MissingPackageError(f"{model.model} needs {error.name}. Install it with pip.") from error
        ids = classes.ids if isinstance(classes, Classes) else None
        return Vocabulary(labels, np.empty((len(labels), 0), np.float32), ids=ids)

    def read(self, image: Any) -> Picture:
        picture = image if isinstance(image, Picture) else Picture(image)
        picture.pixels  # noqa: B018 (it decodes)
        return picture

    def stream(self, images: Iterable[Any], classes: Vocabulary, **settings: Any) -> Iterator[Detections]:
        checked, predictor = Settings(**settings), self._model.predictor
        options = {**checked.rules._asdict(), "imgsz": checked.imgsz, **self._options}
        options = {name: value for name, value in options.items() if value is not None}
        size = 1 if self._track or predictor is None or predictor.device.type == "cpu" else GPU_BATCH
        with closing(read_ahead(map(self.read, images), IMAGES_AHEAD * size)) as pictures:
            for batch in batches(pictures, size, lambda picture: (picture.shape, picture.frame is None)):
                pixels, frame = [picture.pixels for picture in batch], batch[0].frame
                if self._track and frame is not None:
                    results = self._model.track(
                        pixels, persist=frame > 0, retina_masks=checked.masks, **options
                    )
                else:
                    is_cached = frame is None and self._model.cache_images
                    results = self._model.predict(
                        pixels, retina_masks=checked.masks, cache_images=is_cached, **options
                    )
                yield from (_detections(result, classes, checked.masks) for result in results)


def _detections(result: Any, classes: Vocabulary, masks: bool) -> Detections:
    boxes = result.boxes.cpu().numpy()
    labels, crops = boxes.cls.astype(int), None
    if masks:
        wholes = result.masks.data.cpu().numpy() if result.masks else ()
        crops = [Mask.within(whole > 0) for whole in wholes]
    names = np.array([classes.labels[label] for label in labels], object)
    tracks = boxes.id.astype(np.int64) if boxes.is_track else None
    return Detections(boxes.xyxy, boxes.conf, classes.ids[labels], names, result.orig_shape, crops, tracks)
