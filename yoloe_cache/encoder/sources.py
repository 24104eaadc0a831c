"""The forms in which a text encoder comes, and how each is identified."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cache_core import make_key
from cache_core.digests import Digests
from cache_core.files import user_path
from cache_core.installs import needing_full_install
from yoloe_cache.weights import hub, is_offline

if TYPE_CHECKING:
    from yoloe_cache.encoder.source_models import SourceModel


class Source(ABC):
    @abstractmethod
    def digest(self, digests: Digests) -> str:
        """Identify the encoder by its content."""

    @abstractmethod
    def load(self) -> "SourceModel":
        """Load the model on the CPU."""


@dataclass(frozen=True)
class EncoderFile(Source):
    """TorchScript that maps 77 tokens to a vector, as Ultralytics publishes it, or a converted tower."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def digest(self, digests: Digests) -> str:
        return digests.of_file(self.path)

    def load(self) -> "SourceModel":
        from yoloe_cache.encoder.source_models import load_torchscript

        return load_torchscript(self.path)


@dataclass(frozen=True)
class OpenClipFolder(Source):
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def digest(self, digests: Digests) -> str:
        # Names count, because open_clip chooses among the files by name.
        files = sorted(file for file in self.path.iterdir() if file.suffix in _OPEN_CLIP_SUFFIXES)
        return make_key(*(f"{file.name} {digests.of_file(file)}" for file in files))

    def load(self) -> "SourceModel":
        from yoloe_cache.encoder.source_models import load_open_clip

        return load_open_clip(f"local-dir:{self.path}", None)


@dataclass(frozen=True)
class OwlFolder(Source):
    """The text half of an OWL checkpoint."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def digest(self, digests: Digests) -> str:
        return hub.digest_of(self.path, digests)

    def load(self) -> "SourceModel":
        from yoloe_cache.encoder.source_models import load_owl

        return load_owl(self.path)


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

    def load(self) -> "SourceModel":
        from yoloe_cache.encoder.source_models import load_open_clip

        # By file rather than by tag, so that these are the weights that were hashed.
        return load_open_clip(self.model, str(self._file))

    def _fetch(self) -> str:
        with needing_full_install("Loading an open_clip encoder"):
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


def parse_source(encoder: str | os.PathLike[str]) -> Source:
    """Interpret an `encoder=` argument."""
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
