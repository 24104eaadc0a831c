"""The encoder's vectors for texts: from the cache, and from the encoder only for unseen texts."""

import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from cache_core import ArrayCodec, Budget, Cache, Namespace, make_key
from cache_core.digests import Digests
from cache_core.forks import ForkSafeLock
from cache_core.installs import MissingPackageError
from cache_core.stores.locations import Location, resolve_location
from yoloe_cache.encoder.conversion import converted_encoder, load_encoder
from yoloe_cache.encoder.encoders import Encoder
from yoloe_cache.encoder.exported import ExportedEncoder
from yoloe_cache.encoder.identity import (
    DefaultEncoder,
    IdentifiedEncoder,
    UnidentifiedEncoderError,
    default_file,
)
from yoloe_cache.encoder.sources import OwlFolder, Source, parse_source
from yoloe_cache.encoder.tokens import OPEN_CLIP, installed_merges, warn_of_overlong
from yoloe_cache.encoder.tower import TextTower
from yoloe_cache.families import OWL_ENCODER
from yoloe_cache.messages import quoted
from yoloe_cache.weights import hub

EMBEDDINGS = Namespace("embeddings")


class _OtherEncoderArrived(Exception):
    """The downloaded file is not the encoder that the cache remembered, so its entries don't apply."""


class TextVectors:
    """Caches texts' vectors from before the checkpoint's own layer, for every checkpoint and runtime."""

    def __init__(
        self, encoder: str | os.PathLike[str] | Source | None, cache: Location, budget: Budget | None
    ) -> None:
        self.source = encoder if isinstance(encoder, Source | None) else parse_source(encoder)
        self.location = resolve_location(cache)
        self._budget = budget
        self.cache = Cache(EMBEDDINGS, ArrayCodec(), self.location, budget=budget)
        self.digests = Digests(self.location)
        self.checkpoint_folders: list[Path] = []
        self._export: ExportedEncoder | None = None
        self._defaults: dict[str, DefaultEncoder] = {}
        self._loaded: dict[str, Encoder] = {}
        self._loading = ForkSafeLock()

    def changed(self, encoder: str | os.PathLike[str] | None, cache: Location, budget: Budget | None) -> Self:
        """Return a copy with these settings where they are given, and with ours otherwise."""
        location = self.location if cache is None else cache
        other = type(self)(encoder or self.source, location, budget or self._budget)
        if cache is None and budget is None:  # The very object, or a cache in memory would be lost.
            other.cache = self.cache
        return other

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.source, self.location, self._budget
        return type(self), arguments, {"checkpoint_folders": self.checkpoint_folders, "_export": self._export}

    def of(self, texts: Sequence[str], default_encoder: str, width: int, engine: str) -> NDArray[np.float32]:
        """Return a row for each text. `engine` runs the encoder: "onnx", "openvino" or a torch device."""
        dialect = OWL_ENCODER if default_encoder == OWL_ENCODER else OPEN_CLIP
        warn_of_overlong(texts, self._export.merges if self._export else None, dialect)
        if self._export:
            return self._embed_for_export(texts, self._export, default_encoder, width, engine)
        identified = self._identify(default_encoder)
        load = partial(self._load, identified, default_encoder, engine)
        try:
            vectors = self._embed(texts, identified.digest, load, width, engine)
        except _OtherEncoderArrived:
            return self.of(texts, default_encoder, width, engine)
        if not self.source:
            self._default(default_encoder).record(identified.digest)
        return vectors

    def export_encoder(self, default_encoder: str, folder: Path, with_weights: bool) -> None:
        """Record the encoder in an export's folder, and `with_weights` all that new names need."""
        if not with_weights:
            known = None
            with suppress(UnidentifiedEncoderError):
                known = self._known(default_encoder)
            return ExportedEncoder.write(folder, known.digest if known else None, None, self.digests)
        identified = self._identify(default_encoder)
        try:
            tower = self._load(identified, default_encoder, "onnx", []).model
        except _OtherEncoderArrived:
            return self.export_encoder(default_encoder, folder, with_weights)
        if not isinstance(tower, TextTower):
            raise ValueError(
                f"{identified.source} runs only on torch, so it can't be exported. Leave out --with-encoder, "
                "and give the classes as an NPZ file."
            )
        return ExportedEncoder.write(folder, identified.digest, tower, self.digests)

    def use_model(self, path: Path, default_encoder: str) -> None:
        """Look for the encoder where the model at that path has it: inside itself, or beside it."""
        self.checkpoint_folders.append(path.absolute().parent)
        if default_encoder == OWL_ENCODER and self.source:
            raise ValueError("An OWL model has its own text encoder, and works with no other. Give none.")
        if hub.means_owl(path):
            self.source = OwlFolder(path)
        elif path.is_dir() and not self.source:
            self.use_export(path)

    def use_export(self, folder: Path) -> None:
        """Use the encoder that `export_encoder` recorded, under its original digest."""
        self._export = ExportedEncoder.read(folder.absolute(), self.digests)

    def _identify(self, default: str) -> IdentifiedEncoder:
        return self._known(default) or self._default(default).download()

    def _known(self, default: str) -> IdentifiedEncoder | None:
        if self.source:
            return IdentifiedEncoder(self.source.digest(self.digests), self.source)
        return self._default(default).known(self.checkpoint_folders)

    def _default(self, name: str) -> DefaultEncoder:
        if name not in self._defaults:
            self._defaults[name] = DefaultEncoder(name, self.location, self.digests)
        return self._defaults[name]

    def _embed_for_export(
        self, texts: Sequence[str], export: ExportedEncoder, default: str, width: int, engine: str
    ) -> NDArray[np.float32]:
        """Embed without downloading: the machine that runs an export may have no way to use the file."""
        digest = export.digest or (known.digest if (known := self._known(default)) else None)
        if digest is None:
            raise export.lacks(texts)

        def load(unseen: list[str]) -> Encoder:
            if export.files:
                return export.load(self.digests)
            with suppress(MissingPackageError):
                installed_merges()
                if encoder := converted_encoder(digest):
                    return encoder
                here = (
                    self._default(default).present(self.checkpoint_folders) if default_file(default) else None
                )
                if here and here.source and here.digest == digest:
                    return load_encoder(here.source, digest, engine)
            raise export.lacks(unseen)

        return self._embed(texts, digest, load, width, engine)

    def _embed(
        self, texts: Sequence[str], digest: str, load: Callable[[list[str]], Encoder], width: int, engine: str
    ) -> NDArray[np.float32]:
        """`load` is given the unseen texts, to name them if it fails."""
        keys = [make_key(digest, text) for text in texts]
        text_of = dict(zip(keys, texts, strict=True))

        def encode(missing: list[str]) -> NDArray[np.float32]:
            unseen = [text_of[key] for key in missing]
            with self._loading:
                encoder = self._loaded.get(digest) or load(unseen)
                self._loaded = {digest: encoder}
            vectors = encoder.encode(unseen, engine)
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

    def _load(self, identified: IdentifiedEncoder, default: str, engine: str, unseen: list[str]) -> Encoder:
        if encoder := converted_encoder(identified.digest):
            return encoder
        source = identified.source or self._download(default, identified, unseen)
        return load_encoder(source, identified.digest, engine)

    def _download(self, default: str, remembered: IdentifiedEncoder, unseen: list[str]) -> Source:
        try:
            arrived = self._default(default).download()
        except FileNotFoundError as error:
            if not unseen:
                raise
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
