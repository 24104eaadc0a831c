"""What every format comes down to, and the checks that make `Classes` of it."""

import re
import reprlib
from collections.abc import Sized
from pathlib import Path
from typing import Any, NamedTuple

from cache_core.files import user_path
from cache_core.texts import Text
from yoloe_cache.messages import quoted
from yoloe_cache.vocabulary.names import MAX_CLASSES, checked_names, tidy
from yoloe_cache.vocabulary.prompts import Classes, read_prompts

# A plain "background" is not one: YOLOE takes it as a prompt. LABEL_7 is transformers', and unused 7 is ours.
PLACEHOLDER = re.compile(r"(?i:_+(background|ignore)_+|n/a)|\?\?\?|unused \d+|LABEL_\d+")

# A value of the file and what to tell its author, where the reading is likely but not certain.
Doubt = tuple[Any, str]


class ClassEntry(NamedTuple):
    """One class as it was typed, unchecked."""

    label: Any
    id: Any = None  # By default its place.
    prompts: list[Any] | None = None  # By default its label.
    conf: Any = None
    is_placeholder: bool = False  # Whatever its label is.


class ClassFileError(Exception):
    def __init__(self, where: Any, cause: str) -> None:
        """`where` is the value at fault, which gives the line."""
        super().__init__(cause)
        self.where = where


def shown(value: Any) -> str:
    return quoted([str(value)]) if isinstance(value, str) else reprlib.repr(value)


def is_whole_number(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"-1|\d{1,9}", value))


def starts_counting(numbers: list[str]) -> bool:
    """Ids nearly always include 0 or 1, and numbers that are names seldom do."""
    return any(int(number) in (0, 1) for number in numbers)


def check_count(items: Sized, where: Any) -> None:
    if len(items) > MAX_CLASSES:
        raise ClassFileError(where, f"there are more than {MAX_CLASSES:,} classes, which is the limit.")


def to_classes(entries: list[ClassEntry], folder: Path, doubts: list[Doubt]) -> Classes:
    """Example images are looked for from `folder`."""
    count = 0
    for entry in entries:  # First, because the other checks are slow by comparison.
        if (count := count + len(entry.prompts or [entry])) > MAX_CLASSES:
            cause = f"there are more than {MAX_CLASSES:,} prompts, which is the limit."
            raise ClassFileError(entry.label, cause)
    checker = _Checker(folder, doubts)
    is_labelme = bool(entries) and entries[0].prompts is None and tidy(str(entries[0].label)) == "__ignore__"
    for place, entry in enumerate(entries, -1 if is_labelme else 0):
        checker.add(entry, place)
    return checker.classes()


class _Checker:
    def __init__(self, folder: Path, doubts: list[Doubt]) -> None:
        self._folder, self._doubts = folder, doubts
        self._labels: dict[int, str] = {}
        self._prompts: dict[str, list[Any]] = {}
        self._thresholds: dict[str, float] = {}
        self._texts: set[str] = set()
        self._placeholders: dict[int, str] = {}

    def classes(self) -> Classes:
        labels = dict(sorted(self._labels.items()))
        prompts = {label: self._prompts[label] for label in labels.values()}
        placeholders = {id_: name for id_, name in self._placeholders.items() if id_ not in labels}
        return Classes(prompts, list(labels), self._thresholds, placeholders)

    def add(self, entry: ClassEntry, place: int) -> None:
        if entry.is_placeholder:
            return
        typed, label = entry.label, self._name(entry.label)
        id_ = str(place) if entry.id is None else entry.id
        is_valid_id = is_whole_number(id_) and 0 <= int(id_) <= MAX_CLASSES
        if entry.prompts in (None, [typed]) and entry.conf is None and PLACEHOLDER.fullmatch(label):
            if is_valid_id:
                self._placeholders[int(id_)] = label
            return
        if label in self._prompts:
            raise ClassFileError(typed, f"{shown(label)} is listed twice.")
        if not is_valid_id:
            raise ClassFileError(
                typed, f"an id is a whole number from 0 to {MAX_CLASSES:,}, not {shown(id_)}."
            )
        if int(id_) in self._labels:
            raise ClassFileError(typed, f"the id {id_} is used twice.")
        if entry.prompts == []:
            raise ClassFileError(typed, f"{shown(label)} has no prompt.")
        self._labels[int(id_)] = label
        if entry.prompts:
            self._prompts[label] = [self._prompt(label, prompt) for prompt in entry.prompts]
        else:
            self._prompts[label] = [self._new_text(typed, label)]
        if entry.conf is not None:
            self._thresholds[label] = _threshold(entry)

    def _prompt(self, label: str, typed: Any) -> Any:
        return (
            self._example(label, typed)
            if isinstance(typed, dict)
            else self._new_text(typed, self._name(typed))
        )

    def _new_text(self, typed: Any, text: str) -> str:
        if text in self._texts:
            raise ClassFileError(typed, f"the prompt {shown(text)} is listed twice.")
        self._texts.add(text)
        return text

    def _example(self, label: str, typed: dict[str, Any]) -> dict[str, Any]:
        if "conf" in typed:
            raise ClassFileError(typed, "conf is for a whole label. Write {prompts: [...], conf: 0.5}.")
        is_path = isinstance(image := typed.get("image"), str)
        file = self._folder / user_path(image if isinstance(image, str) else "")
        example = {"boxes": None, **typed, "image": file}
        try:
            read_prompts({label: example if is_path else typed})
        except ValueError as error:
            raise ClassFileError(typed, str(error)) from error
        if not file.is_file():
            raise ClassFileError(image, f"the image {file} does not exist.")
        return example

    def _name(self, typed: Any) -> str:
        if not isinstance(typed, str):
            raise ClassFileError(typed, "expected a name. If this is one, put it in quotes.")
        check_uncut(typed, self._doubts)
        try:
            return checked_names([tidy(typed)])[0]
        except ValueError as error:
            raise ClassFileError(typed, str(error).replace("Class 0", "this class", 1)) from error


def check_uncut(typed: Any, doubts: list[Doubt]) -> None:
    """`bolt #5` is likely a name, and `bolt #rusty` a comment. After two spaces it is surely a comment."""
    if isinstance(typed, Text) and typed.cut_off.startswith(" #"):
        cause = (
            f"YAML cuts {shown((typed + typed.cut_off).strip())} at the #. "
            "Put a name in quotes, or a space after the # of a comment."
        )
        if re.search(r"\d|#\w$", typed.cut_off):
            raise ClassFileError(typed, cause)
        doubts.append((typed, cause))


def _threshold(entry: ClassEntry) -> float:
    try:
        if isinstance(entry.conf, str) and 0 <= float(entry.conf) <= 1:
            return float(entry.conf)
    except ValueError:
        pass
    raise ClassFileError(entry.label, f"conf is a number from 0 to 1, such as 0.5, not {shown(entry.conf)}.")
