"""A GPU's code paths, on a CPU."""

from yoloe_cache import Detector


def on_a_stand_in(model, **options):
    """A `Detector` whose backbone takes batches and keeps tensors, as it does on a GPU."""
    detector = Detector(model, "torch", device="cpu", **options)
    detector.model.backbone.on_device, detector.model.backbone.batch_size = True, 4
    return detector
