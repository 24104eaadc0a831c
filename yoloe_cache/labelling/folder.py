"""The folder that writers write to: whole files only, never over an input, an edit or another's outputs."""

import filecmp
import html
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from cache_core.files import replacing
from yoloe_cache.labelling.formats import FORMATS, format_of
from yoloe_cache.labelling.journal import Journal
from yoloe_cache.labelling.label_files import (
    CLASS_LIST,
    COCO_FORMATS,
    content_of,
    digest_of_labels,
    frame_of,
    is_label_file,
    unread_edit,
)
from yoloe_cache.labelling.model import Basis, Entry, File, Version


class Origin(NamedTuple):
    """What the files that are being written are made from."""

    entry: Entry | None = None  # None for files about all sources.
    key: str = "page"
    settings: str = ""
    bases: list[Basis] = []  # noqa: RUF012
    saved: tuple[str, str] | None = None  # A person's own label file, if it says the same as ours would.


class OutputFolder:
    """Writes and deletes files, and lists each in the journal. A job sets the public attributes."""

    def __init__(self, journal: Journal) -> None:
        self.path, self._journal, self._real = journal.folder, journal, journal.folder.resolve()
        self.origins: dict[str, Origin] = {}  # By format.
        self.staying: Mapping[int, Entry] = {}  # By id, those whose files this run doesn't replace.
        self.late_edits: set[str] = set()  # The files in which an edit was met only while writing.
        self.written: set[str] = set()  # The job empties it before each source.
        self._inputs: set[str] = set()
        self._real_folder: Callable[[str], str] = cache(os.path.realpath)

    def protect(self, inputs: Iterable[str | Path], formats: Iterable[str]) -> None:
        roots = [(self.path / root).resolve() for name in formats for root in FORMATS[name].output_roots]
        starts = tuple(f"{root}{os.sep}" for root in roots)
        for file in inputs:
            if ((real := self._real_path(os.fspath(file))) + os.sep).startswith(starts):
                raise ValueError(
                    f"Saving to {self.path} could write over an input, {file}. Choose another folder."
                )
            self._inputs.add(real)

    def _real_path(self, file: str) -> str:
        """Do as `os.path.realpath`, but follow each folder's links only once."""
        parent, name = os.path.split(file)
        is_link = os.path.islink(file)  # noqa: PTH114 (speed)
        return os.path.realpath(file) if is_link else self._real_folder(parent).rstrip(os.sep) + os.sep + name

    def check_is_ours(self, name: str) -> None:
        """Refuse to replace a file that no run wrote, because it may be somebody's only copy."""
        if not self._journal.file(name) and (self.path / name).exists():
            raise ValueError(
                f"{self.path / name} exists, and no earlier run wrote it. Move it, or choose another folder."
            )

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a draft that becomes the file of that name if the block finishes."""
        journal, target, form = self._journal, self.path / name, format_of(name)
        origin, former = self.origins.get(form, Origin()), journal.file(name)
        entry = origin.entry
        if self._real_path(str(target)) in self._inputs:
            raise ValueError(f"{target} is a link to an input. Remove it, or choose another folder.")
        if not entry:
            self.check_is_ours(name)
        elif not former and is_label_file(name) and target.is_file():
            former = self._follow_moved_label(entry, name)
        elif former and former.source not in (None, entry.id) and target.exists():
            self._check_can_take(former, entry)
        target.parent.mkdir(parents=True, exist_ok=True)
        file = File(name, entry.id if entry else None, origin.key)
        self.written.add(name)
        with suppress(_EditedError), replacing(target) as draft:
            yield draft
            if entry and not former and not (target.is_file() and filecmp.cmp(draft, target, shallow=False)):
                self.check_is_ours(name)  # A copy that was renamed with its photo is no loss.
            if is_label_file(name) or (form in COCO_FORMATS and not entry):
                file = self._with_versions(file, former, draft, origin)
            # Before the file, so that a kill leaves none that isn't listed, and none that looks edited.
            journal.put_file(file._replace(key="") if len(file.versions) > 1 else file)
        if len(file.versions) > 1:
            journal.put_file(file._replace(versions=file.versions[-1:]))

    def _with_versions(self, file: File, former: File | None, draft: Path, origin: Origin) -> File:
        """Give the row of a file that people edit its new version, and the one that is still there."""
        if origin.saved:  # It may hold more than we read, such as VOC's `difficult`.
            name, text = origin.saved
            draft.write_bytes(text.encode("latin-1").replace(_filename_tag(name), _filename_tag(file.name)))
        new = Version(digest_of_labels(draft.read_bytes()), origin.settings, origin.bases)
        old = content_of(self.path, file.name) if former and former.versions else None
        if not former or old is None or (digest := digest_of_labels(old)) == new.digest:
            return file._replace(versions=[new])
        is_class_list = not origin.entry and is_label_file(file.name)
        if not is_class_list and unread_edit(self.path, former) is not None:
            # If nothing is known of what it held, it is compared with what it would hold now.
            versions = former.versions if former.versions[-1].bases else [new]
            self._journal.put_file(file._replace(key="", versions=versions))
            self.late_edits.add(file.name)
            raise _EditedError
        there = [version for version in former.versions if version.digest == digest] or former.versions
        return file._replace(versions=[there[-1], new])

    def write_class_list(self, name: str, content: bytes) -> None:
        """Write it, unless it is another's, or says how labelImg numbered an edit that is not yet read."""
        file, there = self._journal.file(name), content_of(self.path, name)
        if not file and there is not None:
            if there.splitlines() != content.splitlines():
                warnings.warn(
                    f"{self.path / name} lists other classes than data.yaml, and edits beside it are read "
                    "with its numbers. Delete it to get ours.",
                    stacklevel=1,
                )
        elif not file or not file.source:  # A picture may be called "classes".
            self.written.add(name)
            is_edited = file and unread_edit(self.path, file) is not None
            beside = self._journal.files_under(name.removesuffix(f"/{CLASS_LIST}")) if is_edited else []
            if all(unread_edit(self.path, other) is None for other in beside if other.source):
                with self.writing(name) as draft:
                    draft.write_bytes(content)

    def label_folders(self, root: str) -> set[str]:
        return {
            file.name.rpartition("/")[0]
            for file in self._journal.files_under(root)
            if file.source and file.versions
        }

    def _follow_moved_label(self, entry: Entry, name: str) -> File | None:
        """Take a file under a source's new name for its label file, if that has left the old name."""
        for file in self._journal.files_of(entry):
            is_same_frame = not entry.source().is_video or frame_of(file.name) == frame_of(name)
            if (
                file.versions
                and format_of(file.name) == format_of(name)
                and is_same_frame
                and not self.has(file)
            ):
                with self._journal.transaction():
                    self._journal.forget_file(file.name)
                    self._journal.put_file(moved := file._replace(name=name))
                return moved
        return None

    def _check_can_take(self, file: File, entry: Entry) -> None:
        target, owner = self.path / file.name, self.staying.get(file.source or 0)
        if owner and Path(owner.path).exists():
            raise ValueError(
                f"{target} was made from {owner.path}, and {entry.path} would replace it. "
                "Choose another folder."
            )
        if unread_edit(self.path, file) is not None:
            raise ValueError(f"{target} was edited by hand for another source than {entry.path}. Move it.")

    def has(self, file: File) -> bool:
        return os.path.exists(f"{self.path}/{file.name}")  # noqa: PTH110 (a Path would double the time)

    def remove(self, name: str) -> None:
        target = self.path / name
        if target.parent.resolve().is_relative_to(self._real) and str(target.resolve()) not in self._inputs:
            target.unlink(missing_ok=True)

    def remove_files(self, files: Iterable[File]) -> None:
        """Delete and forget these, except for edits that are not yet in the journal."""
        for file in files:
            is_class_list = not file.source and is_label_file(file.name)
            if not is_class_list and unread_edit(self.path, file) is not None:
                self.late_edits.add(file.name)
                continue
            self.remove(file.name)
            self._journal.forget_file(file.name)
            with suppress(OSError):  # Not empty.
                os.removedirs((self.path / file.name).parent)


class _EditedError(Exception):
    """Gives up a draft."""


def _filename_tag(name: str) -> bytes:
    return f">{html.escape(PurePosixPath(name).stem, quote=False)}.jpg<".encode("ascii", "xmlcharrefreplace")
