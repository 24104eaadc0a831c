"""How the words of two questions differ."""

from collections import Counter
from difflib import SequenceMatcher
from functools import cached_property

from text_cache.responses.semantic.wording import Role, Word, Wording, keys

# What makes two texts rewordings. The size counts both texts, less the small words.
MIN_SIZE = 12
MIN_SHARE_CHANGED = 0.1
MIN_EDITS, MIN_EDITS_IN_ONE_FRAME = 2, 4


class Comparison:
    def __init__(self, one: Wording, other: Wording) -> None:
        self.one, self.other = one, other
        self.first, self.second = (
            [word for word in wording.words if word.role is not Role.EMPTY] for wording in (one, other)
        )
        self.only_first, self.only_second = _lacking(one.words, other.words), _lacking(other.words, one.words)
        self.left_over = self.only_first + self.only_second
        self.size = sum(not word.is_small for word in self.first + self.second)
        ones, others = ([word.text for word in wording.words] for wording in (one, other))
        self.has_same_words = ones == others

    @cached_property
    def is_reworded(self) -> bool:
        """Say whether a long sentence has itself changed. Other words in one frame ask something else."""
        opcodes = SequenceMatcher(None, keys(self.first), keys(self.second), False).get_opcodes()
        edits = [(self.first[a:b], self.second[c:d]) for tag, a, b, c, d in opcodes if tag != "equal"]
        ones, others = ({word.key for edit in edits for word in edit[side]} for side in (0, 1))
        has_moved = bool(ones & others)
        has_other_grammar = any(gone and come and keys(gone + come, Role.OPTIONAL) for gone, come in edits)
        min_edits = MIN_EDITS if has_moved or has_other_grammar else MIN_EDITS_IN_ONE_FRAME
        counts, other_counts = (Counter(word.text for word in side.words) for side in (self.one, self.other))
        changed = (counts - other_counts + (other_counts - counts)).total() / (counts + other_counts).total()
        return self.size >= MIN_SIZE and len(edits) >= min_edits and changed >= MIN_SHARE_CHANGED


def _lacking(words: list[Word], others: list[Word]) -> list[Word]:
    present = set(keys(others))
    return [word for word in words if word.key not in present and not word.is_small]
