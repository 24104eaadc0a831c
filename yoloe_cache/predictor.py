"""Ultralytics' predictors, leaving the process's thread count alone."""

from typing import Any

import torch
from ultralytics.models.yolo.detect import DetectionPredictor
from ultralytics.models.yolo.segment import SegmentationPredictor


class Predictor(DetectionPredictor):  # type: ignore[misc]
    def setup_model(self, *args: Any, **kwargs: Any) -> None:
        threads = torch.get_num_threads()
        try:
            super().setup_model(*args, **kwargs)
        finally:
            torch.set_num_threads(threads)


class MaskPredictor(Predictor, SegmentationPredictor):  # type: ignore[misc]
    pass
