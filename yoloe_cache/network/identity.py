"""Which model a job ran with, told by content and without loading a runtime."""

import os
import pickle
import zipfile
from collections import OrderedDict
from functools import cached_property
from pathlib import Path
from typing import Any

from cache_core import make_key
from cache_core.digests import Digests
from cache_core.files import user_path
from cache_core.stores.locations import Location, resolve_location
from yoloe_cache import weights
from yoloe_cache.encoder.identity import DefaultEncoder
from yoloe_cache.families import YOLOE, Family
from yoloe_cache.fingerprint import USUAL_ENCODER
from yoloe_cache.network.package import MANIFEST, Manifest, is_export
from yoloe_cache.weights import hub


class ModelIdentity:
    """The files behind the `model` and `encoder` that a `Detector` or a `CachedYOLOE` is given."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        encoder: str | os.PathLike[str] | None = None,
        cache: Location = None,
    ) -> None:
        self._owl = hub.locate(model)
        self.path = (self._owl or weights.locate_checkpoint(model) or user_path(model)).absolute()
        self.name = hub.name_of(self._owl) if self._owl else Path(model).name or self.path.name
        self._encoder, self.location = encoder, resolve_location(cache)
        self._digests = Digests(self.location)

    def provenance(self, has_texts: bool) -> dict[str, str]:
        """Return the model's name and the digests of the files that decide its detections.

        The default encoder counts only if some prompt is a text. It has no digest until it is downloaded.
        """
        digest = hub.digest_of if self._owl else content_digest
        facts = {"model": self.name, "weights": digest(self.path, self._digests)}
        if self._encoder:
            facts["encoder"] = content_digest(user_path(self._encoder), self._digests) or str(self._encoder)
        elif has_texts and self.default_encoder:
            default = DefaultEncoder(self.default_encoder, self.location, self._digests)
            known = default.known([self.path.parent])
            facts |= {"encoder": known.digest if known else None, "default_encoder": self.default_encoder}
        return {name: value for name, value in facts.items() if value}

    @property
    def family(self) -> Family:
        if is_export(self.path):
            return Manifest.parse((self.path / MANIFEST).read_bytes(), self.path / MANIFEST).family
        return hub.family_of(self._owl) if self._owl else YOLOE

    @cached_property
    def default_encoder(self) -> str | None:
        """Return the encoder that the checkpoint names. An export or a model with fixed classes has none."""
        if self.path.suffix.lower() != ".pt" or not self.path.is_file():
            return None
        try:
            with zipfile.ZipFile(self.path) as archive:
                (name,) = (member for member in archive.namelist() if member.endswith("/data.pkl"))
                saved = _InertUnpickler(archive.open(name)).load()
            network = saved.get("ema") or saved["model"] if isinstance(saved, dict) else saved
            *_, head = network.state["_modules"]["model"].state["_modules"].values()
            if head.state.get("is_fused") or "lrpc" in head.state["_modules"]:
                return None
            return str(network.state.get("text_model", USUAL_ENCODER))
        except Exception:  # A damaged pickle can raise anything. Loading the model names the fault.
            return None


def content_digest(path: Path, digests: Digests) -> str | None:
    """Return the digest of a file or of a folder's visible files, or None if there is neither."""
    if path.is_dir():
        files = sorted(file for file in path.rglob("*") if file.is_file() and not file.name.startswith("."))
        return make_key(*map(digests.of_file, files))
    return digests.of_file(path) if path.is_file() else None


class _Inert:
    """Stands for every class and function in a pickle, so that reading it imports and runs nothing."""

    def __init__(self, *args: Any) -> None: ...

    def __setitem__(self, key: Any, value: Any) -> None: ...

    def extend(self, items: Any) -> None: ...

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else _Inert

    def persistent_load(self, tensor_id: Any) -> None:
        return None
