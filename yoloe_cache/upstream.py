"""Every use of Ultralytics beyond its documented interface. test_upstream.py fails when one of them moves."""

import copy
import inspect
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

# Importing Ultralytics sets this to 1. torch, imported above, has read it already; children would inherit it.
_threads_were_set = bool(os.environ.get("OMP_NUM_THREADS"))
from ultralytics import YOLOE  # noqa: E402
from ultralytics.data.loaders import LoadPilAndNumpy  # noqa: E402
from ultralytics.models.yolo.yoloe import YOLOEVPDetectPredictor  # noqa: E402
from ultralytics.models.yolo.yoloe.train import YOLOETrainerFromScratch  # noqa: E402
from ultralytics.nn.autobackend import check_class_names  # noqa: E402
from ultralytics.nn.modules.block import Proto26  # noqa: E402
from ultralytics.nn.tasks import YOLOEModel  # noqa: E402
from ultralytics.utils import LOGGER, SETTINGS, checks, downloads, env_bool, ops  # noqa: E402
from ultralytics.utils.patches import imread  # noqa: E402
from ultralytics.utils.tal import make_anchors  # noqa: E402
from ultralytics.utils.torch_utils import attempt_compile, unwrap_model  # noqa: E402

if not _threads_were_set:
    os.environ.pop("OMP_NUM_THREADS", None)
# Nothing is installed at run time, unless the user has asked for that.
checks.AUTOINSTALL = env_bool("YOLO_AUTOINSTALL", False)

__all__ = ["LOGGER", "YOLOE", "imread"]

Network = Any  # A YOLOEModel: the torch module inside a YOLOE.
RawEmbeddings = Callable[[Network, Sequence[str]], Tensor]

ENCODER_FILES = {"mobileclip": "mobileclip_blt.ts", "mobileclip2": "mobileclip2_b.ts"}


def is_offline() -> bool:
    return bool(env_bool("YOLO_OFFLINE"))


def weights_dir() -> Path:
    return Path(SETTINGS["weights_dir"]).absolute()


def release_url() -> str:
    release = inspect.signature(downloads.attempt_download_asset).parameters["release"].default
    return f"https://github.com/{downloads.GITHUB_ASSETS_REPO}/releases/download/{release}"


def is_published_checkpoint(name: str) -> bool:
    return name.startswith("yoloe") and name in downloads.GITHUB_ASSETS_NAMES


def is_network(model: object) -> bool:
    return isinstance(model, YOLOEModel)


def head_of(network: Network) -> Any:
    return network.model[-1]


def contrastive_heads(network: Network) -> list[nn.ModuleList]:
    """For each branch, the modules that compare each level's features with the embeddings."""
    return [heads for name in ("cv4", "one2one_cv4") if (heads := getattr(head_of(network), name, None))]


def names_of(network: Network) -> list[str]:
    return list(check_class_names(network.names).values())


def encoder_name(network: Network) -> str:
    return str(getattr(network, "text_model", "mobileclip:blt"))


def is_mask_weight(name: str) -> bool:
    return any(part in ("proto", "cv5", "one2one_cv5") for part in name.split(".")[2:3])


def why_classes_are_fixed(network: Network) -> str | None:
    if hasattr(head_of(network), "lrpc"):
        return "it is prompt-free"
    if head_of(network).is_fused:
        return "they are fused into its weights, as fine-tuning and get_vocab do"
    return None


def has_classes(model: YOLOE) -> bool:
    """Whether there is anything to look for: prompts, set or saved with the model, or fixed classes."""
    network = model.model
    return not is_network(network) or hasattr(network, "pe") or bool(why_classes_are_fixed(network))


def npz_model_name(model: YOLOE) -> str:
    """What Ultralytics writes into an NPZ file, and expects to find there."""
    return str(model._prompt_embedding_model())


def renamed_class(names: list[str]) -> tuple[str, str] | None:
    """Ultralytics swaps ImageNet ids for words, if the list starts with one. This is the first it would."""
    if not names[0].startswith("n0"):
        return None
    pairs = zip(names, check_class_names(names).values(), strict=True)
    return next(((name, word) for name, word in pairs if name != word), None)


def finishing_weights(network: Network) -> list[Tensor]:
    return list(head_of(network).reprta.parameters())


