"""A converted detector: two ONNX graphs, the head's small weights and a manifest, as in docs/export.md."""

import hashlib
import json
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy

from cache_core import make_key
from cache_core.digests import Digests
from cache_core.files import user_path
from yoloe_cache.families import FAMILIES, YOLOE, Family
from yoloe_cache.fingerprint import Fingerprint
from yoloe_cache.messages import DamagedExportError, later_format
from yoloe_cache.network.backbone import Projection
from yoloe_cache.vocabulary.text_layer import TextLayer
from yoloe_cache.vocabulary.vocabulary import Vocabulary
from yoloe_cache.weights import hub

FORMAT_VERSION = 2  # It adds OWL. A YOLOE is written in format 1, which earlier releases read too.
MANIFEST, HEAD, FEATURES_GRAPH, MASKS_GRAPH = (
    hub.EXPORT_MANIFEST,
    "head.safetensors",
    "features.onnx",
    "masks.onnx",
)


@dataclass(frozen=True)
class Manifest:
    fingerprint: Fingerprint  # Of the checkpoint.
    identity: str  # As in `Backbone`.
    model: str  # As in an NPZ file.
    encoder: str
    imgsz: list[int]
    stride: int
    levels: int
    without_nms: bool
    precision: str  # "float32" or "int8".
    prompt_names: list[str]  # Of the classes that were saved with the checkpoint.
    merged: bool
    files: dict[str, str]  # The SHA-256 of each.
    family: Family = YOLOE

    @classmethod
    def parse(cls, data: bytes, origin: object) -> Self:
        try:
            fields = json.loads(data)
            if (version := fields.pop("format")) in (1, FORMAT_VERSION):
                family = YOLOE if version == 1 else FAMILIES[fields["family"]]
                return cls(**fields | {"fingerprint": Fingerprint(*fields["fingerprint"]), "family": family})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedExportError(origin) from error
        raise ValueError(f"{origin} {later_format(version, FORMAT_VERSION)}")

    @property
    def is_approximate(self) -> bool:
        return self.precision != "float32"

    def identity_on(self, runtime: str) -> str:
        """Tell int8 features apart by runtime, because each rounds too differently to share them."""
        return make_key(self.identity, runtime) if self.is_approximate else self.identity

    def to_bytes(self) -> bytes:
        fields = {"format": FORMAT_VERSION, **asdict(self), "family": self.family.name}
        if self.family == YOLOE:
            fields["format"] = 1
            del fields["family"]
        return json.dumps(fields, indent=1).encode()


class Package:
    """Files are read on demand: a run over seen images needs no graph, and most runs need only one."""

    def __init__(self, manifest: Manifest, read: Callable[[str], bytes]) -> None:
        self.manifest, self.read = manifest, read
        weights = safetensors.numpy.load(read(HEAD))

        def present(names: Iterable[str]) -> list[Any]:
            return [weights[name] for name in names if name in weights]

        self.text_layer = TextLayer(present(f"text.{name}" for name in TextLayer.NAMES))
        self.projections = [
            Projection(*present(f"{name}{level}" for name in Projection._fields))
            for level in range(manifest.levels)
        ]
        self.classes = None
        if manifest.prompt_names:
            self.classes = Vocabulary(manifest.prompt_names, weights["embeddings"], manifest.merged)

    @classmethod
    def of_files(cls, files: Mapping[str, bytes]) -> Self:
        return cls(Manifest.parse(files[MANIFEST], MANIFEST), files.__getitem__)

    @classmethod
    def in_folder(cls, folder: Path, digests: Digests) -> Self:
        manifest = Manifest.parse((folder / MANIFEST).read_bytes(), folder / MANIFEST)
        for name in {HEAD, FEATURES_GRAPH, *manifest.files}:
            # The manifest names the cache's keys, so other files under it would change answers.
            if not (folder / name).is_file() or digests.of_file(folder / name) != manifest.files.get(name):
                raise DamagedExportError(folder / name)
        if manifest.is_approximate:
            warnings.warn(f"{folder} is in int8, so results are approximate.", stacklevel=1)

        def read(name: str) -> bytes:
            # A graph may first be needed long after a new export has taken the folder's place.
            data = (folder / name).read_bytes()
            if digests.of_file(folder / name) != manifest.files[name]:
                raise ValueError(f"{folder} has changed since it was opened. Open it again.")
            return data

        return cls(manifest, read)


def is_export(path: str | os.PathLike[str]) -> bool:
    return (user_path(path) / MANIFEST).is_file()


def head_file(projections: Sequence[Projection], layer: TextLayer, classes: Vocabulary | None) -> bytes:
    weights: dict[str, Any] = {f"text.{name}": w for name, w in zip(layer.NAMES, layer.weights, strict=False)}
    for level, projection in enumerate(projections):
        weights |= {f"{name}{level}": weight for name, weight in projection._asdict().items()}
    if classes:
        weights["embeddings"] = classes.embeddings
    return safetensors.numpy.save(
        {name: np.ascontiguousarray(w) for name, w in weights.items() if w is not None}
    )


def file_digests(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(data).hexdigest() for name, data in files.items() if name != MANIFEST}
