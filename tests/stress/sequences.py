"""After any sequence of runs, corrections, renames and kills, each format equals a fresh export with its own
settings, plus the corrections. Run it with `python -m tests.stress.sequences`.
"""

import itertools
import json
import os
import shutil
import tempfile
import time
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from unittest import mock

import click
import cv2
import hypothesis
import numpy as np
from blake3 import blake3
from hypothesis import HealthCheck, Phase, note
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from tests.stress.corrections import (
    CELLS,
    CLASSES,
    GREY_STEP,
    HEIGHT,
    SIZES,
    WIDTH,
    Label,
    Photo,
    ScriptedDetector,
    Settings,
    Verdict,
    box_in,
    cell_of,
)
from tests.stress.label_files import formats_in
from yoloe_cache import label

STEMS, MAX_PHOTOS, STEPS_IN_A_SEQUENCE = "abcde", 12, 25
EDITABLE = "yolo", "yolo-seg", "voc", "coco", "cvat"
CLASS_LISTS = [CLASSES[:2], CLASSES[1::-1], CLASSES[:1], *itertools.permutations(CLASSES)]
SETTINGS = st.builds(
    Settings,
    st.sampled_from(CLASS_LISTS),
    st.sampled_from([0.3, 0.1, 0.6]),
    st.sampled_from(SIZES),
    st.sampled_from([False] * 5 + [True]),
)
FORMATS = st.lists(st.sampled_from([*EDITABLE, "csv", "html"]), min_size=1, max_size=3, unique=True)
RUNS = st.tuples(FORMATS, st.none() | SETTINGS, st.booleans())  # None repeats the last run's settings.
THEN = st.none() | RUNS  # Most steps show their effect only after a run.
PICK = st.integers(0, 59)  # Chooses among what is there, so that a sequence stays valid while it shrinks.


class Killed(BaseException):
    pass


@cache
def jpeg(number):
    return cv2.imencode(".jpg", np.full((HEIGHT, WIDTH, 3), number * GREY_STEP, np.uint8))[1].tobytes()


def picked(choices, pick):
    choices = list(choices)
    return choices[pick % len(choices)] if choices else None


def agree(found, expected):
    """Compare labels, but for what either side doesn't know."""
    found, expected = (sorted(labels, key=lambda label: label.box) for labels in (found, expected))
    pairs = (pair for labels in zip(found, expected, strict=False) for pair in zip(*labels, strict=True))
    return len(found) == len(expected) and all(None in pair or pair[0] == pair[1] for pair in pairs)


@dataclass
class Export:
    settings: list[Settings]  # More than one after a kill, when each picture may have any of them.
    photos: dict[str, Photo] = field(default_factory=dict)  # By stem, as the last whole run left them.
    # A corrected photo that was away keeps its prediction until a run names the format with it there.
    earlier: dict[Photo, list[Settings]] = field(default_factory=dict)
    is_behind: bool = False  # Whether a run has said that it must be named again.


@dataclass
class Unread:
    """What a person did to a photo since the last whole run."""

    edited_cell: int | None = None
    has_decision: bool = False
    is_closed: bool = False  # Whether more work on it would have no single right outcome.