def finish_embeddings(network: Network, raw: Tensor, without_reprta: bool = False) -> Tensor:
    """What `get_text_pe` makes of the encoder's vectors, as (1, classes, dimensions)."""
    raw = raw[None].to(next(network.parameters()))
    with torch.no_grad():
        return raw if without_reprta else torch.as_tensor(head_of(network).get_tpe(raw))


_raw_embeddings: ContextVar[RawEmbeddings | None] = ContextVar("raw_embeddings", default=None)
_stock_get_text_pe = YOLOEModel.get_text_pe


def _get_text_pe(
    self: Network,
    text: Sequence[str],
    batch: int = 80,
    cache_clip_model: bool = False,
    without_reprta: bool = False,
) -> Any:
    if raw_embeddings := _raw_embeddings.get():
        return finish_embeddings(self, raw_embeddings(self, text), without_reprta)
    return _stock_get_text_pe(self, text, batch, cache_clip_model, without_reprta)


# Trainers and validators build and copy networks of their own, and checkpoints pickle them. So the hook is
# on the class rather than on a network, and does nothing outside `embedding_with`.
YOLOEModel.get_text_pe = _get_text_pe

_stock_generate_text_embeddings = YOLOETrainerFromScratch.generate_text_embeddings


def _generate_text_embeddings(self: Any, texts: list[str], batch: int, cache_dir: Path) -> Any:
    # Stock keeps these in the dataset's folder under the encoder's name, where other weights would get them.
    if _raw_embeddings.get():
        vectors = unwrap_model(self.model).get_text_pe(texts, without_reprta=True)
        return dict(zip(texts, vectors[0], strict=True))
    return _stock_generate_text_embeddings(self, texts, batch, cache_dir)


YOLOETrainerFromScratch.generate_text_embeddings = _generate_text_embeddings


_stock_init = YOLOE.__init__


@wraps(_stock_init)
def _init(self: YOLOE, model: Any = "yoloe-11s-seg.pt", *args: Any, **kwargs: Any) -> None:
    _stock_init(self, model, *args, **kwargs)
    if type(self) is YOLOE:
        self.__class__ = vars(self).get("_own_class", YOLOE)


# Solutions call `YOLO(model)`, which wraps a model in a plain YOLOE with the very same attributes.
YOLOE.__init__ = _init


@contextmanager
def embedding_with(raw_embeddings: RawEmbeddings) -> Iterator[None]:
    """Within the block, and in this thread only, every network gets its text vectors from the function."""
    token = _raw_embeddings.set(raw_embeddings)
    try:
        yield
    finally:
        _raw_embeddings.reset(token)


class Parts:
    """The pieces of a fused network that prediction uses, from the branch that survived fusing."""

    def __init__(self, network: Network, compile_mode: bool | str) -> None:
        self._network, self._head = network, head_of(network)
        branch = self._head.one2one if self._head.end2end else self._head.one2many
        self.box_branches = branch["box_head"]
        self.class_branches = [layers[:-1] for layers in branch["cls_head"]]
        self.mask_branches = branch.get("mask_head")
        self._last_layers = [
            (c[-1], h) for c, h in zip(branch["cls_head"], branch["contrastive_head"], strict=True)
        ]
        self._weight = next(network.parameters())
        self.pyramid = self._pyramid
        if compile_mode:
            self.pyramid = attempt_compile(_Function(self._pyramid), self._weight.device, mode=compile_mode)

    def _pyramid(self, x: Any) -> list[Tensor]:
        outputs: list[Any] = []
        for layer in self._network.model:
            if layer.f != -1:
                x = (
                    outputs[layer.f]
                    if isinstance(layer.f, int)
                    else [x if i == -1 else outputs[i] for i in layer.f]
                )
            if layer is not self._head:
                x = layer(x)
                outputs.append(x if layer.i in self._network.save else None)
        return list(x)

    def anchors(self, shapes: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        maps = [self._weight.new_empty(0, 0, *shape) for shape in shapes]
        points, strides = make_anchors(maps, self._head.stride, 0.5)
        return points.T[None], strides.T

    def corners(self, sides: Tensor, anchors: tuple[Tensor, Tensor]) -> Tensor:
        """(images, anchors, 4), from the box branches' outputs."""
        boxes = (self._head.decode_bboxes(self._head.dfl(sides), anchors[0]) * anchors[1]).mT.float()
        return torch.as_tensor(boxes if self._head.end2end else ops.xywh2xyxy(boxes)).contiguous()

    def prototypes(self, pyramid: list[Tensor]) -> Tensor:
        proto = self._head.proto
        return torch.as_tensor(proto(pyramid if isinstance(proto, Proto26) else pyramid[0]))

    def projections(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """For each level, W, b and c such that a logit is embedding @ (W @ features + b) + c."""
        folded = []
        for conv, contrast in self._last_layers:
            norm, scale = contrast.norm, contrast.logit_scale.float().exp()
            gain = scale * norm.weight.float() / (norm.running_var.float() + norm.eps).sqrt()
            bias = (conv.bias.float() - norm.running_mean) * gain + scale * norm.bias
            folded.append((conv.weight.flatten(1) * gain[:, None], bias, contrast.bias.float()))
        return folded


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], list[Tensor]]) -> None:
        super().__init__()
        self.forward = function


