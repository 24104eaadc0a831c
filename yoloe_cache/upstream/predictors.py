"""Setting up, copying and steering Ultralytics' predictors."""

import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from ultralytics.models.yolo.yoloe import YOLOEVPDetectPredictor
from ultralytics.utils.checks import check_imgsz
from ultralytics.utils.ops import convert_torch2numpy_batch, process_mask_native

from yoloe_cache.runtimes.precision import full_precision
from yoloe_cache.upstream import YOLOE, Network, keeping_thread_count
from yoloe_cache.upstream.networks import head_of

_TRACKING_STATE = (
    "trackers",
    "vid_path",
    "_hook",
    "_feats",
    "postprocess",
    "_orig_postprocess",
    "_raw_preds",
)


def prepare(
    model: YOLOE, predictor: Any, source: Any, stream: bool, **settings: Any
) -> tuple[Any, Iterator[Any]]:
    """Have Ultralytics configure the predictor, or build one. Returns it, and results yet to be computed."""
    stand_in = object.__new__(type(model))
    vars(stand_in).update(vars(model), predictor=predictor)
    results = YOLOE.predict(stand_in, source, True, **settings)
    stand_in.predictor.stream = stream  # It decides whether a long video gets a warning.
    return stand_in.predictor, results


def stop_usage_reports(model: YOLOE) -> None:
    """Keep this one model's predictions out of Ultralytics' analytics.

    Each new predictor adds the callback that reports, so it is taken out again as each prediction starts.
    """
    model.add_callback("on_predict_start", lambda predictor: predictor.callbacks["on_predict_end"].clear())


def parsed_imgsz(imgsz: Any) -> Any:
    """Parse a size such as "640" or "[480, 640]", which Ultralytics also takes."""
    return check_imgsz(imgsz) if isinstance(imgsz, str) else imgsz


def clone(predictor: Any) -> Any:
    """Return a predictor on the same network, with no tracks."""
    other = copy.copy(predictor)
    for name in _TRACKING_STATE:
        vars(other).pop(name, None)
    other._lock = threading.Lock()
    return other


def is_streaming(predictor: Any) -> bool:
    return bool(predictor._lock.locked())


def network_of(predictor: Any) -> Network:
    """Return the predictor's own fused copy of the network."""
    return predictor.model.model


def is_without_nms(predictor: Any) -> bool:
    return bool(predictor.model.end2end)


def skip_needless_warmup(predictor: Any, is_split: bool) -> None:
    """On the CPU, warming up only imports torchvision, which takes as long as importing torch."""
    predictor.done_warmup = is_split or (predictor.device.type == "cpu" and predictor.model.format == "pt")


def still_image_count(predictor: Any) -> int | None:
    """Count the source's images, or return None if it isn't files."""
    return getattr(predictor.dataset, "ni", None)


def bgr_images(batch: Any) -> Any:
    """Return a batch as BGR arrays. A tensor source is RGB."""
    return batch if isinstance(batch, list) else convert_torch2numpy_batch(batch)[..., ::-1]


def whole_masks(prototypes: Tensor, coefficients: Tensor, boxes: Tensor, shape: Sequence[int]) -> Tensor:
    """Compute masks as Ultralytics does, from prototypes that have their channels first."""
    masks: Tensor = process_mask_native(prototypes, coefficients, boxes, shape)
    return masks


def attach_features(predictor: Any, result: Any, pyramid: Sequence[Any], anchors: NDArray[Any]) -> None:
    """Give a result the features that a tracker's re-identification compares."""
    (result.feats,) = predictor.get_obj_feats(pyramid, [torch.from_numpy(anchors)])


def apply_head_limits(predictor: Any) -> None:
    if predictor.model.format == "pt" and predictor.model.end2end:
        limits = {"max_det": max(predictor.args.max_det, 300), "agnostic_nms": predictor.args.agnostic_nms}
        predictor.model.model.set_head_attr(**limits)


def tracker_wants_features(predictor: Any) -> bool:
    """Re-identification hooks the head's forward, which the split network doesn't call."""
    hook = getattr(predictor, "_hook", None) if predictor.args.mode == "track" else None
    return hook is not None and hook.id in head_of(predictor.model.model)._forward_pre_hooks


def relabel_tracks(predictor: Any, labels: Sequence[str]) -> None:
    """Tracks follow their label to its new number, and end if it is gone."""
    for tracker in getattr(predictor, "trackers", ()):
        former, tracker.labels = getattr(tracker, "labels", labels), labels
        if former is labels or former == labels:
            continue
        numbers = {label: number for number, label in reversed(list(enumerate(labels)))}
        for tracks in (tracker.tracked_stracks, tracker.lost_stracks):
            tracks[:] = [track for track in tracks if former[int(track.cls)] in numbers]
            for track in tracks:
                track.cls = numbers[former[int(track.cls)]]


def box_embedder(network: Network, size: list[int]) -> Callable[[NDArray[Any], NDArray[Any]], NDArray[Any]]:
    """Return a function that embeds boxes of one class, as `refer_image` does."""
    device = next(network.parameters()).device
    predictor = YOLOEVPDetectPredictor(overrides={"imgsz": size, "device": device, "rect": False, "batch": 1})
    with keeping_thread_count():
        predictor.setup_model(network, verbose=False)

    def embed(image: NDArray[Any], boxes: NDArray[Any]) -> NDArray[Any]:
        predictor.set_prompts({"bboxes": boxes, "cls": [0] * len(boxes)})
        with torch.inference_mode(), full_precision(device.type):
            vector: NDArray[Any] = predictor.get_vpe(image)[0, 0].cpu().numpy()
        return vector

    return embed
