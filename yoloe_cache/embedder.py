"""Raw text vectors for class names: from the cache, and from the encoder only for unseen names."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cache_core import ArrayCodec, Budget, Cache, Namespace, make_key
from cache_core.digests import Digests
from cache_core.forks import ForkSafeLock
from cache_core.stores.locations import Location, resolve_location
from yoloe_cache import upstream
from yoloe_cache.encoder.conversion import Encoder, converted_encoder, load_encoder
from yoloe_cache.encoder.identity import DefaultEncoder, IdentifiedEncoder
from yoloe_cache.encoder.sources import Source, parse_source
from yoloe_cache.encoder.tokens import warn_of_overlong
from yoloe_cache.names import quoted

EMBEDDINGS = Namespace("embeddings")


class _OtherEncoderArrived(Exception):
    """The downloaded file is not the encoder that the cache remembered, so its entries don't apply."""


class Embedder:
    """Vectors are kept before the checkpoint's own layer, so they serve every checkpoint of an encoder."""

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

    def changed(
        self, encoder: str | os.PathLike[str] | None, cache: Location, budget: Budget | None
    ) -> "Embedder":
        """One with these settings where they are given, and with ours otherwise."""
        other = Embedder(
            encoder or self.source, self.location if cache is None else cache, budget or self._budget
        )
        if cache is None and budget is None:  # The very object, or a cache in memory would be lost.
            other.cache = self.cache
        return other

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.source, self.location, self._budget
        return type(self), arguments, {"checkpoint_folders": self.checkpoint_folders}

    def __call__(self, network: upstream.Network, names: Sequence[str]) -> Tensor:
        """One fp32 row for each name, on the CPU."""
        warn_of_overlong(names)
        if self.source:
            return self._embed(
                network, names, IdentifiedEncoder(self.source.digest(self.digests), self.source)
            )
        default = self._default(network)
        identity = default.identify(self.checkpoint_folders)
        try:
            vectors = self._embed(network, names, identity)
        except _OtherEncoderArrived:
            return self(network, names)
        default.record(identity.digest)
        return vectors

    def _default(self, network: upstream.Network) -> DefaultEncoder:
        name = upstream.encoder_name(network)
        if name not in self._defaults:
            self._defaults[name] = DefaultEncoder(name, self.location, self.digests)
        return self._defaults[name]

    def _embed(self, network: upstream.Network, names: Sequence[str], identity: IdentifiedEncoder) -> Tensor:
        keys = [make_key(identity.digest, name) for name in names]
        name_of = dict(zip(keys, names, strict=True))

        def encode(missing: list[str]) -> NDArray[np.float32]:
            unseen = [name_of[key] for key in missing]
            device = next(network.parameters()).device
            # The caller's autocast would put coarse vectors in the cache for everyone.
            with torch.autocast("cpu", enabled=False), torch.autocast(device.type, enabled=False):
                vectors = self._encoder(network, identity, unseen).encode(unseen, device)
            _check_fit(network, vectors)
            if len(name_of) * vectors[0].nbytes > self.cache.capacity:
                warnings.warn(
                    f"{len(name_of):,} classes exceed the cache's budget, so they will be encoded again.",
                    stacklevel=2,
                )
            return vectors.numpy()

        vectors = torch.from_numpy(np.stack(self.cache.get_or_compute_many(keys, encode)))
        _check_fit(network, vectors)
        return vectors

    def _encoder(self, network: upstream.Network, identity: IdentifiedEncoder, unseen: list[str]) -> Encoder:
        with self._loading:
            encoder = self._loaded.get(identity.digest) or converted_encoder(identity.digest)
            if encoder is None:
                source = identity.source or self._download(network, identity, unseen)
                encoder = load_encoder(source, identity.digest)
            self._loaded = {identity.digest: encoder}
            return encoder

    def _download(
        self, network: upstream.Network, remembered: IdentifiedEncoder, unseen: list[str]
    ) -> Source:
        try:
            arrived = self._default(network).download()
        except FileNotFoundError as error:
            raise FileNotFoundError(f"The cache doesn't have {quoted(unseen)}. {error}") from error
        if arrived.source is None or arrived.digest != remembered.digest:
            raise _OtherEncoderArrived
        return arrived.source


def _check_fit(network: upstream.Network, vectors: Tensor) -> None:
    width = upstream.head_of(network).embed
    if vectors.shape[1:] != (width,):
        raise ValueError(
            f"The encoder gives vectors of {vectors.shape[-1]} numbers; this model needs {width}."
        )
    if not np.isfinite(vectors.numpy()).all():
        raise ValueError("The encoder gives NaN or infinity. Its weights are damaged.")
