"""The encoder's vectors for texts: from the cache, and from the encoder only for unseen texts."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from cache_core import ArrayCodec, Budget, Cache, Namespace, make_key
from cache_core.digests import Digests
from cache_core.forks import ForkSafeLock
from cache_core.stores.locations import Location, resolve_location
from yoloe_cache.encoder.identity import DefaultEncoder, IdentifiedEncoder
from yoloe_cache.encoder.sources import Source, parse_source
from yoloe_cache.encoder.tokens import warn_of_overlong
from yoloe_cache.vocabulary.names import quoted

if TYPE_CHECKING:
    from yoloe_cache.encoder.conversion import Encoder

EMBEDDINGS = Namespace("embeddings")


class _OtherEncoderArrived(Exception):
    """The downloaded file is not the encoder that the cache remembered, so its entries don't apply."""


class TextVectors:
    """They are kept before the checkpoint's own layer, so they serve every checkpoint and every runtime."""

    def __init__(
        self, encoder: str | os.PathLike[str] | Source | None, cache: Location, budget: Budget | None
    ) -> None:
        self.source = encoder if isinstance(encoder, Source | None) else parse_source(encoder)
        self.location = resolve_location(cache)
        self._budget = budget
        self.cache = Cache(EMBEDDINGS, ArrayCodec(), self.location, budget=budget)
        self.digests = Digests(self.location)
        self.checkpoint_folders: list[Path] = []
        self._defaults: dict[str, DefaultEncoder] = {}
        self._loaded: dict[str, Encoder] = {}
        self._loading = ForkSafeLock()

    def changed(self, encoder: str | os.PathLike[str] | None, cache: Location, budget: Budget | None) -> Self:
        """One with these settings where they are given, and with ours otherwise."""
        location = self.location if cache is None else cache
        other = type(self)(encoder or self.source, location, budget or self._budget)
        if cache is None and budget is None:  # The very object, or a cache in memory would be lost.
            other.cache = self.cache
        return other

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.source, self.location, self._budget
        return type(self), arguments, {"checkpoint_folders": self.checkpoint_folders}

    def of(self, texts: Sequence[str], default_encoder: str, width: int, engine: str) -> NDArray[np.float32]:
        """A row for each text. `engine` runs the encoder: "onnx", "openvino" or a torch device."""
        warn_of_overlong(texts)
        if self.source:
            given = IdentifiedEncoder(self.source.digest(self.digests), self.source)
            return self._embed(texts, given, default_encoder, width, engine)
        default = self._default(default_encoder)
        identified = default.identify(self.checkpoint_folders)
        try:
            vectors = self._embed(texts, identified, default_encoder, width, engine)
        except _OtherEncoderArrived:
            return self.of(texts, default_encoder, width, engine)
        default.record(identified.digest)
        return vectors

    def export_encoder(self, default_encoder: str, folder: Path, with_weights: bool) -> None:
        """Record the encoder in an export's folder, and `with_weights` all that new names need."""

    def use_export(self, folder: Path) -> None:
        """Use the encoder that `export_encoder` recorded, under its original digest."""

    def _default(self, name: str) -> DefaultEncoder:
        if name not in self._defaults:
            self._defaults[name] = DefaultEncoder(name, self.location, self.digests)
        return self._defaults[name]

    def _embed(
        self, texts: Sequence[str], identified: IdentifiedEncoder, default: str, width: int, engine: str
    ) -> NDArray[np.float32]:
        keys = [make_key(identified.digest, text) for text in texts]
        text_of = dict(zip(keys, texts, strict=True))

        def encode(missing: list[str]) -> NDArray[np.float32]:
            import torch

            unseen = [text_of[key] for key in missing]
            device = torch.device("cpu" if engine in ("onnx", "openvino") else engine)
            # The caller's autocast would put coarse vectors in the cache for everyone.
            with torch.autocast("cpu", enabled=False), torch.autocast(device.type, enabled=False):
                vectors = self._encoder(identified, default, unseen).encode(unseen, device).numpy()
            _check_fit(vectors, width)
            if len(text_of) * vectors[0].nbytes > self.cache.capacity:
                warnings.warn(
                    f"{len(text_of):,} classes exceed the cache's budget, so they will be encoded again.",
                    stacklevel=2,
                )
            return vectors

        vectors = np.array(self.cache.get_or_compute_many(keys, encode))
        _check_fit(vectors, width)
        return vectors

    def _encoder(self, identified: IdentifiedEncoder, default: str, unseen: list[str]) -> "Encoder":
        from yoloe_cache.encoder.conversion import converted_encoder, load_encoder

        with self._loading:
            encoder = self._loaded.get(identified.digest) or converted_encoder(identified.digest)
            if encoder is None:
                source = identified.source or self._download(default, identified, unseen)
                encoder = load_encoder(source, identified.digest)
            self._loaded = {identified.digest: encoder}
            return encoder

    def _download(self, default: str, remembered: IdentifiedEncoder, unseen: list[str]) -> Source:
        try:
            arrived = self._default(default).download()
        except FileNotFoundError as error:
            raise FileNotFoundError(f"The cache doesn't have {quoted(unseen)}. {error}") from error
        if arrived.source is None or arrived.digest != remembered.digest:
            raise _OtherEncoderArrived
        return arrived.source


def _check_fit(vectors: NDArray[np.float32], width: int) -> None:
    if vectors.shape[1:] != (width,):
        raise ValueError(
            f"The encoder gives vectors of {vectors.shape[-1]} numbers; this model needs {width}."
        )
    if not np.isfinite(vectors).all():
        raise ValueError("The encoder gives NaN or infinity. Its weights are damaged.")
