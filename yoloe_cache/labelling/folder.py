"""The folder that a run writes to: whole files only, never over an input, an edit or another's outputs."""

import filecmp
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

from cache_core.files import replacing
from yoloe_cache.labelling.formats import FORMATS
from yoloe_cache.labelling.journal import File, Journal, SourceEntry
from yoloe_cache.labelling.label_files import (
    LABEL_SUFFIXES,
    content_of,
    frame_of,
    is_edit,
    label_digest,
    place_of,
    unread_edit,
)
from yoloe_cache.media.own_files import FORMER_RECORD
from yoloe_cache.media.sources import Source

_OTHER_SIDE = {"train": "val", "val": "train"}


def places_of(formats: Iterable[str]) -> set[str]:
    return {place for name in formats for place in FORMATS[name].places}


class OutputFolder:
    """Writes and deletes the files of an output folder. A job sets the public attributes first."""

    def __init__(self, journal: Journal) -> None:
        self.path, self._journal = journal.folder, journal
        self.settings = ""  # The key of those that files are being written with.
        self.entries: Mapping[Source, SourceEntry] = {}  # Every source that may be written.
        self.staying: Mapping[int, SourceEntry] = {}  # By id, those whose files this run doesn't replace.
        self.own_file: Callable[[SourceEntry, str], bytes | None] = lambda entry, name: None
        self.late_edits: set[SourceEntry] = set()  # Sources with an edit that was met only while writing.
        self._real = self.path.resolve()
        self._inputs: set[str] = set()

    def wrote(self, file: str) -> bool:
        real = Path(file).resolve()
        return real.is_relative_to(self._real) and bool(
            self._journal.file(real.relative_to(self._real).as_posix())
        )

    def protect(self, inputs: Iterable[str | Path], formats: Iterable[str]) -> None:
        places = tuple(f"{(self.path / place).resolve()}{os.sep}" for place in places_of(formats))
        for file in inputs:
            real = os.path.realpath(file)
            if (real + os.sep).startswith(places):
                raise ValueError(
                    f"Saving to {self.path} could write over an input, {file}. Choose another folder."
                )
            self._inputs.add(real)

    def check_is_ours(self, name: str) -> None:
        """Refuse to replace a file that no run wrote, because it may be somebody's only copy."""
        if not self._journal.file(name) and (self.path / name).exists():
            raise ValueError(
                f"{self.path / name} exists, and no earlier run wrote it. Move it, or choose another folder."
            )

    @contextmanager
    def writing(self, name: str, source: Source | None = None) -> Iterator[Path]:
        """Yield a draft that becomes the file of that name if the block finishes."""
        journal, target, former = self._journal, self.path / name, self._journal.file(name)
        if os.path.realpath(target) in self._inputs:
            raise ValueError(f"{target} is a link to an input. Remove it, or choose another folder.")
        entry = self.entries.get(source) if source else None
        if entry and not former and name.endswith(LABEL_SUFFIXES) and target.is_file():
            former = self._follow_moved_label(entry, name)
        if not entry:
            self.check_is_ours(name)
        if source and former and former.source not in (None, entry and entry.id) and target.exists():
            self._check_can_take(former, source)
        target.parent.mkdir(parents=True, exist_ok=True)
        file = File(name, entry.id if entry else None, self.settings, "", journal.run)
        former_digest = ""
        with replacing(target) as draft:
            yield draft
            if entry and not former and not (target.is_file() and filecmp.cmp(draft, target, shallow=False)):
                self.check_is_ours(name)  # A copy that was renamed with its photo is no loss.
            if entry and name.endswith(LABEL_SUFFIXES):
                file, former_digest = self._settle_label(entry, file, draft, former)
            # Before the file, so that a kill leaves none that isn't listed, and none that looks edited.
            journal.put_file(file._replace(digests=f"{file.digests} {former_digest}".strip()))
        if former_digest:
            journal.put_file(file)

    def follow_changed_sides(self, entry: SourceEntry) -> None:
        """Follow the YOLO files that a person moved across the split, so that none is on both sides."""
        journal = self._journal
        is_split = any(split is not None for split in entry.formats.values())
        for file in list(journal.files_of(entry)) if is_split or entry.outdated else ():
            parts = file.name.split("/", 3)
            if len(parts) == 4 and parts[2] in _OTHER_SIDE and not self.has(file):
                moved = file._replace(name="/".join([*parts[:2], _OTHER_SIDE[parts[2]], parts[3]]))
                if self.has(moved) and not journal.file(moved.name):
                    with journal.transaction():
                        journal.forget_file(file.name)
                        journal.put_file(moved)
                        journal.outdate(entry)

    def _follow_moved_label(self, entry: SourceEntry, name: str) -> File | None:
        """Take a file under a source's new name for its label file, if that has left the old name."""
        for file in list(self._journal.files_of(entry)):
            is_same_kind = place_of(file.name) == place_of(name) and file.name.endswith(LABEL_SUFFIXES)
            if is_same_kind and frame_of(entry, file.name) == frame_of(entry, name) and not self.has(file):
                with self._journal.transaction():
                    self._journal.forget_file(file.name)
                    self._journal.put_file(moved := file._replace(name=name))
                return moved
        return None

    def _check_can_take(self, file: File, source: Source) -> None:
        target, owner = self.path / file.name, self.staying.get(file.source or 0)
        if owner and Path(owner.path).exists():
            raise ValueError(
                f"{target} was made from {owner.path}, and {source.path} would replace it. "
                "Choose another folder."
            )
        if unread_edit(self._journal, file) is not None:
            raise ValueError(f"{target} was edited by hand for another source than {source.path}. Move it.")

    def _settle_label(
        self, entry: SourceEntry, file: File, draft: Path, former: File | None
    ) -> tuple[File, str]:
        """Put any file of a person's in the draft. Return its row, and the digest that it replaces."""
        if (own := self.own_file(entry, file.name)) is not None:
            draft.write_bytes(own)
        new = draft.read_bytes()
        old = content_of(self._journal, file.name) if former else None
        if former and old is not None and old != new and is_edit(former, old):
            draft.write_bytes(old)
            self.late_edits.add(entry)
            return file._replace(digests=former.digests, settings=former.settings or file.settings), ""
        replaced = "" if old is None or old == new else label_digest(old)
        return file._replace(digests=label_digest(new)), replaced

    def decision_times(self) -> dict[tuple[str, int | None], list[int]]:
        """Return, by content digest and frame, the times of the review page's decisions that were read."""
        times: dict[tuple[str, int | None], list[int]] = {}
        for _, frame, digest, time in self._journal.decisions():
            times.setdefault((digest, frame), []).append(time)
        return times

    def has(self, file: File) -> bool:
        return os.path.exists(f"{self.path}/{file.name}")  # noqa: PTH110 (a Path would double the time)

    def labels_of(self, entry: SourceEntry | None, places: Collection[str]) -> Iterator[File]:
        for file in self._journal.files_of(entry):
            if file.name.endswith(LABEL_SUFFIXES) and place_of(file.name) in places and self.has(file):
                yield file

    def keeps_others(self, place: str) -> bool:
        """Tell whether files of other sources, or labels from before the journal, will stay there."""
        files = chain.from_iterable(map(self._journal.files_of, self.staying.values()))
        if (self.path / FORMER_RECORD).exists():
            labels = (file for one in [None, *self.entries.values()] for file in self.labels_of(one, [place]))
            files = chain(files, (file for file in labels if not file.settings and not file.digests))
        return any(place_of(file.name) == place and self.has(file) for file in files)

    def remove(self, name: str) -> None:
        target = self.path / name
        if target.parent.resolve().is_relative_to(self._real) and str(target.resolve()) not in self._inputs:
            target.unlink(missing_ok=True)

    def remove_files(self, entry: SourceEntry, is_unwanted: Callable[[File], bool]) -> None:
        """Delete the chosen files of a source, except edits that are not yet in the journal."""
        for file in list(filter(is_unwanted, self._journal.files_of(entry))):
            if unread_edit(self._journal, file) is not None:
                self.late_edits.add(entry)
                continue
            self.remove(file.name)
            self._journal.forget_file(file.name)
            with suppress(OSError):  # Not empty.
                os.removedirs((self.path / file.name).parent)
