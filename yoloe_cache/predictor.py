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
        # On the CPU, warming up only imports torchvision, which takes as long as importing torch.
        self.done_warmup = self.device.type == "cpu" and self.model.format == "pt"


class MaskPredictor(Predictor, SegmentationPredictor):  # type: ignore[misc]
    pass
