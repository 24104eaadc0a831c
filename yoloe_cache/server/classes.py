"""The page's classes. They are kept in a class file in the output folder, which any command can read."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from cache_core import make_key
from cache_core.files import replacing
from yoloe_cache.labelling.project import latest_setup
from yoloe_cache.server.engine import Engine
from yoloe_cache.vocabulary.class_files import read_classes
from yoloe_cache.vocabulary.class_files.entries import ClassEntry, ClassFileError, to_classes
from yoloe_cache.vocabulary.prompts import Classes
from yoloe_cache.vocabulary.vocabulary import Vocabulary

CLASS_FILE = "served-classes.json"


class Class(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    id: int
    prompts: list[Any]
    conf: float | None = None  # For its prompts. Teaching folds it in.
    taught_conf: float | None = None  # For the class once it is taught, whose scores are on another scale.


class _Saved(msgspec.Struct):
    classes: list[Class]
    # The key of each class that a command has given. The same command doesn't undo what the page did to it.
    given: dict[str, str] = {}


class CheckedClasses(NamedTuple):
    by_name: dict[str, Class]
    classes: Classes
    vocabulary: Vocabulary | None  # None while there is no class.


class ClassFile:
    """Checks, embeds and saves classes. A prompt that names a class of the command's NPZ stands for that."""

    def __init__(self, engine: Engine, save_dir: Path) -> None:
        self._engine, self._path, given = engine, save_dir / CLASS_FILE, engine.given
        self.embeddings: Vocabulary | None = None
        if isinstance(given, Path) and given.suffix.lower() != ".npz":
            given = read_classes(given)
        elif not isinstance(given, Classes) and (given or engine.detector.model.classes is not None):
            own = self.embeddings = engine.detector.vocabulary(given)
            given = Classes({name: [name] for name in own.labels}, own.ids.tolist(), own.thresholds)
        self._given = given if isinstance(given, Classes) else Classes({}, [])
        self._thresholds = self._given.thresholds | (engine.settings.get("class_conf") or {})
        self._merged: dict[str, str] = {}

    def load(self, labelled: Iterable[str] = ()) -> CheckedClasses:
        """Return the saved classes, with what is new in the command's, and all that a person has used."""
        saved = self._read()
        listed, self._merged = {entry.name: entry for entry in saved.classes}, saved.given
        given = {
            name: (entry.prompts, entry.id) for name, entry in listed.items() if name in self._thresholds
        }
        given |= {
            str(name): (self._given[name], id_)
            for name, id_ in zip(self._given, self._given.ids, strict=True)
        }
        if unknown := self._thresholds.keys() - given.keys():
            raise ValueError(f"{min(unknown)!r}: given a threshold, but not among the classes.")
        for name, (prompts, id_) in given.items():
            text = json.dumps(
                [prompts, self._thresholds.get(name)], default=lambda image: str(image.absolute())
            )
            if self._merged.get(name) != make_key(text):
                self._merged[name] = make_key(text)
                if saved.classes:
                    id_ = listed[name].id if name in listed else next_id(listed.values())
                listed[name] = Class(name, id_, *json.loads(text))
        checked = self.checked(listed.values())
        for name in (name for name in labelled if name not in listed):
            with suppress(ValueError):  # Another class has it as a prompt. An export will name it.
                others = checked.by_name.values()
                checked = self.checked([*others, Class(name, next_id(others), [name])])
        self.save(checked)
        return checked

    def checked(self, listed: Iterable[Class]) -> CheckedClasses:
        listed = sorted(listed, key=lambda entry: entry.id)
        entries = [
            ClassEntry(
                entry.name, str(entry.id), entry.prompts, None if entry.conf is None else str(entry.conf)
            )
            for entry in listed
        ]
        try:
            classes = to_classes(entries, self._path.parent, [])
        except ClassFileError as error:
            raise ValueError(f"These classes can't be used: {error}") from error
        if unusable := [entry.name for entry in listed if entry.name not in classes]:
            raise ValueError(f"Class files keep {unusable[0]!r} for a placeholder. Choose another name.")
        classes.placeholders.update(
            {n: p for n, p in self._given.placeholders.items() if n not in classes.ids}
        )
        by_name = {entry.name: entry for entry in listed}
        return CheckedClasses(by_name, classes, self._vocabulary(classes) if classes else None)

    def save(self, checked: CheckedClasses) -> None:
        text = msgspec.json.encode(_Saved([*checked.by_name.values()], self._merged))
        with replacing(self._path) as draft, draft.open("wb") as file:
            file.write(msgspec.json.format(text))
            file.flush()
            os.fsync(file.fileno())

    def _read(self) -> _Saved:
        if self._path.exists():
            try:
                return msgspec.json.decode(self._path.read_bytes(), type=_Saved)
            except msgspec.DecodeError as error:
                raise ValueError(f"{self._path} can't be read: {error}. Mend it, or delete it.") from error
        if self._given or not (setup := latest_setup(self._path.parent)):
            return _Saved([])
        prompts, thresholds = (setup.provenance.get(name) or {} for name in ("prompts", "class_conf"))
        texts = {
            name: [text for text in prompts.get(name, ()) if isinstance(text, str)] for name in setup.ids
        }
        return _Saved(
            [Class(name, n, texts[name] or [name], thresholds.get(name)) for name, n in setup.ids.items()]
        )

    def _vocabulary(self, classes: Classes) -> Vocabulary:
        engine, saved = self._engine, self.embeddings
        options = engine.template, engine.settings.get("imgsz")
        if saved is None:
            return engine.detector.vocabulary(classes, *options)
        names, blocks = list[str](), []
        for name, prompts in classes.items():
            for prompt in prompts:
                rows = saved.embeddings[[known == prompt for known in saved.prompt_names]]
                blocks.append(
                    rows if len(rows) else engine.detector.vocabulary({name: prompt}, *options).embeddings
                )
                names += [name] * len(blocks[-1])
        vocabulary = Vocabulary(names, np.concatenate(blocks), True, classes.ids, classes.thresholds)
        return vocabulary.made_with(saved.origin, saved.taught_from)


def next_id(listed: Iterable[Class]) -> int:
    return max((entry.id for entry in listed), default=-1) + 1
