"""What `teach` returns: classes, with how well each was found before and after."""

from typing import NamedTuple

from yoloe_cache.teaching.matching import Counts
from yoloe_cache.vocabulary.vocabulary import Vocabulary

ORIGINAL = "original"


class Lesson(NamedTuple):
    """Tells how one class fared.

    Attributes:
        method: "fit", "examples" or "prompt", each with its threshold folded in; or "original" if the class
            is unchanged.
        before: With the classes as they were given. It has `precision`, `recall` and `f1`.
        after: Each picture is scored with embeddings that were made without it.
        proposed: The share of the objects for which the network has a box. No embedding finds the rest.
    """

    method: str
    before: Counts
    after: Counts
    proposed: float


class Taught(Vocabulary):
    """Classes for `detect`, `label` or `save_prompt_embeddings`.

    Attributes:
        lessons: By label, for the classes that had enough examples.
    """

    lessons: dict[str, Lesson] = {}  # noqa: RUF012 (it is replaced, and never changed)


class TooFewExamplesError(ValueError):
    pass
