"""Bringing an earlier release's output folder to today's journal. No other module knows their layouts."""

import json
import os
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from yoloe_cache.labelling.edits import Edit, stated
from yoloe_cache.labelling.formats import FORMATS, format_of
from yoloe_cache.labelling.label_files import COCO_FORMATS, content_of, digest_of_labels, is_label_file
from yoloe_cache.labelling.model import Basis, Entry, Export, Prediction, Setup, Target, Version
from yoloe_cache.labelling.records import Detection
from yoloe_cache.media.own_files import JOURNAL, read_former_record

# Version 1 kept a split only with sources' files, so other formats get that of the run that wrote them.
_FROM_VERSION_1 = """
CREATE TABLE corrections (source INTEGER, frame INTEGER, correction TEXT);
ALTER TABLE wholes ADD COLUMN settings TEXT;
ALTER TABLE wholes ADD COLUMN split REAL;
UPDATE wholes SET settings = (
    SELECT settings FROM files WHERE instr(CAST(name AS TEXT) || '/', CASE format
        WHEN 'coco' THEN 'coco.json' WHEN 'csv' THEN 'detections.csv' WHEN 'html' THEN 'index.html'
        ELSE format END || '/') = 1
    ORDER BY run DESC
);
UPDATE wholes SET split = (
    SELECT value FROM sources, json_each(facts, '$.formats')
    WHERE json_extract(facts, '$.settings') = wholes.settings AND json_each.key = wholes.format
    UNION ALL
    SELECT value FROM sources, json_each(facts, '$.formats')
    WHERE json_extract(facts, '$.settings') = wholes.settings
);
UPDATE sources SET facts = json_set(
    facts,
    '$.is_whole', json(iif(json_extract(facts, '$.digest') IS NULL, 'false', 'true')),
    '$.has_masks', json('false')  -- Its polygons lack a row and a column.
)
"""
_TABLES = "settings", "sources", "records", "files", "wholes", "corrections", "decisions"
COPY_SECONDS = 2  # Files that were copied together may be this far apart in age.

Row = tuple[Any, ...]


