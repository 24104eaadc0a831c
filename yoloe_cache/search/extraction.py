"""From sources to each frame's objects: the part of indexing that runs the network, here or on a cluster."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, fields
from itertools import chain, pairwise
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from yoloe_cache.detection.detector import IMAGES_AHEAD, Detector
from yoloe_cache.detection.settings import Settings
from yoloe_cache.detection.tiling import is_large, is_sliver, tile_grid
from yoloe_cache.media.changes import digest_of, state_of
from yoloe_cache.media.frames import Fault, Frame, read_frames, read_in_parallel
from yoloe_cache.media.kinds import Clip
from yoloe_cache.media.letterbox import Size, input_size
from yoloe_cache.media.pictures import PIXELS_VERSION, Picture
from yoloe_cache.media.sources import Source, absolute
from yoloe_cache.media.streams import batches, read_ahead
from yoloe_cache.network.backbone import Features
from yoloe_cache.search.objects import ObjectChooser, Objects
from yoloe_cache.search.segments import FrameRun

MAX_OBJECTS = 4096


def check_count(name: str, value: object) -> None:
    if not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} is a whole number from 1 up, not {value!r}.")


@dataclass(frozen=True)
class Recipe:
    """These settings, with the weights, decide which of an image's objects are kept."""

    objects: int = 64  # What stored settings mean by leaving it out. A new index takes its family's count.
    classes: str = ""  # A digest of those that the user named.
    imgsz: int | None = None
    tile: int | None = None
    overlap: float = Settings.overlap
    stride: int = 1
    start: float = 0.0
    end: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.objects, Integral) or not 1 <= self.objects <= MAX_OBJECTS:
            raise ValueError(f"objects is a whole number from 1 to {MAX_OBJECTS:,}, not {self.objects!r}.")
        check_count("stride", self.stride)
        Settings(**self.views)
        if self.imgsz is not None:
            input_size(self.imgsz, 1)
        Clip(self.stride, self.start, self.end)
        for name, value in vars(self).items():  # As JSON gives it back, or a tuple would count as a change.
            object.__setattr__(self, name, np.asarray(value).tolist())

    @classmethod
    def remembered(cls, settings: dict[str, Any]) -> "Recipe":
        """Read a manifest's settings, without any that a later release has added."""
        names = {field.name for field in fields(cls)}
        return cls(**{name: value for name, value in settings.items() if name in names})

    @property
    def views(self) -> dict[str, Any]:
        """Return the settings with which `Detector.detect` sees a picture as the index did."""
        return {"imgsz": self.imgsz, "tile": self.tile, "overlap": self.overlap}

    def grid(self, shape: Size) -> NDArray[np.int64]:
        return tile_grid(shape, self.tile or max(shape), self.overlap)

    def stored(self, is_video: bool) -> dict[str, Any]:
        """Return the settings without the defaults, and without what can't matter to that kind of source."""
        ignored = () if is_video else ("stride", "start", "end")
        chosen = asdict(self).items()
        return {
            name: value for name, value in chosen if value != getattr(Recipe, name) and name not in ignored
        }


class Extracted(NamedTuple):
    entry: FrameRun  # Of this frame alone.
    number: int | None
    objects: Objects


class _Read(NamedTuple):
    entry: FrameRun
    frame: Frame
    grid: NDArray[np.int64]  # Its tiles, if it has several.

    @property
    def nbytes(self) -> int:
        return self.frame.nbytes


class Extractor:
    def __init__(self, detector: Detector, chooser: ObjectChooser, recipe: Recipe) -> None:
        self._detector, self._chooser, self._recipe = detector, chooser, recipe
        self._model, self._backbone = detector.model, detector.model.backbone
        self._size = self._model.head.input_size(recipe.imgsz)

    def __call__(self, sources: list[Source]) -> Generator[Extracted | Fault, None, None]:
        size = self._model.batch_size(self._size)
        with closing(read_ahead(read_in_parallel(self._read, sources), IMAGES_AHEAD * size)) as read:
            for batch in batches(read, size):
                yield from (result for result in batch if isinstance(result, Fault))
                frames = [result for result in batch if isinstance(result, _Read)]
                wholes = self._objects(read.frame.picture for read in frames)
                for (entry, frame, grid), whole in zip(frames, wholes, strict=True):
                    objects = self._with_tiles(whole, frame.picture, grid) if len(grid) > 1 else whole
                    yield Extracted(entry, frame.number, objects)

    def _read(self, source: Source) -> Iterator[_Read | Fault]:
        recipe, path = self._recipe, source.path
        try:
            # Before the pixels, so that a file that changes meanwhile counts as changed.
            size, state = Path(path).stat().st_size, state_of(path) or ""
            digest = (digest_of(path) or "") if source.is_video else ""
            frames = read_frames([source], self._detector.read, Clip(recipe.stride, recipe.start, recipe.end))
            for offset, (frame, following) in enumerate(pairwise(chain(frames, [None]))):
                if isinstance(frame, Frame):
                    if (data := frame.picture.file_bytes) is not None:  # The very bytes that were decoded.
                        size, digest = len(data), blake3(data).hexdigest()
                    elif (not offset or not following) and state_of(path) != state:
                        yield Fault(source, "it changed while it was being read")
                        return
                    facts = absolute(path), size, state, digest, recipe.stored(source.is_video)
                    seconds = [] if frame.seconds is None else [frame.seconds]
                    entry = FrameRun(*facts, offset, not following, 0, 1, seconds, PIXELS_VERSION)
                    yield _Read(entry, frame, recipe.grid(frame.picture.shape))
                elif frame:
                    yield frame
        except OSError as error:
            yield Fault(source, error.strerror or str(error))
        except ValueError as error:  # It has too many tiles.
            yield Fault(source, str(error))

    def _objects(self, pictures: Iterable[Picture]) -> Iterator[Objects]:
        for batch in batches(pictures, self._model.batch_size(self._size)):
            for picture, features in zip(batch, self._features(batch), strict=True):
                yield self._chooser(self._model, features, picture.shape)

    def _features(self, pictures: list[Picture]) -> list[Features]:
        if self._detector.image_cache:
            return [next(self._detector.features(picture, imgsz=self._size)).features for picture in pictures]
        images = [self._model.resized(picture.pixels, self._size) for picture in pictures]
        return self._backbone.features(images)

    def _with_tiles(self, whole: Objects, picture: Picture, grid: NDArray[np.int64]) -> Objects:
        parts = [whole.take(is_large(whole.boxes, self._recipe.tile or 0, self._recipe.overlap))]
        for number, objects in enumerate(self._objects(picture.crop(*tile) for tile in grid.tolist())):
            boxes = objects.boxes + np.tile(grid[number, :2], 2).astype(np.float32)
            parts.append(objects._replace(boxes=boxes).take(~is_sliver(boxes, number, grid)))
        return Objects.join(parts, picture.shape)
