"""Ultralytics' predictors, taking their classes frame by frame and their features from the cache."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from ultralytics.engine.results import Results
from ultralytics.models.yolo.detect import DetectionPredictor
from ultralytics.models.yolo.segment import SegmentationPredictor

from cache_core.forks import ForkSafeLock
from yoloe_cache.adapter import fixed
from yoloe_cache.adapter.classes import NetworkClasses
from yoloe_cache.detection import selection
from yoloe_cache.detection.image_cache import ImageCache
from yoloe_cache.detection.masks import masks_in_boxes
from yoloe_cache.media.letterbox import Size, boxes_in_image
from yoloe_cache.media.pictures import pixel_digest
from yoloe_cache.network.backbone import Features, Masks, to_numpy
from yoloe_cache.network.checkpoint import yoloe_backbone
from yoloe_cache.network.torch_backbone import TorchBackbone
from yoloe_cache.upstream import keeping_thread_count, networks, predictors
from yoloe_cache.vocabulary.vocabulary import Vocabulary


class Call(NamedTuple):
    """The classes and the image cache that one `predict` call uses."""

    vocabulary: Callable[[], Vocabulary]  # Asked at each frame.
    images: ImageCache | None = None


class Predictor(DetectionPredictor):  # type: ignore[misc]
    """Serves one call at a time.

    A model whose classes are fixed has no backbone, and runs as in Ultralytics.
    """

    _call: Call | None = None

    def setup_model(self, model: Any, verbose: bool = True) -> None:
        with keeping_thread_count():
            super().setup_model(model, verbose)
        self._stock_network = ForkSafeLock()
        self._backbone: TorchBackbone | None = None
        self._fixed: Vocabulary | None = None
        if networks.is_network(model) and not networks.why_classes_are_fixed(model):
            self._backbone = yoloe_backbone(predictors.network_of(self), self.args.compile)
            self._default_call = Call(partial(NetworkClasses().read, model))  # If it is called directly.
        elif merged := fixed.merged_classes(model, self.model.names):
            self._fixed, self.model.names = merged, merged.names
        predictors.skip_needless_warmup(self, is_split=bool(self._backbone))

    @property
    def is_busy(self) -> bool:
        return self._call is not None or predictors.is_streaming(self)

    def serve(self, call: Call, frames: Iterator[Any]) -> Iterator[Any]:
        """Yield this predictor's results for a call. It is busy until they end or are dropped."""

        def results() -> Iterator[Any]:
            try:
                yield None  # A generator that has started runs its `finally` even if it is dropped unread.
                yield from frames
            finally:
                self._call = None

        self._call, started = call, results()
        next(started)
        return started

    def preprocess(self, im: Any) -> Any:
        if self._image_cache:
            return torch.empty(0, device="meta")  # A hit needs no input. `inference` gives this its shape.
        return super().preprocess(im)

    def inference(self, im: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (backbone := self._backbone) is None or self.args.embed:
            with self._stock_network:  # Its head remembers the last call's shape and limits.
                predictors.apply_head_limits(self)
                return super().inference(im, *args, **kwargs)
        vocabulary = (self._call or self._default_call).vocabulary()
        if self.args.mode == "track":
            predictors.relabel_tracks(self, vocabulary.labels)
        self.model.names = dict(enumerate(vocabulary.labels))  # For callbacks.
        cache, rules = self._image_cache, self._rules(self.args.iou)
        batch = self._cached(backbone, cache, im) if cache else backbone.features(im)
        found = [selection.candidates(backbone, features, vocabulary, rules) for features in batch]
        self._frames = [
            _Frame(
                backbone.with_masks(features) if self._wants_masks and len(selected.anchors) else features,
                selected,
            )
            for features, selected in zip(batch, found, strict=True)
        ]
        self._labels = vocabulary.labels
        return torch.empty(0)  # A tracker may run `postprocess` again, but only if this is a tensor.

    def postprocess(self, preds: Any, img: Tensor, orig_imgs: Any, **kwargs: Any) -> Any:
        if self._backbone is None:
            if self._fixed:
                preds = fixed.by_label(preds, self._fixed, predictors.is_without_nms(self))
            return super().postprocess(preds, img, orig_imgs, **kwargs)
        orig_imgs = predictors.bgr_images(orig_imgs)
        rules = self._rules(kwargs.get("iou", self.args.iou))
        return [
            self._result(self._backbone, frame, rules, image, path)
            for frame, image, path in zip(self._frames, orig_imgs, self.batch[0], strict=False)
        ]

    @property
    def _wants_masks(self) -> bool:
        return isinstance(self, SegmentationPredictor)

    @property
    def _image_cache(self) -> ImageCache | None:
        is_still_image = self.dataset.mode == "image" and self.args.mode != "track"
        return (
            self._call.images
            if self._call and self._backbone and is_still_image and not self.args.embed
            else None
        )

    def _rules(self, iou: float) -> selection.Rules:
        return selection.Rules(
            self.args.conf, iou, self.args.max_det, self.args.agnostic_nms, self.args.classes
        )

    def _cached(self, backbone: TorchBackbone, cache: ImageCache, placeholder: Tensor) -> list[Features]:
        images = self.batch[1]
        batch = cache.features(
            backbone,
            [
                pixel_digest(image.float().cpu().numpy() if isinstance(image, Tensor) else image)
                for image in images
            ],
            # All of them decide the padding.
            lambda places: super(Predictor, self).preprocess(images)[places],
            self.imgsz,
            is_rectangular=bool(self.args.rect) and len({image.shape for image in images}) == 1,
            masks=self._wants_masks,
        )
        if not self.seen and (count := predictors.still_image_count(self) or len(batch)) > 1:
            cache.warn_unless_it_holds(count)
        placeholder.resize_(len(batch), 3, *batch[0].size)
        return batch

    def _result(
        self, backbone: TorchBackbone, frame: "_Frame", rules: selection.Rules, image: Any, path: str
    ) -> Any:
        features = frame.features
        anchors, scores, labels = selection.suppressed(backbone, features, frame.found, rules)
        boxes = to_numpy(features.boxes[anchors])
        scaled = boxes_in_image(boxes, features.size, image.shape[:2])
        rows, masks = backbone.tensor(np.column_stack([scaled, scores, labels]).astype(np.float32)), None
        is_reidentifying = predictors.tracker_wants_features(self)
        if features.masks and len(rows) and self._wants_masks:
            place = (scaled, image.shape[:2]) if self.args.retina_masks else (boxes, features.size)
            masks, has_pixels = _masks(backbone, features.masks, anchors, *place)
            if not all(has_pixels) and not is_reidentifying:  # As in Ultralytics.
                rows, masks = rows[has_pixels], masks[has_pixels]
        result = Results(image, path=path, names=dict(enumerate(self._labels)), boxes=rows, masks=masks)
        if is_reidentifying:
            predictors.attach_features(self, result, features.pyramid, anchors)
        return result


class MaskPredictor(Predictor, SegmentationPredictor):  # type: ignore[misc]
    pass


class _Frame(NamedTuple):
    features: Features
    found: selection.Candidates


def _masks(
    backbone: TorchBackbone, parts: Masks, anchors: Any, boxes: Any, shape: Size
) -> tuple[Tensor, list[bool]]:
    """Return whole masks of that shape on the device, and whether each has any pixel."""
    if backbone.device.type != "cpu":
        planes = backbone.tensor(parts.prototypes).permute(2, 0, 1).contiguous()
        coefficients = backbone.tensor(parts.coefficients[anchors])
        whole = predictors.whole_masks(planes, coefficients, backbone.tensor(boxes), shape)
        return whole, (whole.amax((1, 2)) > 0).tolist()
    masks, has_pixels = np.zeros((len(anchors), *shape), np.uint8), []
    for mask, crop in zip(masks, masks_in_boxes(backbone, parts, anchors, boxes, shape), strict=True):
        mask[crop.region] = crop.pixels
        has_pixels.append(not crop.is_empty)
    return torch.from_numpy(masks), has_pixels
