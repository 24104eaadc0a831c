"""Running the detector over frames, and what writers get from it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from yoloe_cache.labelling.frames import Fault, Frame
from yoloe_cache.model import CachedYOLOE

GPU_BATCH = 8  # On a CPU, a batch is no faster.


class Detection(NamedTuple):
    name: str
    id: int
    confidence: float
    box: list[float]
    track: int | None


@dataclass(frozen=True)
class Labelled:
    frame: Frame
    detections: list[Detection]
    result: Any  # Ultralytics' `Results`.

    @property
    def size(self) -> tuple[int, int]:
        return self.frame.image.shape[1], self.frame.image.shape[0]

    def polygons(self) -> list[NDArray[Any]]:
        """An outline in pixels for each detection. A mask of a pixel or two gets its box."""
        outlines: list[Any] = self.result.masks.xy if self.result.masks else [()] * len(self.detections)
        return [
            outline if len(outline) >= 3 else np.array(one.box)[[[0, 1], [2, 1], [2, 3], [0, 3]]]
            for one, outline in zip(self.detections, outlines, strict=True)
        ]


def label(
    model: CachedYOLOE,
    frames: Iterable[Frame | Fault],
    ids: Sequence[int],
    track: bool,
    settings: dict[str, Any],
) -> Iterator[Labelled | Fault]:
    """In the order of the frames. `ids` has the user's number for each of the model's classes."""
    cache_images, settings = model.cache_images, {**settings, "verbose": False}

    def run(batch: list[Frame]) -> Iterator[Labelled]:
        images, number = [frame.image for frame in batch], batch[0].number
        model.cache_images = cache_images and number is None
        if track and number is not None:
            results = model.track(images, persist=number > 0, **settings)
        else:
            results = model.predict(images, **settings)
        for frame, result in zip(batch, results, strict=True):
            detections = [
                Detection(result.names[int(row[-1])], ids[int(row[-1])], row[-2], row[:4], _track_of(row))
                for row in result.boxes.data.tolist()
            ]
            yield Labelled(frame, detections, result)

    batch: list[Frame] = []
    for frame in frames:
        if batch and (isinstance(frame, Fault) or not _are_alike(frame, batch[0])):
            yield from run(batch)
            batch = []
        if isinstance(frame, Fault):
            yield frame
            continue
        batch.append(frame)
        is_on_gpu = model.predictor is not None and model.predictor.device.type != "cpu"
        if len(batch) >= (GPU_BATCH if is_on_gpu and not track else 1):
            yield from run(batch)
            batch = []
    if batch:
        yield from run(batch)


def _are_alike(one: Frame, other: Frame) -> bool:
    """Images of different shapes would be padded differently than alone, and get other boxes."""
    return one.image.shape == other.image.shape and (one.number is None) == (other.number is None)


def _track_of(row: list[float]) -> int | None:
    return int(row[4]) if len(row) == 7 else None
