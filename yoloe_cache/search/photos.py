"""Which files an index takes."""

import os
import warnings
from functools import cache
from pathlib import Path

from yoloe_cache.labelling.journal import JOURNAL
from yoloe_cache.labelling.sources import Found, absolute, search


def find_photos(given: list[str]) -> Found:
    """`detect`'s sources, less output folders inside them, whose annotated copies would match every time."""
    outputs: dict[str, str] = {}  # Each file's output folder.

    @cache
    def output_folder(folder: str) -> str | None:
        if os.path.exists(Path(folder, JOURNAL)):  # noqa: PTH110 (pathlib's raises in an unreadable folder)
            return folder
        return None if (above := os.path.dirname(folder)) == folder else output_folder(above)  # noqa: PTH120

    def is_output(file: str) -> bool:
        path = absolute(file)
        if folder := output_folder(os.path.dirname(path)):  # noqa: PTH120
            outputs[path] = folder
        return bool(folder)

    found = search(given, is_output)
    for folder in sorted({folder for path, folder in outputs.items() if path not in found.files}):
        warnings.warn(f"Passed over {folder}: it is an output folder. Name it to index it.", stacklevel=3)
    for path in found.passed_over:
        warnings.warn(f"Passed over {path}: folders aren't searched for this kind.", stacklevel=3)
    return found