def migrate(
    db: sqlite3.Connection,
    folder: Path,
    version: int,
    schema: Iterable[str],
    encoded: Callable[[object], str],
) -> None:
    """Make today's tables from those of `version`, which is 0 if there are none. The caller commits."""
    for statement in _FROM_VERSION_1.split(";") if version == 1 else ():
        db.execute(statement)
    old = defaultdict[str, list[Row]](list)
    for (table,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
        if table in _TABLES:
            old[table] = db.execute(f"SELECT * FROM {table}").fetchall() if table != "records" else []
            db.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
    former_tables = list(old)
    for statement in schema:
        db.execute(statement)
    if version:  # A source had one prediction, which gets its id.
        db.execute("INSERT INTO records SELECT * FROM old_records ORDER BY rowid")
        db.execute("UPDATE sqlite_sequence SET name = 'sources' WHERE name = 'old_sources'")
    else:
        _read_former_record(folder, old)
    frames = dict(db.execute("SELECT prediction, count(*) FROM records GROUP BY prediction"))
    for table, row in _Migration(folder, old, frames).rows():
        values = [encoded(value) if isinstance(value, tuple | list | Entry) else value for value in row]
        db.execute(f"REPLACE INTO {table} VALUES ({', '.join('?' * len(row))})", values)
    for table in former_tables:
        db.execute(f"DROP TABLE old_{table}")


def _read_former_record(folder: Path, old: dict[str, list[Row]]) -> None:
    ids: dict[str, int] = {}
    with suppress(FileNotFoundError):
        for name, path in read_former_record(folder):
            old["files"].append((name, path and ids.setdefault(path, len(ids) + 1), None, "", 0))
    old["sources"] = [(id_, json.dumps({"path": path})) for path, id_ in ids.items()]


class _Migration:
    def __init__(self, folder: Path, old: dict[str, list[Row]], frames: dict[int, int]) -> None:
        self._folder, self._old, self._frames = folder, old, frames
        self._setups = {
            key: Setup(dict(json.loads(names)), bool(has_masks), json.loads(provenance))
            for key, names, has_masks, provenance in old["settings"]
        }
        self._targets = {name: Target(key, split) for name, _, key, split in old["wholes"] if key}
        self._facts = {id_: json.loads(facts) for id_, facts in old["sources"]}
        self._files = defaultdict[int | None, list[Row]](list)
        for name, source, *rest in old["files"]:
            self._files[source].append((os.fsdecode(name), *rest))
        self._last_edits: dict[int, int] = {}

    def rows(self) -> Iterator[tuple[str, Row]]:
        yield from (("decisions", row) for row in self._old["decisions"])
        number = 0
        for source, frame, text in self._old["corrections"]:
            for edit in self._edits(source, *json.loads(text)):
                self._last_edits[source] = number = number + 1
                yield "edits", (number, source, None if frame < 0 else frame, edit)
        entries = [self._entry(id_, facts) for id_, facts in self._facts.items()]
        yield from (("sources", (entry.id, entry)) for entry in entries)
        for entry in [*entries, None]:
            for name, *facts in self._files[entry.id if entry else None]:
                key, versions = self._file(name, entry, entries, *facts)
                yield "files", (os.fsencode(name), entry.id if entry else None, key, versions or "")
        yield from (("formats", (name, target, "earlier")) for name, target in self._targets.items())
        yield from (("setups", row) for row in self._setups.items())

    def _edits(self, source: int, size: list[int], found: list[Any], files: Any, *more: Any) -> list[Edit]:
        """Convert a correction. One that decisions made has any label file's correction beneath it."""
        defaults: tuple[Any, ...] = [], [], True, None, None
        rejected, unreviewed_neighbours, fully_labelled, classes, file_edit = more + defaults[len(more) :]
        edits = self._edits(source, *file_edit) if file_edit else []
        objects, wrong, neighbours = (
            [stated(Detection(*d)) for d in rows] for rows in (found, rejected, unreviewed_neighbours)
        )
        if fully_labelled and not classes:
            setup = (
                self._setups.get(self._facts.get(source, {}).get("settings")) or [*self._setups.values()][-1]
            )
            classes = sorted({*setup.names.values(), *(known.name for known in objects)})
        removed, finished = edits[0].objects if edits else [], classes if fully_labelled else []
        edit = Edit((size[0], size[1]), objects, wrong, removed, neighbours, finished, files=files)
        return [*edits, edit._replace(is_decision=not files)]

    def _entry(self, id_: int, facts: dict[str, Any]) -> Entry:
        kept = "path", "name", "stem", "first_name", "digest", "state"
        entry = Entry(id_, **{name: facts[name] for name in kept if name in facts})
        entry.pixels_version, settings = facts.get("pixels_version", 2), facts.get("settings")
        if not entry.digest:
            return entry
        counts = facts["has_masks"], self._frames.get(id_, 0), facts["is_whole"]
        prediction = Prediction(id_, entry.digest, settings or "", *counts, is_lost=not settings)
        entry.latest, entry.is_gone = prediction if settings else None, not settings
        written = {format_of(name): key for name, key, *_ in self._files[id_] if key}
        for name, target in self._targets.items():
            form, made_with = FORMATS[name], written.get(name)
            if not form.has_source_files and settings:
                made_with = target.settings
            if not made_with:
                continue
            lacks_masks = form.uses_masks and self._setups[made_with].has_masks and not prediction.has_masks
            is_lost = made_with != settings or (lacks_masks and name != "images")
            own = prediction._replace(
                settings=made_with, is_lost=is_lost, is_reusable=counts[2] and not is_lost
            )
            last_edit = 0 if name in facts.get("outdated", ()) else self._last_edits.get(id_, 0)
            classes = len(self._setups[target.settings].names) if last_edit else 0
            split = facts["formats"].get(name, target.split)
            files = sum(format_of(file) == name for file, *_ in self._files[id_])
            entry.exports[name] = Export(own, last_edit, entry.name, entry.stem, split, False, classes, files)
        return entry

    def _file(
        self,
        name: str,
        entry: Entry | None,
        entries: list[Entry],
        settings: str | None,
        digests: str,
        run: int,
    ) -> tuple[str, list[Version]]:
        form = format_of(name)
        bases = [
            Basis(
                owner.id,
                0 if export.prediction.is_lost else owner.id,
                export.last_edit,
                owner.name,
                owner.stem,
            )
            for owner in ([entry] if entry else entries if form in COCO_FORMATS else [])
            if (export := owner.exports.get(form))
        ]
        if not entry and run:
            is_coco = form in COCO_FORMATS and settings
            return "earlier", [
                Version(self._coco_digest(name, bases), settings or "", bases)
            ] if is_coco else []
        key = ""
        if entry and (export := entry.exports.get(form)):
            facts = self._facts[entry.id]  # A run with other settings emptied its `formats`.
            is_untouched = export.prediction.is_lost and form not in facts.get("outdated", ())
            key = export.key if is_untouched or form in facts["formats"] else ""
        if not is_label_file(name):
            return key, []
        if entry and digests and not bases:
            bases = [Basis(entry.id, 0, 0, entry.name, entry.stem)]
        settings = settings or self._unknown_setup(form)
        return key, [
            Version(digest, settings, bases if digests else []) for digest in digests.split() or [""]
        ]

    def _coco_digest(self, name: str, bases: list[Basis]) -> str:
        """COCO files had no digest. One that is younger than the journal may hold edits."""
        with suppress(OSError):
            age = (self._folder / name).stat().st_mtime - (self._folder / JOURNAL).stat().st_mtime
            if age < (0 if all(basis.prediction for basis in bases) else COPY_SECONDS):
                return digest_of_labels(content_of(self._folder, name) or b"")
        return ""

    def _unknown_setup(self, form: str) -> str:
        """Make a setup for label files from before the journal, of their data.yaml. Return its key."""
        from yoloe_cache.vocabulary.class_files import read_classes

        key = f"{form} before the journal"
        if key not in self._setups:
            names = {}
            with suppress(ValueError, OSError):
                classes = read_classes(self._folder / form / "data.yaml")
                pairs = zip(classes.ids, classes.prompts, strict=True)
                names = {number: name for number, name in pairs if name != f"unused {number}"}
            self._setups = {key: Setup(names, False, {}), **self._setups}
        return key
