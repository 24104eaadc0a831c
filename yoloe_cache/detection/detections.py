"""`Detections`: what a detector found in one image."""

import base64
import html
import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from yoloe_cache.detection.masks import Mask
from yoloe_cache.media.letterbox import Size
from yoloe_cache.media.pictures import Picture, Pixels

if TYPE_CHECKING:
    import supervision
    from PIL.Image import Image

SHOWN_ROWS, SHOWN_SIDE = 20, 640  # In a notebook.


@dataclass(frozen=True, eq=False)
class Detections:
    """A row for each object, best first. Index it as you would an array: `found[found.scores > 0.5]`.

    Attributes:
        boxes: (objects, 4): left, top, right and bottom, in pixels of the upright image.
        scores: From 0 to 1.
        class_ids: The class's place in the list, or the id that a class file gives it.
        names: The class's name.
        image_shape: Height and width.
        mask_crops: Each mask's part inside its box, which takes far less memory than `masks`.
        track_ids: In a tracked video, the same for one object in every frame.
        is_truncated: Whether there were more objects than `max_det`.
        path: The image's file, if `detect` was given one. The pixels are not kept.
    """

    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    class_ids: NDArray[np.int64]
    names: NDArray[np.object_]
    image_shape: Size
    mask_crops: list[Mask] | None = field(default=None, repr=False)
    track_ids: NDArray[np.int64] | None = None
    is_truncated: bool = False
    path: str | None = field(default=None, repr=False)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Concatenate several results for one image."""
        columns = (
            [getattr(part, name) for part in parts] for name in ("boxes", "scores", "class_ids", "names")
        )
        boxes, scores, class_ids, names = map(np.concatenate, columns)
        has_masks = parts[0].mask_crops is not None
        crops = [crop for part in parts for crop in part.mask_crops or ()] if has_masks else None
        is_truncated = any(part.is_truncated for part in parts)
        return cls(boxes, scores, class_ids, names, parts[0].image_shape, crops, None, is_truncated)

    def limited(self, count: int | None) -> Self:
        """Keep the first `count` rows, and mark the result as truncated if there were more."""
        return self if count is None or len(self) <= count else replace(self[:count], is_truncated=True)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: Any) -> Self:
        rows = np.atleast_1d(np.arange(len(self))[index])
        return replace(
            self,
            boxes=self.boxes[rows],
            scores=self.scores[rows],
            class_ids=self.class_ids[rows],
            names=self.names[rows],
            mask_crops=None if self.mask_crops is None else [self.mask_crops[row] for row in rows],
            track_ids=None if self.track_ids is None else self.track_ids[rows],
        )

    @cached_property
    def masks(self) -> NDArray[np.bool_] | None:
        """Whole masks as (objects, height, width), or None if they weren't asked for."""
        if self.mask_crops is None:
            return None
        masks = np.zeros((len(self), *self.image_shape), bool)
        for whole, crop in zip(masks, self.mask_crops, strict=True):
            whole[crop.region] = crop.pixels
        return masks

    def to_rows(self) -> list[dict[str, Any]]:
        """Return a dict of plain values for each object, as `detect --json` prints it."""
        return [as_row(*values) for values in self.plain_values()]

    def plain_values(self) -> list[tuple[str, int, float, list[float], int | None]]:
        """Return each object's name, class id, score, box and track id."""
        tracks = [None] * len(self) if self.track_ids is None else self.track_ids.tolist()
        columns = self.names, self.class_ids, self.scores, self.boxes
        return list(zip(*(column.tolist() for column in columns), tracks, strict=True))

    def draw(self, image: Any = None) -> "Image":
        """Return a PIL image with the boxes, names and masks. By default the file at `path` is read again."""
        from PIL import Image

        if image is None and self.path is None:
            raise ValueError("These objects were not found in a file, so give the image: found.draw(image).")
        return Image.fromarray(
            self.drawn_on(Picture(self.path if image is None else image).pixels)[..., ::-1]
        )

    def drawn_on(self, pixels: Pixels) -> Pixels:
        """Draw on a copy of a BGR array, as a camera loop has it."""
        from yoloe_cache.detection.drawing import Mark, drawn  # Its fonts' libraries are slow to import.

        if pixels.shape[:2] != tuple(self.image_shape):
            sizes = (f"{shape[1]:,} x {shape[0]:,}" for shape in (self.image_shape, pixels.shape))
            raise ValueError("These objects were found in an image of {} pixels, not {}.".format(*sizes))
        masks = zip(self.mask_crops or (), self.class_ids.tolist(), strict=False)
        return drawn(pixels, [Mark(*values) for values in self.plain_values()], masks)

    def _repr_html_(self) -> str:
        rows = [
            f"<tr><td>{html.escape(name)}<td>{score:.2f}<td>{', '.join(f'{side:.0f}' for side in box)}"
            for name, _, score, box, _ in self[:SHOWN_ROWS].plain_values()
        ]
        table = f"<table><tr><th>Name<th>Score<th>Box{''.join(rows)}</table>" if rows else ""
        return html_figure(self.draw, f"Objects: {len(self):,}", SHOWN_SIDE) + table

    def to_supervision(self) -> "supervision.Detections":
        """Return a copy for supervision's annotators, zones and trackers. It needs that package."""
        import supervision

        return supervision.Detections(
            xyxy=self.boxes.copy(),
            mask=replace(self).masks,  # Not the array that this object keeps.
            confidence=self.scores.copy(),
            class_id=self.class_ids.copy(),
            tracker_id=None if self.track_ids is None else self.track_ids.copy(),
            data={"class_name": self.names.astype(str)},
        )


def as_row(name: str, class_id: int, score: float, box: list[float], track: int | None) -> dict[str, Any]:
    tracked = {} if track is None else {"id": track}
    return {"name": name, "class": class_id, "confidence": score, "box": box, **tracked}


def html_figure(draw: Callable[[], "Image"], caption: str, side: int) -> str:
    """Show a drawing in a notebook, or its caption alone if the picture can't be had."""
    picture = ""
    with suppress(ValueError, OSError):
        image, jpeg = draw(), io.BytesIO()
        image.thumbnail((side, side))
        image.save(jpeg, "JPEG", quality=85)
        picture = f'<img src="data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}">'
    text = html.escape(caption).encode(errors="replace").decode()  # A file's name may not be Unicode.
    style = f"display: inline-block; vertical-align: top; margin: 4px; max-width: {side}px"
    return f'<figure style="{style}">{picture}<figcaption>{text}</figcaption></figure>'
