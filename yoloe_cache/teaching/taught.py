"""What `teach` returns: classes, with how well each was found before and after."""

from typing import NamedTuple

from cache_core.console import printable
from yoloe_cache.messages import aligned
from yoloe_cache.vocabulary.vocabulary import Vocabulary

FIT, PROMPT, ORIGINAL = "fit", "prompt", "original"


class Accuracy(NamedTuple):
    """Scores on finished pictures, at an IoU of 0.5. Each is None where those are too few to tell."""

    precision: float | None = None
    recall: float | None = None
    f1: float | None = None


class Lesson(NamedTuple):
    """Tells how one class fared.

    Attributes:
        method: "fit"; "prompt", if only its threshold moved; or "original", if the class is unchanged.
        before: With the class as it was given.
        after: Each picture is scored with an embedding that was made without it.
        proposed: The share of the objects for which the network has a box. No embedding finds the rest.
        objects: How many were labelled, drawn or accepted.
        new_finds: Boxes in unfinished pictures that only the taught class finds, and nobody has judged.
    """

    method: str
    before: Accuracy
    after: Accuracy
    proposed: float | None
    objects: int
    new_finds: int = 0


class Taught(Vocabulary):
    """Classes for `detect`, `label` or `save_prompt_embeddings`. It prints as a table of its lessons.

    Attributes:
        lessons: By label, for the classes that had examples.
    """

    lessons: dict[str, Lesson] = {}  # noqa: RUF012 (it is replaced, and never changed)

    def __repr__(self) -> str:
        def shown(value: float | None) -> str:
            return "?" if value is None else f"{value:.2f}"

        rows = [["Class", "Objects", "Precision", "Recall", "F1", "Proposed", "New finds", "Kept"]]
        for label, lesson in self.lessons.items():
            scores = zip(lesson.before, lesson.after, strict=True)
            changes = ("?" if new is None else f"{shown(old)} -> {shown(new)}" for old, new in scores)
            rest = shown(lesson.proposed), f"{lesson.new_finds:,}", lesson.method
            rows.append([printable(label), f"{lesson.objects:,}", *changes, *rest])
        return aligned(rows)


class TooFewExamplesError(ValueError):
    pass
