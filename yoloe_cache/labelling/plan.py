"""What a run has to do, worked out from the journal and the run's wish. Nothing here writes."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from yoloe_cache.labelling.edits import review_of
from yoloe_cache.labelling.folder import OutputFolder
from yoloe_cache.labelling.formats import FORMATS, format_of
from yoloe_cache.labelling.journal import EditLog, Journal
from yoloe_cache.labelling.label_files import is_label_file, unread_edit
from yoloe_cache.labelling.model import Entry, Export, File, Prediction, Setup, Target
from yoloe_cache.labelling.sources import Inventory
from yoloe_cache.media.sources import Source


@dataclass(frozen=True)
class Wish:
    """What a run asks for."""

    settings: str  # The key of all that decides the detections.
    setup: Setup
    formats: Sequence[str]
    split: float | None = None
    only_reviewed: bool = False
    resume: bool = False
    overwrite_edits: bool = False
    keeps_root: bool = True  # Sources under an earlier run's root are named from there.
    exclude: Sequence[str] = ()
    allows_masks: bool = True

    def __post_init__(self) -> None:
        if not self.setup.has_masks and (
            masked := [name for name in self.formats if FORMATS[name].needs_masks]
        ):
            model = self.setup.provenance["model"]
            raise ValueError(f"{model} has no masks, so it can't write {masked[0]}. Use a YOLOE -seg model.")

    @property
    def masks(self) -> bool:
        return (
            self.allows_masks
            and self.setup.has_masks
            and any(FORMATS[name].uses_masks for name in self.formats)
        )


class Plan:
    """Says what each format should hold. The constructor raises every refusal that can be known in advance.

    Attributes:
        targets: Of the formats that the run names, and of the others that the folder holds.
        detect: Each source that needs the model, with the formats whose files it lacks.
        leaving: The sources that formats lose.
        staying: By id, the sources whose files the run doesn't replace.
    """

    def __init__(
        self,
        journal: Journal,
        folder: OutputFolder,
        log: EditLog,
        inventory: Inventory,
        held: Collection[int],
        wish: Wish,
    ) -> None:
        self._journal, self._folder, self._log, self._held, self._wish = journal, folder, log, held, wish
        self.setups = journal.setups() | {wish.settings: wish.setup}
        self.fitting = {key for key, setup in self.setups.items() if setup.fits(wish.setup)}
        self.targets = {
            name: target
            for name, (target, _) in journal.formats().items()
            if any((folder.path / output).exists() for output in FORMATS[name].output_roots)
        }
        for name in wish.formats:
            only_reviewed = wish.only_reviewed and not FORMATS[name].is_for_looking
            self.targets[name] = Target(wish.settings, wish.split, only_reviewed)
        self.leaving = inventory.gone + (inventory.others if wish.setup.is_search else [])
        staying = [entry for entry in inventory.entries.values() if entry.id in held]
        staying += filter(self.keeps_files, self.leaving)
        staying += [] if wish.setup.is_search else inventory.others
        self.staying = {entry.id: entry for entry in staying}
        if not wish.setup.is_search:
            others = (
                e
                for e in inventory.others
                if e.latest and e.latest.settings in self.fitting and not e.is_gone
            )
            self._check_classes([*inventory.entries.values(), *others])
        if len(self.fitting) < len(self.setups):
            self._check_numbering(inventory.everyone)
        self.detect: dict[Source, list[str]] = {}
        for source, entry in inventory.entries.items():
            is_resumed = wish.resume and entry.id in inventory.unchanged
            if entry.id not in held and (lacking := self._lacking(entry) if is_resumed else wish.formats):
                self.detect[source] = [name for name in lacking if FORMATS[name].has_source_files]

    def setup_of(self, name: str) -> Setup:
        return self.setups[self.targets[name].settings]

    def export(self, entry: Entry, name: str, prediction: Prediction) -> Export:
        target, last_edit = self.targets[name], self._log.last(entry.id)
        classes = len(self.setup_of(name).names) if last_edit else 0
        return Export(
            prediction, last_edit, entry.name, entry.stem, target.split, target.only_reviewed, classes
        )

    def wanted(self, entry: Entry, name: str, is_in_run: bool) -> Export | None:
        """Return what a format should hold of a source, from the predictions that the journal has."""
        own = entry.exports[name].prediction if name in entry.exports else None
        latest, choices = entry.latest, [own]
        if own and latest and own.digest != entry.digest and latest.settings == own.settings:
            choices.insert(
                0, latest if latest.has_masks >= (own.has_masks and FORMATS[name].uses_masks) else None
            )
        if name in self._wish.formats:
            if not FORMATS[name].has_source_files:
                is_own_lost = bool(own and own.is_lost)
                choices = [self._reusable(entry, name) if is_in_run else None, *choices[is_own_lost:], latest]
                if is_in_run and latest and latest.settings == self._wish.settings and not latest.is_reusable:
                    choices.insert(1, latest)  # A video that broke off.
            choices = [choice for choice in choices if choice and choice.settings in self.fitting]
        elif own and not own.is_lost:
            # The format's classes may have been renumbered while the source was away.
            setup = self.setups[self.targets[name].settings]
            choices = choices if self.setups[own.settings].fits(setup) else []
        # A copy stays true to its labels. A name in a list doesn't, once another picture has taken it.
        valid = (p for p in choices if p and (FORMATS[name].has_source_files or p.digest == entry.digest))
        return next((self.export(entry, name, prediction) for prediction in valid), None)

    def is_stale(self, entry: Entry, name: str, wanted: Export, files: Iterable[File]) -> bool:
        """Tell whether a source's files in a format were made from something else, or some are missing."""
        export, key = entry.exports.get(name), wanted.key
        own, is_named = [file for file in files if format_of(file.name) == name], name in self._wish.formats
        if not export or not export.is_like(wanted) or export.files != len(own):
            return True
        return any(
            file.key != key or ((is_named or file.versions) and not self._folder.has(file)) for file in own
        )

    def is_intact(self, entry: Entry, name: str) -> bool:
        """Tell whether a source's stale files can stay in a format: all are there, with its split."""
        export, files = entry.exports[name], self._journal.files_of(entry)
        has_all = sum(format_of(file.name) == name for file in files) >= export.files
        return has_all and export.split == self.targets[name].split

    def keeps_files(self, leaving: Entry) -> bool:
        """Tell whether a source that has left keeps its files. Its edits stay in the journal anyway."""
        if leaving.id in self._held or not self._wish.setup.is_search:
            return leaving.id in self._held or self._log.is_corrected(leaving.id)
        # An earlier search's match keeps an edited label file, unless that would mix two class numberings.
        is_edited = any(review_of(edits).files for edits in self._log.frames(leaving.id).values())
        return is_edited and not self.misnumbered(leaving)

    def misnumbered(self, entry: Entry | None) -> list[File]:
        """List a source's label files in the named formats whose class numbers may not be the run's."""
        return [
            file
            for file in self._journal.files_of(entry)
            if is_label_file(file.name)
            and format_of(file.name) in self._wish.formats
            and (entry or not file.key)
            if any(version.settings not in self.fitting for version in file.versions)
            and self._folder.has(file)
            if entry or not file.versions[-1].digest
        ]

    def _reusable(self, entry: Entry, name: str) -> Prediction | None:
        """Find a prediction that is as good for a format as running the model again."""
        wish, form = self._wish, FORMATS[name]
        own = [entry.exports[name].prediction] if name in entry.exports else []
        for prediction in own if form.has_source_files else entry.predictions:
            is_same = (prediction.settings, prediction.digest) == (wish.settings, entry.digest)
            if (
                is_same
                and prediction.is_reusable
                and prediction.has_masks >= (wish.masks and form.uses_masks)
            ):
                return prediction
        return None

    def _lacking(self, entry: Entry) -> list[str]:
        files = self._journal.files_of(entry)
        return [
            name
            for name in self._wish.formats
            if not (prediction := self._reusable(entry, name))
            or (
                FORMATS[name].has_source_files
                and self.is_stale(entry, name, self.export(entry, name, prediction), files)
            )
        ]

    def _check_classes(self, entries: Iterable[Entry]) -> None:
        classes = self._wish.setup.ids
        for entry in entries:
            for edits in self._log.frames(entry.id).values():
                if missing := [known.name for known in review_of(edits).objects if known.name not in classes]:
                    raise ValueError(
                        f"The labels of {entry.path} were edited by hand, and have the class {missing[0]!r}. "
                        "Keep that class, choose another folder, or give up the edits with --overwrite-edits."
                    )

    def _check_numbering(self, entries: Iterable[Entry]) -> None:
        for entry in [None, *entries]:
            is_staying = not entry or entry.id in self.staying
            is_corrected = entry and (entry.id in self._held or self._log.is_corrected(entry.id))
            for file in self.misnumbered(entry):
                if is_staying and not is_corrected:
                    raise ValueError(
                        f"{self._folder.path / format_of(file.name)} has other sources' labels with other "
                        "classes. Choose another folder."
                    )
                if is_staying or unread_edit(self._folder.path, file) is not None:
                    raise ValueError(
                        f"{self._folder.path / file.name} was edited by hand, and has other classes. "
                        "Add new classes at the end of the list, or choose another folder."
                    )
