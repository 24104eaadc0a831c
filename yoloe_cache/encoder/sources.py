"""The forms in which a text encoder comes, and how each runs unchanged."""

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cache_core import make_key
from cache_core.digests import Digests
from cache_core.files import user_path
from yoloe_cache.encoder.tokens import padded_tokens
from yoloe_cache.weights import is_offline

BATCH = 80


@dataclass(frozen=True)
class SourceModel:
    """An encoder as its makers wrote it."""

    tokenize: Callable[[Sequence[str]], Tensor]
    forward: Callable[[Tensor], Tensor]

    def __call__(self, names: Sequence[str]) -> Tensor:
        batches = (names[start : start + BATCH] for start in range(0, len(names), BATCH))
        with torch.inference_mode():
            return torch.cat([self.forward(self.tokenize(batch)).float() for batch in batches])


class Source(ABC):
    @abstractmethod
    def digest(self, digests: Digests) -> str:
        """Identifies the encoder by content."""

    @abstractmethod
    def load(self) -> SourceModel:
        """The model, on the CPU."""


@dataclass(frozen=True)
class EncoderFile(Source):
    """TorchScript that maps 77 tokens to a vector, as Ultralytics publishes it, or a converted tower."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def digest(self, digests: Digests) -> str:
        return digests.of_file(self.path)

    def load(self) -> SourceModel:
        # Given a path, torch can't open a non-ASCII one on Windows.
        with self.path.open("rb") as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*deprecated")  # Ultralytics publishes no other form.
            module = torch.jit.load(file, map_location="cpu")
        return SourceModel(padded_tokens, module)


@dataclass(frozen=True)
class OpenClipFolder(Source):
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def digest(self, digests: Digests) -> str:
        # Names count, because open_clip chooses among the files by name.
        files = sorted(file for file in self.path.iterdir() if file.suffix in _OPEN_CLIP_SUFFIXES)
        return make_key(*(f"{file.name} {digests.of_file(file)}" for file in files))

    def load(self) -> SourceModel:
        return _load_open_clip(f"local-dir:{self.path}", None)


@dataclass
class OpenClipRelease(Source):
    model: str
    tag: str
    _file: Path | None = None

    def __str__(self) -> str:
        return f"{self.model}:{self.tag}"

    def digest(self, digests: Digests) -> str:
        # Remembering where open_clip keeps the file saves importing it.
        if self._file is None or not self._file.is_file():
            remembered = Path(digests.remember("open_clip file", str(self), self._fetch))
            self._file = remembered if remembered.is_file() else Path(self._fetch())
        return make_key(self.model, digests.of_file(self._file))

    def load(self) -> SourceModel:
        # By file rather than by tag, so that these are the weights that were hashed.
        return _load_open_clip(self.model, str(self._file))

    def _fetch(self) -> str:
        import open_clip

        config = open_clip.get_pretrained_cfg(self.model, self.tag)
        if not config:
            tags = ", ".join(open_clip.list_pretrained_tags_by_model(self.model)) or "none"
            raise ValueError(
                f"The encoder {self} is no file, folder or open_clip release (its tags: {tags})."
            )
        try:
            return _cached_release(config) if is_offline() else str(open_clip.download_pretrained(config))
        except Exception as error:  # Each of open_clip's ways to download has errors of its own.
            raise FileNotFoundError(
                f"The encoder {self} is not on this machine, and could not be downloaded. Copy "
                f"{config.get('hf_hub') or config['url']} to a folder, and give that as the encoder."
            ) from error


_OPEN_CLIP_SUFFIXES = (".json", ".safetensors", ".bin", ".pth", ".txt", ".model")


def _cached_release(config: dict[str, Any]) -> str:
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download(config["hf_hub"].rpartition("/")[0], local_files_only=True))
    return str(min(folder.glob("open_clip*model.*")))  # safetensors before pytorch_model.bin.


def _load_open_clip(name: str, weights: str | None) -> SourceModel:
    import open_clip

    model = open_clip.create_model(name, weights, require_pretrained=True).eval()
    return SourceModel(open_clip.get_tokenizer(name), lambda ids: model.encode_text(ids, normalize=True))


def parse_source(encoder: str | os.PathLike[str]) -> Source:
    """The meaning of an `encoder=` argument."""
    path = user_path(encoder).absolute()
    if path.is_file():
        return EncoderFile(path)
    if path.is_dir():
        if not (path / "open_clip_config.json").is_file():
            raise FileNotFoundError(f"The encoder folder {path} has no open_clip_config.json.")
        return OpenClipFolder(path)
    model, _, tag = os.fspath(encoder).partition(":")
    if len(model) > 1 and tag:  # One letter would be a drive.
        return OpenClipRelease(model, tag)
    raise FileNotFoundError(
        f"The encoder {encoder} does not exist. Give a TorchScript file, an open_clip folder, or MODEL:TAG."
    )
