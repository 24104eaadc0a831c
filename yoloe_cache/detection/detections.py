"""`Detections`: what a detector found in one image."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from yoloe_cache.detection.masks import Mask
from yoloe_cache.media.letterbox import Size

if TYPE_CHECKING:
    import supervision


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
    """

    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    class_ids: NDArray[np.int64]
    names: NDArray[np.object_]
    image_shape: Size
    mask_crops: list[Mask] | None = field(default=None, repr=False)
    track_ids: NDArray[np.int64] | None = None
    is_truncated: bool = False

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
