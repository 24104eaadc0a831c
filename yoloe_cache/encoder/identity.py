"""Which encoder a checkpoint means, by content, even when the encoder's file isn't here."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cache_core import BytesCodec, Cache, Namespace
from cache_core.budget import MB
from cache_core.digests import Digests
from yoloe_cache import bundled, weights
from yoloe_cache.encoder.sources import EncoderFile, Source


class UnidentifiedEncoderError(ValueError):
    """An encoder's name stands for no file that we know, or for several."""


@dataclass(frozen=True)
class IdentifiedEncoder:
    digest: str
    source: Source | None  # None if only the cache remembers this encoder.


def default_file(name: str) -> Path | str | None:
    return (
        bundled.ENCODER if name == bundled.ENCODER_NAME else weights.ENCODER_FILES.get(name.partition(":")[0])
    )


class DefaultEncoder:
    """The encoder that a checkpoint names, such as "mobileclip:blt".

    A file that is present always decides. Without one, the cache's record of the digests that it has seen
    under this name does, provided that there is only one.
    """

    def __init__(self, name: str, location: str, digests: Digests) -> None:
        if (file := default_file(name)) is None:
            raise UnidentifiedEncoderError(
                f"This model's text encoder, {name}, is not one that we know. Give it as the encoder."
            )
        self._file = Path(file)
        self._digests = digests
        self._seen = Cache(Namespace("encoders", 1, name, MB, MB), BytesCodec(), location)

    def present(self, also_in: Sequence[Path]) -> IdentifiedEncoder | None:
        path = weights.find(self._file, *also_in)
        return self._of_file(path) if path else None

    def known(self, also_in: Sequence[Path]) -> IdentifiedEncoder | None:
        if present := self.present(also_in):
            return present
        seen = self._seen.keys()
        if len(seen) > 1:
            raise UnidentifiedEncoderError(
                f"{self._file} is not on this machine, and the cache has seen {len(seen)} different files of "
                f"that name (SHA-256 {', '.join(seen)}). Put the one you mean in {weights.weights_folder()}"
            )
        return IdentifiedEncoder(seen[0], None) if seen else None

    def download(self) -> IdentifiedEncoder:
        return self._of_file(weights.download(weights.weights_folder() / self._file))

    def record(self, digest: str) -> None:
        """Call this once the encoder has proved usable, or a damaged file would make the record ambiguous."""
        if not self._seen.peek_many([digest])[0]:
            self._seen.put(digest, b"")

    def _of_file(self, path: Path) -> IdentifiedEncoder:
        source = EncoderFile(path)
        return IdentifiedEncoder(source.digest(self._digests), source)
