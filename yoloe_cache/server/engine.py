"""The one detector that the page and the HTTP API share."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from yoloe_cache.detection.detector import Detector
from yoloe_cache.vocabulary.prompts import Classes
from yoloe_cache.vocabulary.vocabulary import Vocabulary


@dataclass
class Engine:
    """Holds the detector with the command's options, and lets work that someone waits for go first.

    Attributes:
        settings: As `Detector.detect` takes them.
        given: The command's classes, or the path of its class file or NPZ.
        own: With photos, returns the page's classes as taught so far, and the settings that go with them.
    """

    detector: Detector
    settings: dict[str, Any] = field(default_factory=dict)
    template: str | None = None
    given: Classes | Path | None = None
    own: Callable[[], tuple[Vocabulary, dict[str, Any]]] | None = None

    def __post_init__(self) -> None:
        self.detector.settings(**self.settings)  # Refuses bad ones before the first request.
        self._urgent, self._turn = 0, threading.Condition()

    @contextmanager
    def urgent(self) -> Iterator[None]:
        """Pause the pass through the folder while the block runs."""
        with self._turn:
            self._urgent += 1
        try:
            yield
        finally:
            with self._turn:
                self._urgent -= 1
                self._turn.notify_all()

    def give_way(self) -> None:
        """Wait until nothing is urgent."""
        with self._turn:
            self._turn.wait_for(lambda: not self._urgent)
