"""An export, which is a run of `label` in the background."""

import threading
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from cache_core.console import printable
from yoloe_cache.labelling.formats import FORMATS, checked_formats
from yoloe_cache.labelling.run import Report


class Export(threading.Thread):
    """Calls `label` with the formats and a `progress`. `status` is what the page shows of it."""

    def __init__(
        self,
        label: Callable[..., Report],
        formats: Sequence[str],
        folder: Path,
        on_change: Callable[[], None],
    ) -> None:
        super().__init__()
        self._label, self._formats, self._folder = label, checked_formats(formats), folder
        self._is_cancelled, self._on_change = False, on_change
        self.status: dict[str, Any] = {"running": True, "done": 0, "total": 0, "error": None, "files": []}
        self._tell(folder=printable(str(folder.absolute())))

    def run(self) -> None:
        try:
            skipped = self._label(formats=self._formats, progress=self._progress).skipped
            places = (place for name in self._formats for place in FORMATS[name].places)
            self._tell(files=[place for place in places if (self._folder / place).exists()])
            for path, cause in islice(skipped.items(), 1):
                self._tell(
                    error=printable(f"Written without {len(skipped):,} files, such as {path}: {cause}.")
                )
        except Exception as error:  # Only the page is there to be told.
            self._tell(error=printable(str(error)))
        self._tell(running=False)

    def cancel(self) -> None:
        self._is_cancelled = True
        self.join()

    def _progress(self, done: int, total: int) -> None:
        if self._is_cancelled:
            raise InterruptedError("The server was stopped.")
        self._tell(done=done, total=total)

    def _tell(self, **news: object) -> None:
        self.status = self.status | news
        self._on_change()
