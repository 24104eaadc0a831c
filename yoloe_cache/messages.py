"""Users' names in an error or a warning."""

from collections.abc import Sequence


def quoted(names: Sequence[str], limit: int = 3) -> str:
    """The first few names, for a message."""
    shown = ", ".join(repr(name if len(name) <= 60 else name[:57] + "...") for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"
