"""Which sources are for training, and which for validation."""

import unicodedata
import warnings
from collections.abc import Iterable
from hashlib import sha256

from yoloe_cache.media.sources import Source

TRAIN, VAL = SUBSETS = ("train", "val")


def name_digest(name: str) -> str:
    """Hash a name. Splits and file names depend on the result, so it must never change."""
    return sha256(name.encode("utf-8", "surrogatepass")).hexdigest()


def subset_of(source: Source, share: float) -> str:
    """Choose a source's subset by its first name, so that renaming it or adding others never moves it."""
    # A copy to or from macOS may recompose accents.
    name = unicodedata.normalize("NFC", source.first_name or source.name)
    return VAL if int(name_digest(name), 16) / 2**256 < share else TRAIN


def warn_if_one_sided(filled: Iterable[str], share: float | None) -> None:
    """Warn if a subset is not among `filled`, the subsets that have sources."""
    empty = set(SUBSETS).difference(filled)
    if share is not None and len(empty) == 1:
        side, change = ("validation", "raise") if VAL in empty else ("training", "lower")
        warnings.warn(
            f"--split {share:g} left the {side} set empty: each image or whole video goes to one side, by "
            f"its name. Add sources or {change} the share before you trust a score.",
            stacklevel=1,
        )
