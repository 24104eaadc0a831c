"""The wording that several errors, warnings and notices share."""

import logging
from collections.abc import Sequence

# Says why a run takes longer than usual. Commands print it; a program sees it at the level INFO.
notices = logging.getLogger("yoloe_cache.notices")


class DamagedExportError(ValueError):
    def __init__(self, origin: object) -> None:
        super().__init__(f"{origin} is missing, damaged or edited. Export the model again.")


def later_format(version: object, readable: int) -> str:
    return f"has format {version}, and this release reads {readable}. Upgrade yoloe-cache."


def quoted(names: Sequence[str], limit: int = 3) -> str:
    """Quote the first few names for a message."""
    shown = ", ".join(repr(name if len(name) <= 60 else name[:57] + "...") for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def aligned(rows: list[list[str]]) -> str:
    """Lay out a table, with its first column to the left and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows)
