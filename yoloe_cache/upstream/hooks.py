"""Three of Ultralytics' methods, replaced by ones that defer to stock unless a `CachedYOLOE` is involved.

Trainers and validators build and copy networks of their own, and checkpoints pickle them. So the hooks are on
classes rather than on a network.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from ultralytics.models.yolo.yoloe.train import YOLOETrainerFromScratch
from ultralytics.nn.tasks import YOLOEModel
from ultralytics.utils.torch_utils import unwrap_model

from yoloe_cache.upstream import YOLOE, Network
from yoloe_cache.upstream.networks import head_of

RawEmbeddings = Callable[[Network, Sequence[str]], NDArray[Any]]

_raw_embeddings: ContextVar[RawEmbeddings | None] = ContextVar("raw_embeddings", default=None)
_stock_get_text_pe = YOLOEModel.get_text_pe
_stock_generate_text_embeddings = YOLOETrainerFromScratch.generate_text_embeddings
_stock_init = YOLOE.__init__


@contextmanager
def embedding_with(raw_embeddings: RawEmbeddings) -> Iterator[None]:
    """Within the block, and in this thread only, every network gets its text vectors from the function."""
    token = _raw_embeddings.set(raw_embeddings)
    try:
        yield
    finally:
        _raw_embeddings.reset(token)


def keep_class_when_wrapped(model: YOLOE) -> None:
    """Solutions call `YOLO(model)`, which makes a plain YOLOE with the model's very attributes."""
    model._own_class = type(model)


def _get_text_pe(
    self: Network,
    text: Sequence[str],
    batch: int = 80,
    cache_clip_model: bool = False,
    without_reprta: bool = False,
) -> Any:
    if (raw_embeddings := _raw_embeddings.get()) is None:
        return _stock_get_text_pe(self, text, batch, cache_clip_model, without_reprta)
    raw = torch.from_numpy(raw_embeddings(self, text))[None].to(next(self.parameters()))
    with torch.no_grad():
        return raw if without_reprta else head_of(self).get_tpe(raw)


def _generate_text_embeddings(self: Any, texts: list[str], batch: int, cache_dir: Path) -> Any:
    # Stock keeps these in the dataset's folder under the encoder's name, where other weights would get them.
    if _raw_embeddings.get():
        vectors = unwrap_model(self.model).get_text_pe(texts, without_reprta=True)
        return dict(zip(texts, vectors[0], strict=True))
    return _stock_generate_text_embeddings(self, texts, batch, cache_dir)


@wraps(_stock_init)
def _init(self: YOLOE, *args: Any, **kwargs: Any) -> None:
    _stock_init(self, *args, **kwargs)
    if type(self) is YOLOE:
        self.__class__ = vars(self).get("_own_class", YOLOE)


YOLOEModel.get_text_pe = _get_text_pe
YOLOETrainerFromScratch.generate_text_embeddings = _generate_text_embeddings
YOLOE.__init__ = _init
