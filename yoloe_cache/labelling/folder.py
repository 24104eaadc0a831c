"""The folder that a run writes to: whole files only, never over an input, and none left from earlier runs."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cache_core.files import replacing

# What each format takes under the folder.
PLACES = {
    "images": "images",
    "yolo": "yolo",
    "yolo-seg": "yolo-seg",
    "coco": "coco.json",
    "csv": "detections.csv",
    "html": "index.html",
}
RECORD = ".yoloe-cache-outputs"  # A name a line, to tell our leftovers from the files of the user.


class OutputFolder:
    def __init__(self, path: Path, formats: Sequence[str]) -> None:
        self.path = path
        self._places = [PLACES[name] for name in formats]
        self._real = path.resolve()
        self._record = path / RECORD
        self._earlier: set[str] = set()
        self._written: set[str] = set()
        self._inputs: set[str] = set()
        with suppress(FileNotFoundError), self._record.open("rb") as lines:
            for line in lines:
                with suppress(ValueError):  # A killed run may have left half a line.
                    self._earlier.add(str(json.loads(line)))

    def wrote(self, file: str) -> bool:
        real = Path(file).resolve()
        return real.is_relative_to(self._real) and real.relative_to(self._real).as_posix() in self._earlier

    def protect(self, inputs: Iterable[str | Path]) -> None:
        places = [(self.path / place).resolve() for place in self._places]
        for file in inputs:
            real = Path(file).resolve()
            if any(map(real.is_relative_to, places)):
                raise ValueError(
                    f"Saving to {self.path} could write over an input, {file}. Choose another folder."
                )
            self._inputs.add(str(real))

    def check_is_ours(self, name: str) -> None:
        """A dataset's own coco.json or data.yaml may be somebody's only copy."""
        if name not in self._earlier and name not in self._written and (self.path / name).exists():
            raise ValueError(
                f"{self.path / name} exists, and no earlier run wrote it. Move it, or choose another folder."
            )

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A draft, which becomes the file of that name if the block finishes."""
        target = self.path / name
        if str(target.resolve()) in self._inputs:
            raise ValueError(f"{target} is a link to an input. Remove it, or choose another folder.")
        self.check_is_ours(name)
        target.parent.mkdir(parents=True, exist_ok=True)
        self._written.add(name)
        if name not in self._earlier:
            with self._record.open("a") as record:
                record.write(json.dumps(name) + "\n")
        with replacing(target) as draft:
            yield draft

    def remove(self, name: str) -> None:
        target = self.path / name
        if target.parent.resolve().is_relative_to(self._real) and str(target.resolve()) not in self._inputs:
            target.unlink(missing_ok=True)

    def finish(self) -> None:
        """Delete what an earlier run wrote in these formats, and this one didn't."""
        stale = {name for name in self._earlier - self._written if name.split("/")[0] in self._places}
        for name in stale:
            self.remove(name)
            with suppress(OSError):  # Not empty.
                os.removedirs((self.path / name).parent)
        if stale:
            with replacing(self._record) as draft:
                kept = sorted((self._earlier | self._written) - stale)
                draft.write_text("".join(json.dumps(name) + "\n" for name in kept))
