"""Which prompts are accepted: a list of names, or labels with their texts and example boxes."""

import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from yoloe_cache.vocabulary.names import MAX_CLASSES, check_distinct, checked_names

# A label's value is a text, {"image": ..., "boxes": [...]}, {"image": a crop}, or a list of those.
Prompts = Iterable[str] | Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Classes(Mapping[str, list[Any]]):
    """Holds a class file's labels, each with its prompts, in order of id."""

    prompts: dict[str, list[Any]]
    ids: list[int]
    thresholds: dict[str, float] = field(default_factory=dict)  # Of the labels that have their own `conf`.
    placeholders: dict[int, str] = field(default_factory=dict)  # By id. They are not looked for.

    def __getitem__(self, label: str) -> list[Any]:
        return self.prompts[label]

    def __iter__(self) -> Iterator[str]:
        return iter(self.prompts)

    def __len__(self) -> int:
        return len(self.prompts)

    @property
    def images(self) -> list[Path]:
        return [
            prompt["image"]
            for prompts in self.prompts.values()
            for prompt in prompts
            if isinstance(prompt, dict)
        ]


@dataclass(frozen=True, eq=False)
class Example:
    """Boxes around one kind of thing, in pixels of the upright image."""

    label: str
    image: Any
    boxes: NDArray[np.float32] | None  # (boxes, 4): left, top, right, bottom. None if the image is a crop.

    def refuse(self, problem: str) -> ValueError:
        where = f" in {self.image}" if isinstance(self.image, str | os.PathLike) else ""
        return ValueError(f"The example of {self.label!r}{where} {problem}")


def read_prompts(prompts: Prompts, template: str | None = None) -> list[tuple[str, str | Example]]:
    """Return each prompt with its label, in order."""
    if template is not None and (not isinstance(template, str) or template.count("{}") != 1):
        raise ValueError(f"A template has {{}} once, as in 'a photo of a {{}}'. {template!r} doesn't.")
    pairs: list[tuple[str, str | Example]]
    if isinstance(prompts, Mapping):
        labels = checked_names(list(prompts))
        pairs = [(label, prompt) for label in labels for prompt in _prompts_of(label, prompts[label])]
        if len(pairs) > MAX_CLASSES:
            raise ValueError(f"There are more than {MAX_CLASSES:,} prompts, which is the limit.")
    else:
        pairs = [(name, name) for name in checked_names(prompts)]
    check_distinct([prompt for _, prompt in pairs if isinstance(prompt, str)])
    if template:
        return [(label, template.replace("{}", p) if isinstance(p, str) else p) for label, p in pairs]
    return pairs


def _prompts_of(label: str, value: Any) -> list[str | Example]:
    items = list(value) if isinstance(value, list | tuple | np.ndarray) else [value]
    if not items:
        raise ValueError(f"The label {label!r} has no prompt.")
    for item in items:
        if not (isinstance(item, Mapping) or (isinstance(item, str) and item.strip())):
            raise ValueError(
                f"The label {label!r} has the prompt {reprlib.repr(item)}. "
                'A prompt is a text, or {"image": ..., "boxes": [[left, top, right, bottom]]}.'
            )
    return [checked_names([item])[0] if isinstance(item, str) else _example(label, item) for item in items]


def _example(label: str, fields: Mapping[str, Any]) -> Example:
    if set(fields) - {"boxes"} != {"image"}:
        raise ValueError(f"An example of {label!r} has the keys image and boxes, not {list(fields)}.")
    if fields.get("boxes") is None:
        return Example(label, fields["image"], None)
    try:
        boxes = np.atleast_2d(np.asarray(fields["boxes"], np.float32)).copy()
    except (TypeError, ValueError):
        boxes = np.empty((0, 0), np.float32)
    example = Example(label, fields["image"], boxes)
    if boxes.shape[1:] != (4,) or not len(boxes) or not np.isfinite(boxes).all():
        raise example.refuse("needs boxes of four numbers each: left, top, right and bottom.")
    for box in boxes:
        if box.max() <= 1 and box.min() >= 0:
            raise example.refuse(f"has the box {shown(box)}, which looks normalised. Give pixels.")
        if box[0] > box[2] or box[1] > box[3]:
            raise example.refuse(f"has the inverted box {shown(box)}. Give left, top, right and bottom.")
    return example


def shown(box: NDArray[np.float32]) -> str:
    return "[" + ", ".join(f"{number:g}" for number in box) + "]"
