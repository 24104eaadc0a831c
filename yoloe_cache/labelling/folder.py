"""The folder that a run writes to: whole files only, never over an input or another source's outputs."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path, PurePosixPath

from blake3 import blake3

from cache_core.files import replacing
from yoloe_cache.labelling.formats import FORMATS
from yoloe_cache.labelling.journal import FORMER_RECORD, Entry, File, Journal
from yoloe_cache.labelling.sources import Source

LABEL_SUFFIXES = (".txt", ".xml")  # Of the files that hold class numbers, and that people correct.


def places_of(formats: Iterable[str]) -> set[str]:
    return {place for name in formats for place in FORMATS[name].places}


def place_of(file: File) -> str:
    return file.name.partition("/")[0]


class OutputFolder:
    def __init__(self, journal: Journal, formats: Sequence[str], keeps_edits: bool) -> None:
        self.path, self.places = journal.folder, places_of(formats)
        self._journal, self._keeps_edits = journal, keeps_edits
        self._settings = ""
        self._real = self.path.resolve()
        self._inputs: set[str] = set()
        self._entries: dict[Source, Entry] = {}
        self._others: dict[int, Entry] = {}

    def wrote(self, file: str) -> bool:
        real = Path(file).resolve()
        return real.is_relative_to(self._real) and bool(
            self._journal.file(real.relative_to(self._real).as_posix())
        )

    def protect(self, inputs: Iterable[str | Path]) -> None:
        places = tuple(f"{(self.path / place).resolve()}{os.sep}" for place in self.places)
        for file in inputs:
            real = os.path.realpath(file)
            if (real + os.sep).startswith(places):
                raise ValueError(
                    f"Saving to {self.path} could write over an input, {file}. Choose another folder."
                )
            self._inputs.add(real)

    def expect(self, settings: str, entries: dict[Source, Entry], others: Iterable[Entry]) -> None:
        """The key of this run's settings, its sources, and those of earlier runs whose outputs stay."""
        self._settings, self._entries = settings, entries
        self._others = {entry.id: entry for entry in others}

    def check_is_ours(self, name: str) -> None:
        """A dataset's own coco.json or data.yaml may be somebody's only copy."""
        if not self._journal.file(name) and (self.path / name).exists():
            raise ValueError(
                f"{self.path / name} exists, and no earlier run wrote it. Move it, or choose another folder."
            )

    @contextmanager
    def writing(self, name: str, source: Source | None = None) -> Iterator[Path]:
        """A draft, which becomes the file of that name if the block finishes, unless an edit is kept."""
        target, former = self.path / name, self._journal.file(name)
        if os.path.realpath(target) in self._inputs:
            raise ValueError(f"{target} is a link to an input. Remove it, or choose another folder.")
        self.check_is_ours(name)
        owner = self._others.get(former.source or 0) if former else None
        if source and owner and target.exists() and Path(owner.path).exists():
            raise ValueError(
                f"{target} was made from {owner.path}, and {source.path} would replace it. "
                "Choose another folder."
            )
        target.parent.mkdir(parents=True, exist_ok=True)
        entry = self._entries.get(source) if source else None
        if entry and former and former.source not in (None, entry.id) and self.is_kept_edit(former):
            raise ValueError(f"{target} was edited by hand for another source than {entry.path}. Move it.")
        file = File(name, entry.id if entry else None, self._settings, "", self._journal.run)
        with replacing(target) as draft:
            yield draft
            if entry and name.endswith(LABEL_SUFFIXES):
                file = file._replace(digests=self._settle_label(draft, former))
            self._journal.put_file(file)  # Before the file, so that a kill leaves none that isn't listed.

    def _settle_label(self, draft: Path, former: File | None) -> str:
        """Put any edit that must be kept in the draft. Returns the digests that will mean "not edited"."""
        new = _digest(draft.read_bytes())
        content = self._content(former) if former else None
        if former is None or content is None:
            return new
        old = _digest(content)
        if old in former.digests:
            return f"{new} {old}"  # After a kill either may be there.
        if self._keeps_edits and (former.digests or old != new):
            draft.write_bytes(content)
            return former.digests
        return new

    def is_kept_edit(self, file: File) -> bool:
        """A label file from before the journal has no digest, so it may have been edited."""
        content = self._content(file) if self._keeps_edits and file.name.endswith(LABEL_SUFFIXES) else None
        return content is not None and _digest(content) not in file.digests

    def _content(self, file: File) -> bytes | None:
        with suppress(FileNotFoundError):
            return (self.path / file.name).read_bytes()
        return None

    def has(self, file: File) -> bool:
        return os.path.exists(f"{self.path}/{file.name}")  # noqa: PTH110 (a Path would double the time)

    def labels_of(self, entry: Entry | None) -> Iterator[File]:
        """Its label files in this run's formats."""
        for file in self._journal.files_of(entry):
            if file.name.endswith(LABEL_SUFFIXES) and place_of(file) in self.places and self.has(file):
                yield file

    def keeps_others(self, place: str) -> bool:
        """Whether files of other sources, or labels from before the journal, will stay there."""
        files = chain.from_iterable(map(self._journal.files_of, self._others.values()))
        if self._keeps_edits and (self.path / FORMER_RECORD).exists():
            labels = chain.from_iterable(map(self.labels_of, [None, *self._entries.values()]))
            files = chain(files, (file for file in labels if not file.settings))
        return any(file.name.startswith(f"{place}/") and self.has(file) for file in files)

    def remove(self, name: str) -> None:
        target = self.path / name
        if target.parent.resolve().is_relative_to(self._real) and str(target.resolve()) not in self._inputs:
            target.unlink(missing_ok=True)

    def remove_stale(self, entry: Entry, places: Collection[str]) -> None:
        """Delete its files there that this run didn't write. An edit moves to the file's new name."""
        journal = self._journal
        stale = [one for one in journal.files_of(entry) if one.run != journal.run and place_of(one) in places]
        for file in stale:
            if self.is_kept_edit(file):
                if not (successor := self._successor(entry, file)):
                    continue
                (self.path / file.name).replace(self.path / successor.name)
                journal.put_file(successor._replace(digests=file.digests))
            self.remove(file.name)
            journal.forget_file(file.name)
            with suppress(OSError):  # Not empty.
                os.removedirs((self.path / file.name).parent)

    def _successor(self, entry: Entry, file: File) -> File | None:
        """The same label under a new root or split. A frame's ends in the same number."""
        is_video = Source(entry.path, entry.name, entry.stem).is_video
        stem = PurePosixPath(file.name).stem
        number = stem[len(stem.rstrip("0123456789")) :] if is_video else ""
        for new in self.labels_of(entry):
            is_alike = place_of(new) == place_of(file) and PurePosixPath(new.name).stem.endswith(number)
            if is_alike and new.run == self._journal.run and not self.is_kept_edit(new):
                return new
        return None


def _digest(content: bytes) -> str:
    return blake3(content).hexdigest(16)
