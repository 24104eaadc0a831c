"""Every use of Ultralytics beyond its documented interface. test_upstream.py fails when one of them moves."""

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# Importing Ultralytics sets this to 1. torch, imported above, has read it already; children would inherit it.
_threads_were_set = bool(os.environ.get("OMP_NUM_THREADS"))
from ultralytics import YOLOE  # noqa: E402
from ultralytics.models.yolo.yoloe.train import YOLOETrainerFromScratch  # noqa: E402
from ultralytics.nn.autobackend import check_class_names  # noqa: E402
from ultralytics.nn.tasks import YOLOEModel  # noqa: E402
from ultralytics.utils import LOGGER, SETTINGS, checks, downloads, env_bool  # noqa: E402
from ultralytics.utils.patches import imread  # noqa: E402
from ultralytics.utils.torch_utils import unwrap_model  # noqa: E402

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


@contextmanager
def embedding_with(raw_embeddings: RawEmbeddings) -> Iterator[None]:
    """Within the block, and in this thread only, every network gets its text vectors from the function."""
    token = _raw_embeddings.set(raw_embeddings)
    try:
        yield
    finally:
        _raw_embeddings.reset(token)
