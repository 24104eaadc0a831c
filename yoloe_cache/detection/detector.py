"""`Detector`: classes and an image in, `Detections` out, on any runtime."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cache_core import Budget, Cache
from cache_core.files import user_path
from cache_core.stores.locations import Location
from yoloe_cache.detection import selection
from yoloe_cache.detection.arguments import DetectorArguments
from yoloe_cache.detection.detections import Detections
from yoloe_cache.detection.image_cache import ImageCache
from yoloe_cache.detection.masks import masks_in_boxes
from yoloe_cache.detection.settings import Settings
from yoloe_cache.detection.tiling import detect_in_tiles, tile_grid
from yoloe_cache.encoder.vectors import TextVectors
from yoloe_cache.media import mistakes
from yoloe_cache.media.letterbox import Size
from yoloe_cache.media.pictures import Picture, UnreadableImageError
from yoloe_cache.media.stills.headers import is_image_file
from yoloe_cache.media.streams import batches, in_parallel, read_ahead
from yoloe_cache.network.backbone import Features
from yoloe_cache.network.identity import ModelIdentity
from yoloe_cache.network.loading import open_model
from yoloe_cache.vocabulary.embedder import AnyClasses, Embedder
from yoloe_cache.vocabulary.npz import save_prompt_embeddings
from yoloe_cache.vocabulary.vocabulary import Vocabulary

DEFAULT_MODEL = DetectorArguments.model
IMAGES_AHEAD = 2


class NoClassesError(ValueError):
    def __init__(self, message: str = "Say what to look for: no classes were saved with this model.") -> None:
        super().__init__(message)


class _Request(NamedTuple):
    vocabulary: Vocabulary
    rules: selection.Rules
    size: list[int]
    settings: Settings


class View(NamedTuple):
    """What the network computed from a whole picture, or from one of its tiles."""

    features: Features
    boxes: NDArray[np.float32]  # Each anchor's, in pixels of the picture.
    tile: int | None  # The row of `tile_grid`, or None for the whole picture.


class Detector:
    """A detector that takes its classes with each call. Any number of threads may share one.

    Args:
        model: A YOLOE checkpoint, an OWL-ViT's or OWLv2's Hugging Face name or folder, a folder from
            `yoloe-cache export`, or "shapes" for the bundled toy.
        runtime: "torch", "onnx" or "openvino". "auto" is torch on a GPU, and otherwise ONNX Runtime: the
            first run converts the checkpoint, and later ones import no torch.
        encoder: For YOLOE, a TorchScript file, an open_clip folder, or an open_clip "model:tag". By default
            the file that Ultralytics would use.
        cache: A folder, "memory://" or "redis://…". By default `PROMPT_CACHE_URL`, or else the user's
            cache folder.
        cache_images: Keep what the network computes from each image, so that other classes skip it.
        device: As in Ultralytics: "cpu", 0, "cuda:1", "mps". By default a GPU if there is one.
        nms: False uses YOLOE-26's branch that needs no NMS.
        budget: Byte limits for the embeddings.
        image_budget: Byte limits for the images.

    Attributes:
        arguments: Those that open the same detector again, from any folder.
        identity: Which weights and encoder these are, by content.
        model: The opened network, for this package's own jobs.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        runtime: str = "auto",
        encoder: str | os.PathLike[str] | None = None,
        cache: Location = None,
        cache_images: bool = False,
        *,
        device: str | int | None = None,
        nms: bool | None = None,
        budget: Budget | None = None,
        image_budget: Budget | None = None,
    ) -> None:
        vectors = TextVectors(encoder, cache, budget)
        without_nms = None if nms is None else not nms
        self.model = open_model(model, runtime, device, without_nms, vectors.location, vectors.digests)
        encoder = str(vectors.source) if vectors.source else None  # As an absolute path.
        self.identity = ModelIdentity(model, encoder, vectors.location)
        vectors.use_model(self.model.path, self.model.head.encoder)
        self._embedder = Embedder(vectors, self.model.head)
        self._backbone = self.model.backbone
        self.image_cache = ImageCache(vectors.location, image_budget) if cache_images else None
        arguments = self.model.path.absolute(), runtime, encoder, vectors.location, cache_images
        self.arguments = DetectorArguments(
            *arguments, device=device, nms=nms, budget=budget, image_budget=image_budget
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **vars(self.arguments)), ()

    @property
    def cache(self) -> Cache[NDArray[Any]]:
        """The cache of class embeddings."""
        return self._embedder.vectors.cache

    @property
    def runtime(self) -> str:
        """The runtime in use, which is never "auto"."""
        return self._backbone.runtime

    @property
    def has_masks(self) -> bool:
        return self._backbone.has_masks

    def with_image_cache(self, cache: ImageCache) -> Self:
        """Return a detector that shares this one's network, and keeps images' features in that cache."""
        twin = object.__new__(type(self))  # `copy` would open the model again.
        vars(twin).update(vars(self), image_cache=cache)
        return twin

    def settings(self, *args: Any, **given: Any) -> Settings:
        """Check the settings of a call, and fill in this model's defaults."""
        return Settings.of(self.model.head.family, *args, **given)

    def vocabulary(
        self, classes: AnyClasses | None = None, template: str | None = None, imgsz: Any = None
    ) -> Vocabulary:
        """Look classes up once, for many calls to `detect`. It takes the same arguments."""
        self._backbone.check_process()
        if classes is not None:
            return self._embedder.vocabulary(classes, template, imgsz)
        if self.model.classes is None:
            raise NoClassesError
        return self._embedder.vocabulary(self.model.classes, template)

    def save_prompt_embeddings(self, file: str | os.PathLike[str], classes: AnyClasses) -> Path:
        """Save the classes to an NPZ file, which Ultralytics can load too."""
        return save_prompt_embeddings(file, self._embedder.to_saved(self.vocabulary(classes)))

    def detect(
        self, image: Any, classes: AnyClasses | None = None, *args: Any, **settings: Any
    ) -> Detections:
        """Find the classes in one image.

        Args:
            image: A path, a file's bytes, an open binary file, a PIL image, or a BGR array from OpenCV.
            classes: Names; labels with their prompts, as in {"vehicle": ["car", "van"], "logo": {"image":
                "shop.jpg", "boxes": [[left, top, right, bottom]]}}; what `read_classes`,
                `load_prompt_embeddings` or `vocabulary` returns; or the path of a class file or an NPZ file.
                By default those that were saved with the model.
            settings: `conf`, `masks` and the other fields of `Settings`.
        """
        request = self._request(classes, self.settings(*args, **settings))
        found = request.settings.warn_if_truncated(next(self._detect([self.read(image)], request)))
        return (
            replace(found, path=str(user_path(image).absolute()))
            if isinstance(image, str | os.PathLike)
            else found
        )

    def stream(
        self, images: Iterable[Any], classes: AnyClasses | None = None, *args: Any, **settings: Any
    ) -> Iterator[Detections]:
        """Detect in each image, in order. It reads a few images ahead, and batches them on a GPU."""
        _check_is_image(images)
        is_file = isinstance(images, str | os.PathLike | bytes | bytearray | memoryview | io.IOBase)
        if is_file or (isinstance(images, np.ndarray) and images.ndim < 4):
            raise TypeError("stream takes a list of images. For one image, use detect.")
        return self._stream(images, self._request(classes, self.settings(*args, **settings)))

    def read(self, image: Any) -> Picture:
        """Load an image ahead of its turn. A file that the image cache has seen is not decoded."""
        picture = _as_picture(image)
        if self.image_cache and picture.frame is None:
            self.image_cache.identify(picture)
        picture.shape  # noqa: B018 (it decodes, unless the cache has set it)
        return picture

    def features(self, image: Any, **settings: Any) -> Iterator[View]:
        """Yield the features of the whole image, and then those of each tile if `tile` is set."""
        picture, chosen = self.read(image), self.settings(**settings)
        size = self.model.head.input_size(chosen.imgsz)

        def view(part: Picture, corner: list[int], tile: int | None) -> View:
            (features,) = self._features([part], size, masks=False)
            boxes = self.model.boxes(features, part.shape)
            return View(features, boxes + np.array(corner * 2, np.float32), tile)

        yield view(picture, [0, 0], None)
        if chosen.tile and len(grid := tile_grid(picture.shape, chosen.tile, chosen.overlap)) > 1:
            for number, region in enumerate(grid.tolist()):
                yield view(picture.crop(*region), region[:2], number)

    def _request(self, classes: AnyClasses | None, settings: Settings) -> _Request:
        if settings.masks and not self.has_masks:
            raise ValueError(f"{self.identity.name} has no masks. Use a YOLOE -seg model.")
        size = self.model.head.input_size(settings.imgsz)
        vocabulary = self.vocabulary(classes, settings.template, size)
        if settings.imgsz is None and vocabulary.taught_from:
            size = self.model.head.input_size(vocabulary.taught_from[-1].get("imgsz"))
        return _Request(vocabulary, settings.rules(vocabulary), size, settings)

    def _stream(self, images: Iterable[Any], request: _Request) -> Iterator[Detections]:
        # Only decoding may wait: the caller's loop may close its file, or fill one array again and again.
        taken = (_as_picture(image.copy() if isinstance(image, np.ndarray) else image) for image in images)
        ahead = IMAGES_AHEAD * self.model.batch_size(request.size)
        with closing(read_ahead(in_parallel(self.read, taken), ahead)) as pictures:
            yield from map(request.settings.warn_if_truncated, self._detect(pictures, request))

    def _detect(self, pictures: Iterable[Picture], request: _Request) -> Iterator[Detections]:
        def untiled(some: Iterable[Picture]) -> Iterator[Detections]:
            for batch in batches(
                some, self.model.batch_size(request.size), lambda picture: picture.frame is None
            ):
                yield from self._detect_alike(batch, request)

        if request.settings.tile:
            return (detect_in_tiles(picture, request.settings, untiled) for picture in pictures)
        return untiled(pictures)

    def _detect_alike(self, pictures: list[Picture], request: _Request) -> list[Detections]:
        features = self._features(pictures, request.size, request.settings.masks)
        pairs = zip(features, pictures, strict=True)
        return [self._detections(computed, picture.shape, request) for computed, picture in pairs]

    def _features(self, pictures: list[Picture], size: list[int], masks: bool) -> list[Features]:
        def network_input(places: Iterable[int]) -> list[NDArray[Any]]:
            return [self.model.resized(pictures[n].pixels, size) for n in places]

        if self.image_cache and pictures[0].frame is None:
            digests = [picture.digest for picture in pictures]
            return self.image_cache.features(
                self._backbone, digests, network_input, size, is_rectangular=True, masks=masks
            )
        return self._backbone.features(network_input(range(len(pictures))))

    def _detections(self, features: Features, shape: Size, request: _Request) -> Detections:
        backbone, vocabulary, rules = self._backbone, request.vocabulary, request.rules
        found = selection.candidates(backbone, features, vocabulary, rules)
        anchors, scores, labels = selection.suppressed(backbone, features, found, rules)
        boxes = self.model.boxes(features, shape, anchors)
        names = np.array([vocabulary.labels[label] for label in labels], object)
        detections = Detections(boxes, scores, vocabulary.ids[labels], names, shape).limited(
            request.settings.limit
        )
        if not request.settings.masks:
            return detections
        parts = backbone.with_masks(features).masks if len(detections) else None
        kept = anchors[: len(detections)], detections.boxes
        crops = list(masks_in_boxes(backbone, parts, *kept, shape)) if parts else []
        return replace(detections, mask_crops=crops)[np.flatnonzero([not crop.is_empty for crop in crops])]


def check_is_detector(given: object) -> None:
    if not isinstance(given, Detector):
        kind = type(given).__name__
        raise TypeError(f"This takes a Detector, not a {kind}. Open the model with Detector(name or path).")


def _as_picture(image: Any) -> Picture:
    _check_is_image(image)
    return image if isinstance(image, Picture) else Picture(image)


def _check_is_image(given: Any) -> None:
    """Refuse a path or an address of another kind, before a long video is read into memory."""
    kind = mistakes.kind_of(given) if isinstance(given, str | os.PathLike) else None
    if kind and kind != mistakes.IMAGE and not is_image_file(given):
        raise UnreadableImageError(mistakes.without_password(given), mistakes.mistaken_for("an image", kind))
