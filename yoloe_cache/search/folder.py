"""An index's folder: whose it is, what it should hold, and who may write to it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from cache_core.files import replacing
from yoloe_cache.search.segments import DamagedSegmentError, Segment

FORMAT, FORMAT_VERSION = "yoloe-cache index", 2
MANIFEST, CLASSES, LOCK = "index.json", "classes.npz", ".lock"
_SEGMENTS = "segments-" + "[0-9a-f]" * 16


class DamagedIndexWarning(UserWarning):
    """A part of an index can't be read, and the rest is still used."""


class DamagedManifestError(ValueError):
    pass


@dataclass
class Manifest:
    weights: str  # A digest of all that the stored features depend on.
    model: str
    encoder: str = ""
    without_nms: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # The last run's, for the next one.
    root: str = ""  # The folder that all sources share.
    segments: list[str] = field(default_factory=list)  # So that a lost one is noticed. More may exist.


class IndexFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.classes_file = path / CLASSES

    def segments_folder(self, weights: str) -> Path:
        """Return the folder whose name says whose features it holds, even if the manifest is lost."""
        return self.path / f"segments-{weights[:16]}"

    def segments(self, manifest: Manifest) -> list[Segment]:
        """List the segments, oldest first, with any that are missing."""
        folder = self.segments_folder(manifest.weights)
        names = Segment.names_in(folder).union(manifest.segments)
        return [Segment(folder, name) for name in sorted(names)]

    def is_empty(self, manifest: Manifest) -> bool:
        """Tell whether no photo is indexed. A damaged segment may hold some."""
        try:
            return not any(segment.entries() for segment in self.segments(manifest))
        except DamagedSegmentError:
            return False

    def is_for(self, weights: str) -> bool:
        return set(self.path.glob(_SEGMENTS)) <= {self.segments_folder(weights)}

    def read(self) -> Manifest | None:
        """Return the manifest, or None if an index may be started here."""
        if not self.path.exists():
            return None
        if not self.path.is_dir():
            raise ValueError(f"{self.path} is a file, and an index is a folder.")
        if manifest := self._parsed():
            return manifest
        if any(self.path.glob(_SEGMENTS)):
            raise DamagedManifestError(
                f"{self.path / MANIFEST} is missing or damaged. Index again with the same model and options: "
                "that mends it, and keeps the photos."
            )
        if any(not file.name.startswith(".") for file in self.path.iterdir()):
            raise ValueError(f"{self.path} holds other files, and is not an index. Choose another folder.")
        return None

    def manifest(self) -> Manifest:
        if manifest := self.read():
            return manifest
        raise ValueError(f"There is no index in {self.path}. Make one with `yoloe-cache index`.")

    def surviving_manifest(self) -> Manifest | None:
        with suppress(DamagedManifestError):
            return self.read()
        return None

    def _parsed(self) -> Manifest | None:
        try:
            fields = json.loads((self.path / MANIFEST).read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        if not isinstance(fields, dict) or fields.pop("format", None) != FORMAT:
            return None
        version = fields.pop("version", None)
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ValueError(f"{self.path} was written by a newer yoloe-cache. Upgrade to use it.")
        types = {name: type(value) for name, value in vars(Manifest("", "")).items()}
        if version not in (1, 2) or {name: type(value) for name, value in fields.items()} != types:
            return None
        manifest = Manifest(**fields)
        is_sound = self.is_for(manifest.weights) and all(map(Segment.is_name, manifest.segments))
        return manifest if is_sound else None

    def write(self, manifest: Manifest) -> None:
        with replacing(self.path / MANIFEST) as draft:
            fields = {"format": FORMAT, "version": FORMAT_VERSION, **asdict(manifest)}
            draft.write_text(json.dumps(fields, indent=2) + "\n")
        self.segments_folder(manifest.weights).mkdir(exist_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers out. The system lifts the lock when its process dies."""
        from filelock import FileLock, Timeout

        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / LOCK).acquire(timeout=0)
        except Timeout as error:
            raise ValueError(f"Another run is writing to {self.path}. Wait for it to finish.") from error
        with held:
            yield