class Sequences(RuleBasedStateMachine):
    def __init__(self, detector, counts):
        super().__init__()
        self.detector, self.counts = detector, counts
        self.root = Path(tempfile.mkdtemp())
        self.sources, self.out = self.root / "in", self.root / "out"
        self.sources.mkdir()
        self.files = formats_in(self.out)
        self.photos, self.away = {}, {}  # By stem. Those that are away were corrected and then deleted.
        self.exports, self.unread = {}, {}
        self.numbers, self.clock = itertools.count(), itertools.count(1)
        self.is_interrupted = self.has_moves = False
        self.editable_after_kill = set()

    def teardown(self):
        shutil.rmtree(self.root)

    def did(self, kind, *details):
        self.counts[kind] += 1
        note(f"#   {kind} {' '.join(map(str, details))}")

    # Runs

    @initialize(formats=FORMATS, settings=SETTINGS, with_page=st.sampled_from([True, True, False]))
    def begin(self, formats, settings, with_page):
        for stem in STEMS[:3]:
            self.put(stem, Photo(next(self.numbers)))
        self.label([*formats, *["html"] * with_page], settings._replace(only_reviewed=False), False)

    @rule(run=RUNS)
    def run(self, run):
        if run:
            self.label(*run)

    @rule(run=RUNS, writes=st.integers(0, 24), then=THEN)
    def kill(self, run, writes, then):
        self.label(*run, killed_at=writes)
        self.run(then)

    def label(self, formats, settings, resume, killed_at=None):
        settings = settings or self.settings
        if settings.only_reviewed:
            formats = [name for name in formats if name != "html"] or ["yolo"]
        options = {"conf": settings.conf, "imgsz": settings.imgsz, "resume": resume}
        options |= {"only_reviewed": True} if settings.only_reviewed else {}
        before = self.contents()
        killing = nullcontext() if killed_at is None else self.killing(killed_at)
        try:
            with killing, warnings.catch_warnings(record=True, action="always") as notices:
                classes = list(settings.classes)
                report = label(
                    self.detector, self.sources, classes, save_dir=self.out, formats=formats, **options
                )
        except Killed:
            self.did("kill", formats, settings, f"{resume=}", f"at {killed_at}")
            self.interrupted(formats, settings)
        except ValueError:
            self.did("refusal", formats, settings, f"{resume=}")
            if not self.may_refuse(formats, settings):
                raise
            assert self.contents() == before, "A run that was refused changed files."
            self.close_unread()
        else:
            self.did("run", formats, settings, f"{resume=}")
            assert not report.skipped
            self.finished(formats, settings, " ".join(str(notice.message) for notice in notices))

    def may_refuse(self, formats, settings):
        """A corrected class is missing, or label files that stay would be renumbered, or nothing is left."""
        photos = [*self.photos.values(), *self.away.values()]
        if any(photo.persons_classes - set(settings.classes) for photo in photos):
            return True
        if settings.only_reviewed and not any(p.is_reviewed(settings.classes) for p in self.photos.values()):
            return True
        earlier = [old for name in formats if name in self.exports for old in self.exports[name].settings]
        return bool(self.away) and any(settings.classes[: len(old.classes)] != old.classes for old in earlier)

    def contents(self):
        files = (file for file in self.out.rglob("[!.]*") if file.is_file())
        return {file: file.read_bytes() for file in files}

    @contextmanager
    def killing(self, moment):
        """Leave the folder as it was just before or after some file was replaced, with no cleaning up."""
        moments, replace, frozen = itertools.count(), os.replace, self.root / "frozen"

        def maybe_die():
            if next(moments) == moment:
                # Drafts are swept once their process is gone, and this one lives on.
                shutil.copytree(self.out, frozen, ignore=shutil.ignore_patterns("*-shm", ".draft-*"))
                raise Killed

        def replacing(source, target, **options):
            if not Path(target).is_relative_to(self.out):
                return replace(source, target, **options)
            maybe_die()
            replace(source, target, **options)
            return maybe_die()

        try:
            with mock.patch("os.replace", replacing):
                yield
        finally:
            if frozen.exists():
                shutil.rmtree(self.out)
                frozen.rename(self.out)

    def close_unread(self):
        for unread in self.unread.values():
            unread.is_closed = True

    def interrupted(self, formats, settings):
        self.settings = settings
        for name in formats:
            self.exports.setdefault(name, Export([])).settings.append(settings)
        self.is_interrupted = True
        self.close_unread()
        # Otherwise not even a person could tell which picture and classes a label file is about.
        self.editable_after_kill = set() if self.has_moves else {"yolo", "yolo-seg", "voc"}
        for name, export in self.exports.items():
            if export.photos:
                self.files[name].read(CLASSES)  # Every file is whole.

    def finished(self, formats, settings, notices):
        self.settings = settings
        for name in formats:
            earlier = self.exports[name].earlier if name in self.exports else {}
            earlier = {photo: earlier[photo] for photo in self.away.values() if photo in earlier}
            self.exports[name] = Export([settings], dict(self.photos), earlier)
        self.unread, self.is_interrupted, self.has_moves = {}, False, False
        for photo in self.photos.values():
            photo.show_on_a_new_page()
        for name, export in self.exports.items():
            if f"can't carry over. Add --format {name} " in notices and self.may_be_behind(export):
                export.photos, export.is_behind = {}, True
            else:
                self.check(name, export)

    def may_be_behind(self, export):
        """Only the model can complete a format that a kill left half made, or whose photo was replaced."""
        held, known = set(export.photos.values()), {*self.photos.values(), *self.away.values()}
        return export.is_behind or len(export.settings) > 1 or bool(held - known and known - held)

    def check(self, name, export):
        files = self.files[name]
        if not files.marker.exists():
            is_empty = not any(self.must_hold(export, photo) for photo in self.photos.values())
            assert is_empty or len(export.settings) > 1, f"{name} has no {files.marker.name}."
            export.photos = {}
            return
        classes = None if name == "csv" else files.classes()
        assert classes in [None, *(settings.classes for settings in export.settings)]
        found, held = files.read(classes), {}
        assert not found.keys() - self.photos.keys() - self.away.keys(), f"{name} has a photo that is gone."
        for stem, photo in self.photos.items():
            only_reviewed = export.settings[-1].only_reviewed
            earlier = (old._replace(only_reviewed=only_reviewed) for old in export.earlier.get(photo, ()))
            candidates = [*export.settings, *earlier]
            allowed = [s for s in candidates if not s.only_reviewed or photo.is_reviewed(s.classes)]
            if stem not in found and not self.must_hold(export, photo):
                continue
            # Another picture took the name, and only a run that names the format has the model look at it.
            if (former := export.photos.get(stem)) and self.is_replaced(former, photo, export):
                photo = former
            assert stem in found or name == "csv", f"{name} lacks {stem}."
            assert allowed, f"{name} has {stem}, which nobody finished."
            expected = [list(photo.labels(settings).values()) for settings in allowed]
            is_right = any(agree(found.get(stem, []), labels) for labels in expected)
            assert is_right, f"{name} has for {stem}\n{found.get(stem)}, and not\n{expected}"
            held |= {stem: photo} if stem in found else {}
            if files.images:
                assert (files.images / f"{stem}.jpg").read_bytes() == jpeg(photo.number)
        if files.images:
            copies = {file.stem for file in files.images.glob("*.jpg")}
            assert copies - self.away.keys() == found.keys() - self.away.keys(), f"{name} has stray images."
        export.photos = held

    def is_replaced(self, former, photo, export):
        return former not in self.photos.values() and photo not in export.photos.values()

    def must_hold(self, export, photo):
        """A format that a run doesn't name need not take in new photos, but it loses none."""
        is_wanted = all(not s.only_reviewed or photo.is_reviewed(s.classes) for s in export.settings)
        return is_wanted and photo in export.photos.values()

    # A person's work

    @rule(which=PICK, cell=st.integers(0, CELLS - 1), change=PICK, then=THEN)
    def edit(self, which, cell, change, then):
        """Add, delete, move or relabel an object in a label file."""
        choices = [
            (name, stem, photo)
            for name, export in self.exports.items()
            for stem, photo in export.photos.items()
            if self.can_edit(name, stem, photo, cell)
        ]
        if choices:
            name, stem, photo = picked(choices, which)
            files, classes = self.files[name], self.exports[name].settings[0].classes
            labels = {cell_of(label.box): label for label in files.read(classes)[stem]}
            new = picked(self.changes(labels.get(cell), cell, classes), change)
            self.did("edit", name, stem, labels.get(cell), "to", new)
            files.edit(stem, classes, cell, new)
            known = photo.labels(self.exports[name].settings[0])
            outlined = {place for place in known if known[place].has_outline}
            labels = {c: label._replace(has_outline=c in outlined or None) for c, label in labels.items()}
            if new and cell in labels and new.box == labels[cell].box:
                new = labels[cell]._replace(name=new.name)
            photo.edit({c: label for c, label in (labels | {cell: new}).items() if label}, classes)
            unread = self.unread.setdefault(photo.number, Unread())
            unread.edited_cell = cell
            if not unread.has_decision:  # The file showed the decisions, and takes their place.
                unread.is_closed = bool(photo.verdicts or photo.confirmed_classes)
                photo.undo()
        self.run(then)

    def can_edit(self, name, stem, photo, cell):
        settings, unread = self.exports[name].settings, self.unread.get(photo.number, Unread())
        if name not in EDITABLE or photo not in self.photos.values() or photo in self.exports[name].earlier:
            return False
        if self.exports[name].is_behind:
            return False
        if len({candidate.classes for candidate in settings}) > 1:
            return False
        if self.is_interrupted and (name not in self.editable_after_kill or settings[-1].only_reviewed):
            return False
        if unread.is_closed or unread.edited_cell is not None:
            return False
        if unread.has_decision and (cell in photo.verdicts or len(photo.verdicts) > 1):
            return False
        hidden = photo.persons_classes - set(settings[0].classes)
        return not hidden or (not photo.decided_classes & hidden and cell not in photo.drawn)

    def changes(self, old, cell, classes):
        if not old:
            return [Label(name, box_in(cell)) for name in classes]
        left, top, right, bottom = old.box
        taller = Label(old.name, (left, top, right, bottom + (3 if bottom - top == 28 else -3)))
        return [None, taller, *(Label(name, old.box) for name in classes if name != old.name)]

    def on_the_page(self):
        """The page's settings, and the photos whose decisions it shows in full."""
        page = self.exports.get("html")
        if not page or len(page.settings) > 1 or page.is_behind or self.is_interrupted:
            return None, []
        return page.settings[0], [
            (stem, photo)
            for stem, photo in page.photos.items()
            if photo in self.photos.values() and photo.persons_classes <= set(page.settings[0].classes)
            if not self.unread.get(photo.number, Unread()).is_closed and photo not in page.earlier
        ]

    @rule(which=PICK, crop=PICK, name=PICK, then=THEN)
    def decide(self, which, crop, name, then):
        """Accept, relabel or reject a crop."""
        settings, photos = self.on_the_page()
        if photos:
            stem, photo = picked(photos, which)
            shown, unread = photo.labels(settings), self.unread.get(photo.number, Unread())
            cell = picked(sorted(shown.keys() - {unread.edited_cell}), crop)
            if cell is not None and photo.confirmed_classes in (set(), set(settings.classes)):
                now, was = picked([None, *settings.classes], name), shown[cell]
                if cell in photo.verdicts and not photo.verdicts[cell].now:
                    return self.run(then)
                is_first = not photo.verdicts and not photo.confirmed_classes
                photo.verdicts.setdefault(cell, Verdict(was.box, was.name, now, was.has_outline)).now = now
                self.did("decision", stem, was, "to", now)
                self.save(stem, photo, is_closed=not is_first)
        return self.run(then)

    @rule(which=PICK, then=THEN)
    def confirm(self, which, then):
        settings, photos = self.on_the_page()
        if photos := [(stem, photo) for stem, photo in photos if photo.number not in self.unread]:
            stem, photo = picked(photos, which)
            for cell, shown in photo.labels(settings).items():
                if cell not in photo.verdicts or not photo.verdicts[cell].now:
                    photo.verdicts[cell] = Verdict(shown.box, shown.name, shown.name, shown.has_outline)
            photo.confirmed_classes = set(settings.classes)
            self.did("confirmation", stem)
            self.save(stem, photo, is_closed=True)
        self.run(then)

    @rule(which=PICK, then=THEN)
    def undo(self, which, then):
        if photos := [(stem, photo) for stem, photo in self.on_the_page()[1] if photo.decided_classes]:
            stem, photo = picked(photos, which)
            photo.undo()
            self.did("undo", stem)
            self.save(stem, photo, is_closed=True)
        self.run(then)

    def save(self, stem, photo, is_closed):
        """Write the file that the page would download."""
        unread = self.unread.setdefault(photo.number, Unread())
        unread.has_decision, unread.is_closed = True, is_closed
        tick = next(self.clock)
        frame = {"source": f"{stem}.jpg", "digest": blake3(jpeg(photo.number)).hexdigest(), "frame": None}
        frame |= {"width": WIDTH, "height": HEIGHT, "time": int(time.time() * 1000) + tick}
        objects = [{"box": v.box, "class": v.now, "was": v.was} for v in photo.verdicts.values()]
        frame |= {"confirmed": bool(photo.confirmed_classes), "objects": objects}
        content = {"format": "yoloe-cache corrections", "version": 1, "frames": [frame]}
        (self.out / f"corrections ({tick}).json").write_text(json.dumps(content))

    # The photos

    def put(self, stem, photo):
        self.photos[stem], self.has_moves = photo, True
        (self.sources / f"{stem}.jpg").write_bytes(jpeg(photo.number))

    def take(self, stem):
        (self.sources / f"{stem}.jpg").unlink()
        self.has_moves = True
        return self.photos.pop(stem)

    @rule(old=PICK, new=PICK, then=THEN)
    def rename(self, old, new, then):
        """Give a photo a free name, or swap names with another."""
        old = picked(self.photos, old)
        if new := picked((stem for stem in STEMS if stem != old and stem not in self.away), new):
            self.did("rename", old, new)
            photo = self.take(old)
            if new in self.photos:
                self.put(old, self.take(new))
            self.put(new, photo)
        self.run(then)

    @rule(which=PICK, then=THEN)
    def delete(self, which, then):
        """A corrected photo's files stay under the name that they have, so that name is kept free."""
        stem = picked(self.photos, which)
        photo = self.photos[stem]
        names = {name for export in self.exports.values() for name, p in export.photos.items() if p is photo}
        has_history = photo.is_corrected or photo.number in self.unread
        if len(self.photos) > 1 and not (has_history and (names - {stem} or self.is_interrupted)):
            self.did("deletion", stem)
            self.take(stem)
            if has_history:
                self.away[stem] = photo
                for export in self.exports.values():
                    export.earlier.setdefault(photo, []).extend(export.settings)
        self.run(then)

    @rule(which=PICK, then=THEN)
    def add(self, which, then):
        """Add a new photo, or bring a corrected one back."""
        stem = picked((stem for stem in STEMS if stem not in self.photos), which)
        if stem in self.away:
            self.did("return", stem)
            self.put(stem, self.away.pop(stem))
        elif stem and (number := next(self.numbers)) < MAX_PHOTOS:
            self.did("addition", stem)
            self.put(stem, Photo(number))
        self.run(then)


def hold_for(steps, seed, shrink=True):
    """Run sequences until that many steps have been taken, and return how many there were of each kind."""
    detector, counts = ScriptedDetector("shapes", cache="memory://"), Counter()
    settings = hypothesis.settings(
        max_examples=min(20, steps // STEPS_IN_A_SEQUENCE + 1),
        stateful_step_count=STEPS_IN_A_SEQUENCE,
        phases=[Phase.generate, *[Phase.shrink] * shrink],
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    while counts.total() < steps:
        machine = hypothesis.seed(f"{seed} {counts.total()}")(lambda: Sequences(detector, counts))
        run_state_machine_as_test(machine, settings=settings)
    return counts


@click.command(help=__doc__)
@click.option("--steps", default=2000)
@click.option("--seed", default=0)
@click.option("--shrink/--no-shrink", default=True, help="Reduce a failure to a few steps, in minutes.")
def main(steps, seed, shrink):
    start = time.monotonic()
    counts = hold_for(steps, seed, shrink)
    click.echo(
        f"labelling: {counts.total()} steps passed in {time.monotonic() - start:.0f} s: {dict(counts)}"
    )


if __name__ == "__main__":
    main()