@contextmanager
def keeping_thread_count() -> Iterator[None]:
    """Setting up a predictor changes torch's, for the whole process."""
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def start_prediction(
    model: YOLOE, predictor: Any, source: Any, stream: bool, **settings: Any
) -> tuple[Any, Any]:
    """Have Ultralytics configure the predictor, or build one. Returns it, and results yet to be computed."""
    stand_in = object.__new__(type(model))
    vars(stand_in).update(vars(model), predictor=predictor)
    results = YOLOE.predict(stand_in, source, True, **settings)
    stand_in.predictor.stream = stream  # It decides whether a long video gets a warning.
    return stand_in.predictor, results


def twin_of(predictor: Any) -> Any:
    """A predictor on the same network, with no call and no tracks."""
    twin = copy.copy(predictor)
    for name in ("trackers", "vid_path", "_hook", "_feats", "postprocess", "_orig_postprocess", "_raw_preds"):
        vars(twin).pop(name, None)
    twin._lock = threading.Lock()
    return twin


def is_streaming(predictor: Any) -> bool:
    return bool(predictor._lock.locked())


def apply_head_limits(predictor: Any) -> None:
    if predictor.model.format == "pt" and predictor.model.end2end:
        limits = {"max_det": max(predictor.args.max_det, 300), "agnostic_nms": predictor.args.agnostic_nms}
        predictor.model.model.set_head_attr(**limits)


def tracker_wants_features(predictor: Any) -> bool:
    """Re-identification hooks the head's forward, which the split network doesn't call."""
    hook = getattr(predictor, "_hook", None) if predictor.args.mode == "track" else None
    return hook is not None and hook.id in head_of(predictor.model.model)._forward_pre_hooks


def relabel_tracks(predictor: Any, labels: Mapping[int, str]) -> None:
    """Tracks follow their label to its new number, and end if it is gone."""
    for tracker in getattr(predictor, "trackers", ()):
        former, tracker.labels = getattr(tracker, "labels", labels), labels
        if former is labels or former == labels:
            continue
        numbers = {label: number for number, label in reversed(list(labels.items()))}
        for tracks in (tracker.tracked_stracks, tracker.lost_stracks):
            tracks[:] = [track for track in tracks if former[int(track.cls)] in numbers]
            for track in tracks:
                track.cls = numbers[former[int(track.cls)]]


def as_pixels(image: Any) -> NDArray[Any]:
    """A PIL image or an array, as upright BGR."""
    pixels: NDArray[Any] = LoadPilAndNumpy._single_check(image)
    return pixels


def input_size(network: Network, imgsz: Any) -> list[int]:
    return list(checks.check_imgsz(imgsz, stride=max(int(network.stride.max()), 32), min_dim=2))


def box_embedder(network: Network, size: list[int]) -> Callable[[NDArray[Any], NDArray[Any]], NDArray[Any]]:
    """What `refer_image` computes for boxes of one class."""
    device = next(network.parameters()).device
    predictor = YOLOEVPDetectPredictor(overrides={"imgsz": size, "device": device, "rect": False, "batch": 1})
    with keeping_thread_count():
        predictor.setup_model(network, verbose=False)

    def embed(image: NDArray[Any], boxes: NDArray[Any]) -> NDArray[Any]:
        predictor.set_prompts({"bboxes": boxes, "cls": [0] * len(boxes)})
        with torch.inference_mode(), torch.autocast(device.type, enabled=False):
            vector: NDArray[Any] = predictor.get_vpe(image)[0, 0].cpu().numpy()
        return vector

    return embed
