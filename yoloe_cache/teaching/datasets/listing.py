"""What every reader of a data set returns."""

from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from yoloe_cache.labelling.readers import MAX_LABEL_BYTES, Size
from yoloe_cache.labelling.records import Detection
from yoloe_cache.media.kinds import IMAGE_SUFFIXES
from yoloe_cache.messages import quoted

EVERY_SPLIT = "all"

Labels = tuple[list[Detection], list[Detection]]  # The objects, and the regions to ignore.


class Item(NamedTuple):
    picture: Path
    label_file: Path
    read: Callable[[Size], Labels]  # Given the upright picture's size.


class Listing(NamedTuple):
    items: list[Item]
    names: Collection[str] = ()  # The classes that it declares, which may have no object.
    is_model_labelled: bool = False  # Whether it says that `detect` wrote it.


class Split(NamedTuple):
    asked: str | None
    default: str

    def among(self, present: Collection[str]) -> list[str]:
        """Return the parts to read. None of them means that the data set is read whole."""
        if self.asked == EVERY_SPLIT:
            return []
        if self.asked is not None and self.asked not in present:
            others = f"It has {quoted(sorted(present), 6)}." if present else "Leave the split out."
            raise ValueError(f"The data set has no split {self.asked!r}. {others}")
        return [name for name in [self.asked or self.default] if name in present]


def files_under(folder: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> list[Path]:
    """List a tree's files of those kinds, but not hidden ones such as macOS's `._a.jpg`."""
    return sorted(
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in suffixes
        if not any(part.startswith(".") for part in file.relative_to(folder).parts)
    )


def first_existing(paths: Iterable[Path]) -> Path | None:
    return next((path for path in paths if path.exists()), None)


def label_bytes(file: Path) -> bytes:
    """Return a label file's bytes, or enough of a huge one for its reader to refuse it."""
    with file.open("rb") as opened:
        return opened.read(min(file.stat().st_size, MAX_LABEL_BYTES) + 1)
