"""Validating a model that has masks on a data set that has only boxes."""

from typing import Any

from ultralytics.models.yolo.yoloe import YOLOEDetectValidator


def is_about_missing_masks(error: ValueError) -> bool:
    return str(error).startswith("Segment dataset requires equal numbers of boxes and segments")


class BoxValidator(YOLOEDetectValidator):  # type: ignore[misc]
    """Scores the boxes of a segmentation model."""

    def postprocess(self, preds: Any) -> Any:
        rows = preds[0][0] if isinstance(preds[0], tuple | list) else preds[0]
        # Mask coefficients follow the scores, and NMS would take them for more classes.
        return super().postprocess(rows[..., :6] if self.end2end else rows[:, : 4 + self.nc])
