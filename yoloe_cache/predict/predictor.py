"""Ultralytics' predictors, taking their classes frame by frame and their features from the cache."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from ultralytics.engine.results import Results
from ultralytics.models.yolo.detect import DetectionPredictor
from ultralytics.models.yolo.segment import SegmentationPredictor
from ultralytics.utils import ops

from cache_core import make_key
from cache_core.forks import ForkSafeLock
from yoloe_cache import upstream
from yoloe_cache.checkpoints import fingerprint_of
from yoloe_cache.predict import selection
from yoloe_cache.predict.image_cache import ImageCache, on_device, pixel_digest
from yoloe_cache.predict.masks import masks_in_boxes
from yoloe_cache.predict.network import Features, SplitNetwork
from yoloe_cache.vocabulary import Vocabulary, vocabulary_of


class Call(NamedTuple):
    """What one `predict` call brings."""

    vocabulary: Vocabulary | None = None  # None follows the model's.
    images: ImageCache | None = None


class Predictor(DetectionPredictor):  # type: ignore[misc]
    """Serves one call at a time. Its twins share its network, and serve other calls meanwhile.

    A model whose classes are fixed has no split network, and runs as in Ultralytics.
    """

    call = Call()
    is_busy = False
    _vocabulary: Vocabulary | None = None

    def setup_model(self, model: Any, verbose: bool = True) -> None:
        with upstream.keeping_thread_count():
            super().setup_model(model, verbose)
        self._split, self._source = None, model
        self._stock_network = ForkSafeLock()
        self._identity: list[str] = []  # Filled on demand, once for all twins.
        if upstream.is_network(model) and not upstream.why_classes_are_fixed(model):
            self._split = SplitNetwork(self.model.model, self.args.compile)
        # On the CPU, warming up only imports torchvision, which takes as long as importing torch.
        self.done_warmup = bool(self._split) or (self.device.type == "cpu" and self.model.format == "pt")

    def set_prompts(self, call: Call) -> None:
        self.call = call

    def preprocess(self, im: Any) -> Any:
        self._keys: list[str] = []
        is_still_image = self.dataset.mode == "image" and self.args.mode != "track"
        if not (self._split and self.call.images and is_still_image) or self.args.embed:
            return super().preprocess(im)
        is_rectangular = bool(self.args.rect) and len({image.shape for image in im}) == 1
        settings = repr((list(self.imgsz), is_rectangular, torch.is_autocast_enabled(self.device.type)))
        self._keys = [make_key(self._network_identity(), settings, pixel_digest(image)) for image in im]
        return torch.empty(0, device="meta")  # A hit needs no input. `inference` gives this its shape.

    def inference(self, im: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._split is None or self.args.embed:
            with self._stock_network:  # Its head remembers the last call's shape and limits.
                upstream.apply_head_limits(self)
                return super().inference(im, *args, **kwargs)
        vocabulary = self._follow_vocabulary()
        classifiers, rules = self._split.classifiers(vocabulary), self._rules(self.args.iou)
        pyramid = None if self._keys else self._split.pyramid(im)
        features = self._split.features(pyramid, _size(im)) if pyramid else self._cached(self._split, im)
        self._found = [selection.candidates(one, classifiers, vocabulary, rules) for one in features]
        if pyramid and any(len(found.anchors) for found in self._found):
            features = self._split.with_masks(features, pyramid)
        self._features, self._pyramid = features, pyramid if upstream.tracker_wants_features(self) else None
        return torch.empty(0)  # A tracker may run `postprocess` again, but only if this is a tensor.

    def postprocess(self, preds: Any, img: Tensor, orig_imgs: Any, **kwargs: Any) -> Any:
        if self._split is None:
            return super().postprocess(preds, img, orig_imgs, **kwargs)
        if not isinstance(orig_imgs, list):
            orig_imgs = ops.convert_torch2numpy_batch(orig_imgs)[..., ::-1]
        rules = self._rules(kwargs.get("iou", self.args.iou))
        kept = [selection.suppressed(*pair, rules) for pair in zip(self._found, self._features, strict=True)]
        results = [
            self._result(*one) for one in zip(kept, self._features, orig_imgs, self.batch[0], strict=False)
        ]
        if self._pyramid:
            anchors = [torch.from_numpy(found.anchors) for found in kept]
            for result, appearance in zip(results, self.get_obj_feats(self._pyramid, anchors), strict=True):
                result.feats = appearance
        return results

    def _follow_vocabulary(self) -> Vocabulary:
        vocabulary = self.call.vocabulary or vocabulary_of(self._source)
        if self.args.mode == "track":
            upstream.relabel_tracks(self, vocabulary.labels)
        if vocabulary is not self._vocabulary and self.call.vocabulary is None:
            self.model.names = dict(vocabulary.labels)  # For callbacks.
        self._vocabulary = vocabulary
        return vocabulary

    def _rules(self, iou: float) -> selection.Rules:
        args = self.args
        return selection.Rules(
            args.conf, iou, args.max_det, args.classes, args.agnostic_nms, self.model.end2end
        )

    def _network_identity(self) -> str:
        """Of the very copy that runs, so that no edit of the model can go unnoticed."""
        if not self._identity:
            network = self.model.model
            kinds = " ".join(type(module).__name__ for module in network.modules())
            settings = repr((self.model.fp16, self.model.end2end))
            self._identity.append(make_key(fingerprint_of(network).weights, kinds, settings))
        return self._identity[0]

    def _cached(self, split: SplitNetwork, placeholder: Tensor) -> list[Features]:
        cache = self.call.images
        assert cache is not None

        def compute(missing: list[str]) -> list[Features]:
            images = super(Predictor, self).preprocess(self.batch[1])  # The whole batch decides the padding.
            if len(missing) < len(images):
                images = images[[self._keys.index(key) for key in missing]]
            pyramid = split.pyramid(images)
            return split.with_masks(split.features(pyramid, _size(images)), pyramid)

        features = [on_device(one, self.device) for one in cache.get_or_compute_many(self._keys, compute)]
        if not self.seen and (count := getattr(self.dataset, "ni", len(self._keys))) > 1:
            cache.warn_unless_it_holds(count)
        placeholder.resize_(len(features), 3, *features[0].size)
        return features

    def _result(self, found: selection.Candidates, features: Features, image: Any, path: str) -> Any:
        assert self._vocabulary is not None
        anchors = torch.from_numpy(found.anchors).to(self.device)
        boxes = features.boxes[anchors]
        scaled = ops.scale_boxes(features.size, boxes.clone(), image.shape)
        facts = torch.from_numpy(np.column_stack([found.scores, found.labels]).astype(np.float32))
        rows, masks = torch.cat([scaled, facts.to(self.device)], 1), None
        if features.masks and len(rows) and isinstance(self, SegmentationPredictor):
            coefficients, prototypes = features.masks.coefficients[anchors], features.masks.prototypes
            if prototypes.is_cpu and not self.args.retina_masks:
                masks, has_pixels = masks_in_boxes(prototypes, coefficients, boxes, features.size)
            else:
                planes = prototypes.permute(2, 0, 1).contiguous()
                if self.args.retina_masks:
                    masks = ops.process_mask_native(planes, coefficients, scaled, image.shape[:2])
                else:
                    masks = ops.process_mask(planes, coefficients, boxes, features.size, upsample=True)
                has_pixels = (masks.amax((1, 2)) > 0).tolist()
            if not all(has_pixels) and not self._pyramid:  # As in Ultralytics.
                rows, masks = rows[has_pixels], masks[has_pixels]
        return Results(image, path=path, names=dict(self._vocabulary.labels), boxes=rows, masks=masks)


class MaskPredictor(Predictor, SegmentationPredictor):  # type: ignore[misc]
    pass


def _size(images: Tensor) -> tuple[int, int]:
    return images.shape[2], images.shape[3]
