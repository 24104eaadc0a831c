"""Reasons to refuse two questions that an embedding finds alike.

Lists of opposites are never complete. So the burden is the other way round: each word of one question must be
accounted for in the other, as itself or as a known synonym. Only a long text that is reworded throughout, and
that the embedding finds very close, may leave ordinary words over.
"""

from collections import Counter, defaultdict
from difflib import SequenceMatcher
from itertools import combinations, pairwise, product

from text_cache.semantic import english
from text_cache.semantic.wording import Role, Word, Wording, stem

# What makes two texts rewordings. Sizes count both texts, less the small words.
MIN_SIZE, MIN_SCORE = 10, 0.85
MIN_EDITS, MIN_EDITS_IN_ONE_FRAME = 2, 4
MAX_SHARE_LEFT_OVER = 0.5

_SYNONYMS: defaultdict[str, set[int]] = defaultdict(set)
for _group, _line in enumerate(english.SYNONYMS.splitlines()):
    for _word in _line.split():
        _SYNONYMS[stem(_word)].add(_group)
_OPPOSITES = {frozenset(map(stem, pair.split("/"))) for pair in english.OPPOSITES.split()}


def refusal(one: Wording, other: Wording, score: float) -> str | None:
    """Why one's answer may not serve the other, if there is a reason."""
    if one.verbatim != other.verbatim:
        return "quoted text"
    if not one.verbatim and all(word.role is Role.OPTIONAL for word in one.words):
        return "other words"  # All of "Thanks!" and of "Hello!" is in what the comparison leaves out.
    if _keys(one.words, Role.FIGURE) != _keys(other.words, Role.FIGURE):
        return "numbers"
    first, second = _split_negations(one.words, other.words), _split_negations(other.words, one.words)
    if _keys(first).count("not") != _keys(second).count("not"):
        return "negation"
    is_recast = _is_recast(first, second)
    first = _with_synonyms_of(second, first)
    only_first, only_second = _lacking(first, second), _lacking(second, first)
    size = sum(word.role is not Role.OPTIONAL for word in first + second)
    is_reworded = size >= MIN_SIZE and is_recast and score >= MIN_SCORE
    left_over = only_first + only_second
    if any(word.role is Role.EXACT for word in left_over):
        return "names and terms"
    if any(_are_opposed(*pair) for pair in product(only_first, only_second)):
        return "opposites"
    if _grammar_differs(first, second, is_reworded):
        return "grammar"
    # Where the words are all but the same, only their order can hold a difference.
    if _roles_differ(first, second) or (len(left_over) <= 2 and _is_shuffled(first, second)):
        return "word order"
    is_substitution = len(only_first) == len(only_second) == 1
    if left_over and (is_substitution or not is_reworded or len(left_over) > MAX_SHARE_LEFT_OVER * size):
        return "other words"
    return None


def _keys(words: list[Word], role: Role | None = None) -> list[str]:
    return [word.key for word in words if role in (None, word.role)]


def _is_recast(first: list[Word], second: list[Word]) -> bool:
    """Whether the sentence itself has changed. Other words in the same frame are rather another question."""
    opcodes = SequenceMatcher(None, _keys(first), _keys(second), False).get_opcodes()
    edits = [(first[a:b], second[c:d]) for tag, a, b, c, d in opcodes if tag != "equal"]
    ones, others = ({word.key for edit in edits for word in edit[side]} for side in (0, 1))
    has_moved = bool(ones & others)
    has_other_grammar = any(gone and come and _keys(gone + come, Role.OPTIONAL) for gone, come in edits)
    return len(edits) >= (MIN_EDITS if has_moved or has_other_grammar else MIN_EDITS_IN_ONE_FRAME)


def _lacking(words: list[Word], others: list[Word]) -> list[Word]:
    present = set(_keys(others))
    return [word for word in words if word.key not in present and word.role is not Role.OPTIONAL]


