"""What `detect` and `search` print: a line for each frame, and a progress bar."""

import json
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from cache_core.console import print_result, printable, results_stream
from yoloe_cache.labelling.records import Record


def progress_bar() -> AbstractContextManager[Callable[[int, int], None] | None]:
    """Give a function that takes the frames done and their total, or None if stderr is no terminal."""
    if not sys.stderr.isatty():
        return nullcontext()
    from yoloe_cache.cli.progress import shown_bar

    return shown_bar()


def print_fault(path: str, cause: str, as_json: bool) -> None:
    print(printable(f"Skipped {path}: {cause}."), file=sys.stderr)
    if as_json:
        _print(json.dumps({"source": path, "error": cause, "detections": []}))


def print_frame(record: Record, as_json: bool, prefix: str = "") -> None:
    source, number = record.source.path, record.number
    if record.is_truncated:
        warnings.warn(
            f"{printable(source)} has more objects than the limit. Raise it with --max-det.", stacklevel=1
        )
    if not as_json:
        counts = ", ".join(
            f"{n} {name}" for name, n in Counter(detection.name for detection in record.detections).items()
        )
        where = source if number is None else f"{source}, frame {number}"
        mark = " (corrected by hand)" if record.is_corrected else ""
        _print(printable(f"{prefix}{where}: {counts or 'nothing found'}{mark}"))
        return
    _print(record.as_json())


def _print(line: str) -> None:
    if results_stream().isatty() and sys.stderr.isatty():
        print(line, file=sys.stderr)  # Through the progress bar, which would otherwise draw over it.
    else:
        print_result(line)
