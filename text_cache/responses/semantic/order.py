"""Who does what to whom. Embeddings and the NLI model both overlook words that trade places."""

from itertools import combinations, pairwise

from text_cache.responses.semantic.comparison import Comparison
from text_cache.responses.semantic.wording import Role, Word, keys

Link = tuple[str, str]  # Two neighbouring words.


def differs(pair: Comparison) -> bool:
    first, second = pair.first, pair.second
    links, other_links = (set(pairwise(["^", *keys(words), "$"])) for words in (first, second))
    lost, gained = (
        {link for link in only if "and" not in link} for only in (links - other_links, other_links - links)
    )
    if _directions(first) & {link[::-1] for link in _directions(second) - _directions(first)}:
        return True
    # Two words have traded places: "A beat B". In a reworded text, one such sign is mostly chance.
    trades = sum((p, b) in gained and (q, a) in gained for (p, a), (q, b) in combinations(lost, 2))
    if pair.is_reworded:
        return trades > 1
    # Where the words are all but the same, only their order can hold a difference.
    is_close = len(pair.left_over) <= max(2, pair.size // 5)
    return trades > 0 or _is_turned_round(first, lost, gained) or (is_close and _is_shuffled(first, second))


def _directions(words: list[Word]) -> set[Link]:
    """Each A and B of "A to B", "B from A" and "A than B"."""
    found = set()
    for place, word in enumerate(words):
        if word.key in ("to", "from", "than"):
            before, after = (
                [w.key for w in side if not w.is_small] for side in (words[:place], words[place + 1 :])
            )
            link = (*before[-1:], *after[:1])
            if len(link) == 2:
                found.add((link[1], link[0]) if word.key == "from" else (link[0], link[1]))
    return found


def _is_turned_round(first: list[Word], lost: set[Link], gained: set[Link]) -> bool:
    # Neighbours: "milk chocolate".
    small = set(keys(first, Role.OPTIONAL))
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
    ones, others = (_numbered([w.key for w in words if not w.is_small]) for words in (first, second))
    order = [others[key] for key in ones if key in others]
    steps_back = sum(after < before for before, after in pairwise(order))
    has_fixed_ends = len(order) > 5 and (order[0], order[-1]) == (min(order), max(order))
    return steps_back > (not has_fixed_ends)


def _numbered(keys: list[str]) -> dict[tuple[str, int], int]:
    """The place of each key's first, second and later use."""
    return {(key, keys[:place].count(key)): place for place, key in enumerate(keys)}
