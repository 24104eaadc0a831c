"""The values that a journal holds, besides records and edits. See docs/formats.md."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from blake3 import blake3

from yoloe_cache.media.sources import Source
from yoloe_cache.media.stills.outdated import PIXELS_VERSION


class Setup(NamedTuple):
    """The classes and the provenance that one choice of model, prompts and thresholds gives."""

    names: dict[int, str]
    has_masks: bool
    provenance: Mapping[str, Any]
    placeholders: Mapping[int, str] = {}
    model: str = ""  # As a `Detector` takes it.

    @property
    def ids(self) -> dict[str, int]:
        return {name: number for number, name in self.names.items()}

    @property
    def is_search(self) -> bool:
        """Whether it is a search's, whose formats show that search's sources and classes alone."""
        return "search" in self.provenance

    def fits(self, later: "Setup") -> bool:
        """Tell whether labels with these class numbers are still true, as when classes were appended."""
        return self.names.items() <= later.names.items()


class Prediction(NamedTuple):
    """What a model found in a source. The journal has its records under the id."""

    id: int
    digest: str  # Of the content.
    settings: str  # The key of its setup.
    has_masks: bool
    frames: int
    is_reusable: bool = True  # Not if the source broke off, or gives other pixels today.
    is_lost: bool = False  # An earlier release kept only a later run's records, which stand in for its own.


class Export(NamedTuple):
    """All that a source's labels in one format are made from."""

    prediction: Prediction
    last_edit: int
    name: str
    stem: str
    split: float | None
    only_reviewed: bool
    classes: int  # How many a picture must be finished for, if it has edits.
    files: int = 0  # How many were written.

    @property
    def key(self) -> str:
        return blake3(repr((self.prediction.id, *self[1:-1])).encode()).hexdigest(8)

    def is_like(self, other: "Export") -> bool:
        return self.prediction.id == other.prediction.id and self[1:-1] == other[1:-1]


@dataclass(eq=False, slots=True)
class Entry:
    """What the journal knows of a source."""

    id: int
    path: str  # Absolute.
    name: str = ""
    stem: str = ""
    first_name: str = ""  # If it has been renamed. Its side of a split rests on this.
    digest: str | None = None  # Of the content that was last labelled.
    state: str | None = None  # While this holds, the content need not be hashed again.
    pixels_version: int = PIXELS_VERSION
    is_gone: bool = False  # It left the sources, and is remembered for its edits.
    latest: Prediction | None = None
    exports: dict[str, Export] = field(default_factory=dict)  # By format.

    def source(self, path: str | None = None) -> Source:
        return Source(path or self.path, self.name, self.stem, self.first_name)

    @property
    def predictions(self) -> list[Prediction]:
        return [*filter(None, [self.latest]), *(export.prediction for export in self.exports.values())]


class Target(NamedTuple):
    """The choices that a format was last named with. Runs that don't name it keep to them."""

    settings: str
    split: float | None = None
    only_reviewed: bool = False


class Basis(NamedTuple):
    """Says which labels of a source a file showed, so that a change can be told from them."""

    source: int
    prediction: int
    last_edit: int
    name: str
    stem: str


class Version(NamedTuple):
    """Content that we left in a file which people edit."""

    digest: str
    settings: str
    bases: list[Basis]


class File(NamedTuple):
    name: str
    source: int | None  # None for a file about all sources.
    key: str = ""  # Of what went into it. It is stale if that isn't the key that is wanted.
    versions: list[Version] = []  # noqa: RUF012 (while it is replaced, either of two may be there)
