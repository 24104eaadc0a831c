"""What `teach` returns: classes, with how well each was found before and after."""

from typing import NamedTuple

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
        new_finds: Boxes in partly judged pictures that only the taught class finds, and nobody has judged.
    """

    method: str
    before: Accuracy
    after: Accuracy
    proposed: float | None
    objects: int
    new_finds: int = 0


class Taught(Vocabulary):
    """Classes for `detect`, `label` or `save_prompt_embeddings`.

    Attributes:
        lessons: By label, for the classes that had examples.
    """

    lessons: dict[str, Lesson] = {}  # noqa: RUF012 (it is replaced, and never changed)


class TooFewExamplesError(ValueError):
    pass
