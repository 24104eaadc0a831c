"""What every reader of a data set returns, and the rules that they share."""

import io
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from yoloe_cache.labelling.readers import MAX_LABEL_BYTES, Size
from yoloe_cache.labelling.records import Detection
from yoloe_cache.media.stills.headers import header_of, orientation_of
from yoloe_cache.messages import quoted

EVERY_SPLIT = "all"
# The suffixes are those of COCO's val2017 and CVAT's obj_train_data.
_USUAL_SPLIT = re.compile(r"(?:obj_)?(train|val|test)(?:ing|id|idation)?(?:\d{4}|_data)?", re.IGNORECASE)

Member = TypeVar("Member")


class Labels(NamedTuple):
    objects: list[Detection]
    crowds: list[Detection]
    difficult: list[Detection]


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

    @property
    def name(self) -> str:
        return split_name(self.asked or self.default)

    def among(self, present: Collection[str]) -> bool:
        """Tell whether one split is to be read. If not, the data set is read whole."""
        if self.asked not in (None, EVERY_SPLIT) and self.name not in present:
            others = f"It has {quoted(sorted(present), 6)}." if present else "Leave the split out."
            raise ValueError(f"The data set has no split {self.asked!r}. {others}")
        return self.asked != EVERY_SPLIT and self.name in present

    def of_files(self, files: list[Path], folder: Path) -> list[Path]:
        """Choose among files that lie in folders such as `train` and `Validation`."""
        return self.of({file: usual_split(*file.relative_to(folder).parent.parts) for file in files})

    def of(self, splits: Mapping[Member, str | None]) -> list[Member]:
        is_split = self.among({name for name in splits.values() if name})
        return [member for member, name in splits.items() if name == self.name or not is_split]


def usual_split(*words: str) -> str | None:
    """Return "train", "val" or "test" for the first word that is some tool's name for one of them."""
    return next((found[1].lower() for word in words if (found := _USUAL_SPLIT.fullmatch(word))), None)


def split_name(word: str) -> str:
    return usual_split(word) or word


def label_bytes(file: Path) -> bytes:
    """Return a label file's bytes, or enough of a huge one for its reader to refuse it."""
    with file.open("rb") as opened:
        return opened.read(min(file.stat().st_size, MAX_LABEL_BYTES) + 1)


def around_rotated(box: list[float], degrees: float) -> list[float]:
    """Return the box around one that is turned about its centre. CVAT gives the angle as an attribute."""
    if not math.isfinite(degrees) or not degrees % 180:
        return box
    left, top, right, bottom = box
    cos, sin = (abs(ratio(math.radians(degrees))) for ratio in (math.cos, math.sin))
    x, y, across, down = (left + right) / 2, (top + bottom) / 2, (right - left) / 2, (bottom - top) / 2
    across, down = across * cos + down * sin, across * sin + down * cos
    return [x - across, y - down, x + across, y + down]


def check_size(
    picture: Path, stated: Sequence[float], size: Size, labels: Iterable[Detection], are_upright: bool = False
) -> None:
    """Refuse labels for another size. A turned photo's stored size will do, if its boxes are upright."""
    if not all(stated) or tuple(stated) == size:  # Tools write 0 for a size that they don't know.
        return
    cause = f"It gives {picture.name} {stated[0]:g} x {stated[1]:g} pixels, but that picture, upright, "
    cause += f"has {size[0]} x {size[1]}."
    if tuple(stated) != size[::-1] or not _is_turned(picture):
        raise ValueError(cause)
    corners = [label.box[2:] for label in labels]
    fit_stored = all(right <= stated[0] + 1 and bottom <= stated[1] + 1 for right, bottom in corners)
    if corners and fit_stored and not are_upright:
        raise ValueError(
            f"{cause} Its boxes could be on the photo as it is stored, or as its EXIF tag turns it. "
            "If stored, remove the tag. If turned, swap the width and height in this file."
        )


def _is_turned(picture: Path) -> bool:
    data = picture.read_bytes()
    header = header_of(io.BytesIO(data), str(picture))
    return bool(header) and orientation_of(header, data) > 4
