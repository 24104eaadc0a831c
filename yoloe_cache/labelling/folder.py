"""The folder that a run writes to: whole files only, never over an input or another source's outputs."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cache_core.files import replacing
from yoloe_cache.labelling.formats import FORMATS
from yoloe_cache.labelling.sources import Source, absolute

# A line of JSON for each file that we wrote: its name and its source, or only its name.
RECORD = ".yoloe-cache-outputs"


class OutputFolder:
    def __init__(self, path: Path, formats: Sequence[str], is_wanted: Callable[[str], bool]) -> None:
        """`is_wanted` tells whether this run's folders and globs cover a path."""
        self.path = path
        self._is_wanted = is_wanted
        self._places = [place for name in formats for place in FORMATS[name].places]
        self._real = path.resolve()
        self._record = path / RECORD
        self._earlier: dict[str, str | None] = {}
        self._written: dict[str, str | None] = {}
        self._inputs: set[str] = set()
        with suppress(FileNotFoundError), self._record.open("rb") as lines:
            for line in lines:
                with suppress(ValueError):  # A killed run may have left half a line.
                    entry = json.loads(line)
                    name, source = entry if isinstance(entry, list) else (entry, None)
                    self._earlier[str(name)] = source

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
    def writing(self, name: str, source: Source | None = None) -> Iterator[Path]:
        """A draft, which becomes the file of that name if the block finishes."""
        target = self.path / name
        if str(target.resolve()) in self._inputs:
            raise ValueError(f"{target} is a link to an input. Remove it, or choose another folder.")
        self.check_is_ours(name)
        origin, former = absolute(source.path) if source else None, self._earlier.get(name)
        if origin and former and target.exists() and self._is_another_file(former):
            raise ValueError(
                f"{target} was made from {former}, and {origin} would replace it. Choose another folder."
            )
        target.parent.mkdir(parents=True, exist_ok=True)
        self._written[name] = origin
        if name not in self._earlier or former != origin:
            with self._record.open("a") as record:
                record.write(json.dumps([name, origin]) + "\n")
        with replacing(target) as draft:
            yield draft

    def remove(self, name: str) -> None:
        target = self.path / name
        if target.parent.resolve().is_relative_to(self._real) and str(target.resolve()) not in self._inputs:
            target.unlink(missing_ok=True)

    def keeps_others(self, place: str) -> bool:
        """Whether outputs of sources that this run doesn't read will stay there."""
        return any(
            source
            and name.startswith(f"{place}/")
            and not self._is_wanted(source)
            and (self.path / name).exists()
            for name, source in self._earlier.items()
        )

    def finish(self) -> None:
        """In these formats, delete the outputs of wanted sources that are gone or now have other outputs."""
        redone = set(self._written.values())
        stale = {
            name
            for name, source in self._earlier.items()
            if source and name not in self._written and name.split("/")[0] in self._places
            if source in redone or (self._is_wanted(source) and _is_gone(source))
        }
        for name in stale:
            self.remove(name)
            with suppress(OSError):  # Not empty.
                os.removedirs((self.path / name).parent)
        if stale:
            with replacing(self._record) as draft:
                kept = [entry for entry in (self._earlier | self._written).items() if entry[0] not in stale]
                draft.write_text("".join(json.dumps(entry) + "\n" for entry in kept))

    def _is_another_file(self, former: str) -> bool:
        """One that this run reads gets a new name, as a.jpg's labels do when a.png appears."""
        return Path(former).exists() and str(Path(former).resolve()) not in self._inputs


def _is_gone(file: str) -> bool:
    try:
        os.lstat(file)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
