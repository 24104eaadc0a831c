"""What `detect` was asked to find, and with which model. It can be sent to another machine."""

import json
import time
import warnings
from collections.abc import Generator
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cache_core import Budget, make_key
from cache_core.digests import Digests
from cache_core.files import user_path
from cache_core.stores.locations import resolve_location
from yoloe_cache import weights
from yoloe_cache.cli.detector import DetectorOptions, lookup_summary
from yoloe_cache.encoder.identity import DefaultEncoder
from yoloe_cache.media.kinds import WHOLE, Clip
from yoloe_cache.media.sources import Source
from yoloe_cache.vocabulary import npz
from yoloe_cache.vocabulary.prompts import Classes

if TYPE_CHECKING:
    from yoloe_cache.labelling.labelled import AnyDetector, Labelled
    from yoloe_cache.media.frames import Fault
    from yoloe_cache.media.pictures import Picture


@dataclass(frozen=True)
class Request:
    detector: DetectorOptions
    classes: Classes | None
    embeddings: Path | None
    template: str | None
    settings: dict[str, Any]  # As `Detector.detect` takes them.
    clip: Clip
    track: bool
    image_budget: Budget | None  # None unless images are cached.
    default_encoder: str | None = None  # Its name, if it is used. Only a loaded model can tell.

    @cached_property
    def provenance(self) -> dict[str, Any]:
        """All that decides the detections, found without loading the model."""
        digests, options = Digests(self.detector.cache), self.detector
        model = weights.locate_checkpoint(options.model) or user_path(options.model).absolute()

        def shown(prompt: Any) -> Any:
            if isinstance(prompt, str):
                return prompt
            image, boxes = Path(prompt["image"]), json.loads(json.dumps(prompt["boxes"], default=list))
            return {"image": image.name, "digest": _digest(image, digests), "boxes": boxes}

        own = self.classes.thresholds if self.classes else {}
        facts = {
            "model": Path(options.model).name or model.name,
            "weights": _digest(model, digests),
            "prompts": self.classes and {name: list(map(shown, one)) for name, one in self.classes.items()},
            "template": self.template,
            "embeddings": self.embeddings and _npz_digest(self.embeddings),
            "encoder": self._encoder_digest(model, digests),
            "default_encoder": self.default_encoder,
            **self.settings,
            "class_conf": {**own, **self.settings.get("class_conf", {})},
            "no_nms": options.no_nms or None,
            "track": self.track or None,
            **({} if self.clip == WHOLE else asdict(self.clip)),
        }
        # Through JSON, so that it is plain data, and equal to what the journal gives back.
        plain: dict[str, Any] = json.loads(json.dumps({k: v for k, v in facts.items() if v is not None}))
        return plain

    def _encoder_digest(self, model: Path, digests: Digests) -> str | None:
        if given := self.detector.encoder:
            return _digest(user_path(given), digests) or given
        if not self.default_encoder:
            return None
        default = DefaultEncoder(self.default_encoder, resolve_location(self.detector.cache), digests)
        known = default.present([model.absolute().parent]) or default.remembered()
        return known.digest if known else None

    @property
    def key(self) -> str:
        """A model's content counts, not its name."""
        facts = self.provenance | {"model": "weights" in self.provenance or self.detector.model}
        ids = dict(zip(self.classes, self.classes.ids, strict=True)) if self.classes else None
        return make_key(json.dumps([facts, ids], sort_keys=True))


def _digest(path: Path, digests: Digests) -> str | None:
    if path.is_dir():
        files = sorted(file for file in path.rglob("*") if file.is_file() and not file.name.startswith("."))
        return make_key(*map(digests.of_file, files))
    return digests.of_file(path) if path.is_file() else None


def _npz_digest(file: Path) -> str:
    saved = npz.load_prompt_embeddings(file)
    return make_key(json.dumps([list(saved.names), saved.merged]), saved.embeddings.tobytes())


class Labeller:
    """A request with its model loaded and its classes looked up."""

    def __init__(self, request: Request) -> None:
        from PIL import Image

        from yoloe_cache.detection.detector import NoClassesError
        from yoloe_cache.detection.settings import Settings, TooManyObjectsWarning

        Image.MAX_IMAGE_PIXELS = None  # We have a limit of our own, with a clearer message.
        warnings.simplefilter("ignore", TooManyObjectsWarning)  # The report names the file.
        self._request, budget = request, request.image_budget
        images = {"cache_images": True, "image_budget": budget} if budget else {}
        self.model: AnyDetector = request.detector.load(request.track, **images)
        wanted, start = request.classes or request.embeddings, time.perf_counter()
        try:
            self.vocabulary = self.model.vocabulary(wanted, request.template, request.settings["imgsz"])
        except NoClassesError as error:
            raise click.UsageError(
                "Say what to look for, with --classes, --classes-file or --embeddings."
            ) from error
        self._settings = Settings(**request.settings)
        self._settings.rules(self.vocabulary)  # Refuses a threshold for an unknown class.
        self._lookups = (
            lookup_summary(self.model.cache, start) if wanted else "The model's own classes were used."
        )

    @property
    def default_encoder(self) -> str | None:
        """The name of the checkpoint's encoder, if it made the classes. An export holds its own digest."""
        from yoloe_cache.detection.detector import Detector, model_of

        request = self._request
        has_texts = any(isinstance(one, str) for some in (request.classes or {}).values() for one in some)
        if request.detector.encoder or not has_texts:
            return None
        if not isinstance(self.model, Detector):
            return self.model.encoder_name
        model = model_of(self.model)
        return None if model.path.is_dir() else model.head.encoder

    def _read(self, path: str) -> "Picture":
        """An image with too many tiles is refused here, where that skips it and doesn't end the job."""
        from yoloe_cache.detection.tiling import tile_grid

        picture, settings = self.model.read(path), self._settings
        if settings.tile:
            tile_grid(picture.shape, settings.tile, settings.overlap)
        return picture

    def label(self, sources: list[Source], masks: bool) -> Generator["Labelled | Fault", None, None]:
        from yoloe_cache.labelling.labelled import label
        from yoloe_cache.media.frames import Fault, read_frames

        model, request = self.model, self._request
        cache, is_checked = model.image_cache, False
        frames = read_frames(sources, self._read, request.clip)
        for outcome in label(model, frames, self.vocabulary, request.settings | {"masks": masks}):
            if cache and not is_checked and not isinstance(outcome, Fault) and outcome.frame.number is None:
                cache.warn_unless_it_holds(sum(not source.is_video for source in sources))
                is_checked = True
            yield outcome
        if cache:
            cache.flush()

    def summary(self, with_images: bool) -> str:
        if not (with_images and self.model.image_cache):
            return self._lookups
        stats = self.model.image_cache.stats
        return f"{self._lookups} Image cache: {stats.hits:,} hits, {stats.misses:,} misses."