def _split_negations(words: list[Word], others: list[Word]) -> list[Word]:
    """Turn "unsafe" into "not safe", if the other question says that."""
    negated = {after.text: [word, after] for word, after in pairwise(others) if word.key == "not"}
    forms = {prefix + text: pair for text, pair in negated.items() for prefix in english.NEGATING_PREFIXES}
    return [part for word in words for part in forms.get(word.text, [word])]


def _with_synonyms_of(others: list[Word], words: list[Word]) -> list[Word]:
    """`words`, in the other question's terms where it has a synonym."""
    spare, replaced = _lacking(others, words), {}
    for word in _lacking(words, others):
        if match := next((other for other in spare if _are_synonyms(word, other)), None):
            spare.remove(match)
            replaced[word.key] = match
    return [replaced.get(word.key, word) for word in words]


def _are_synonyms(one: Word, other: Word) -> bool:
    if one.role is other.role is Role.CONTENT:
        return bool(_SYNONYMS.get(one.key, set()) & _SYNONYMS.get(other.key, set()))
    shorter, longer = sorted((one.text, other.text), key=len)
    return len(shorter) > 4 and shorter.endswith("a") and longer == shorter + "n"  # Africa and African.


def _are_opposed(one: Word, other: Word) -> bool:
    """A known pair, or one root behind different prefixes, as in "upload" and "download"."""
    if one.role is other.role is Role.RELATION:
        return True
    return {one.key, other.key} in _OPPOSITES or (len(one.key) > 3 and one.key[-4:] == other.key[-4:])


def _grammar_differs(first: list[Word], second: list[Word], is_reworded: bool) -> bool:
    """Whether a small word that matters is missing, or has given its place to another of its kind."""
    ones, others = Counter(_keys(first, Role.OPTIONAL)), Counter(_keys(second, Role.OPTIONAL))
    if not is_reworded and (ones.keys() ^ others.keys()) & english.NEVER_OPTIONAL:
        return True
    groups = [*english.OPTIONAL_GROUPS, {"from", "to"} if is_reworded else english.PREPOSITIONS]
    places = _places(first, ones - others), _places(second, others - ones)
    return any(
        place == other_place and any({key, other_key} <= group for group in groups)
        for (key, place), (other_key, other_place) in product(*places)
    )


def _places(words: list[Word], wanted: Counter[str]) -> set[tuple[str, str]]:
    """Each wanted small word, with the next word that isn't small."""
    places, following = set(), ""
    for word in reversed(words):
        if word.role is not Role.OPTIONAL:
            following = word.key
        elif word.key in wanted:
            places.add((word.key, following))
    return places


def _roles_differ(first: list[Word], second: list[Word]) -> bool:
    links, other_links = (set(pairwise(["^", *_keys(words), "$"])) for words in (first, second))
    lost, gained = (
        {link for link in only if "and" not in link} for only in (links - other_links, other_links - links)
    )
    # Two words have traded places: "from A to B", "A beat B".
    if any((p, b) in gained and (q, a) in gained for (p, a), (q, b) in combinations(lost, 2)):
        return True
    # Neighbours have: "milk chocolate".
    small = set(_keys(first, Role.OPTIONAL))
    if any(link[::-1] in gained and not small & set(link) for link in lost):
        return True
    # The same words, but one is passive: "who was beaten by A".
    return any(
        (verb, agent) in active and ("by", agent) in passive and (verb, "by") in passive
        for active, passive in ((lost, gained), (gained, lost))
        for verb, agent in active
    )


def _is_shuffled(first: list[Word], second: list[Word]) -> bool:
    """Whether the order differs by more than one phrase that has moved to the front or the end."""
    ones, others = (
        _numbered([w.key for w in words if w.role is not Role.OPTIONAL]) for words in (first, second)
    )
    order = [others[key] for key in ones if key in others]
    steps_back = sum(after < before for before, after in pairwise(order))
    has_fixed_ends = len(order) > 5 and (order[0], order[-1]) == (min(order), max(order))
    return steps_back > (not has_fixed_ends)


def _numbered(keys: list[str]) -> dict[tuple[str, int], int]:
    """The place of each key's first, second and later use."""
    return {(key, keys[:place].count(key)): place for place, key in enumerate(keys)}
