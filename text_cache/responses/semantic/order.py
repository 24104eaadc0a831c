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
    # Two words have traded places: "A beat B". In a reworded text, one such sign is mostly chance.
    trades = sum((p, b) in gained and (q, a) in gained for (p, a), (q, b) in combinations(lost, 2))
    if pair.is_reworded:
        return trades > 1
    return trades > 0 or _is_turned_round(first, lost, gained) or _is_shuffled(first, second)


def _is_turned_round(first: list[Word], lost: set[Link], gained: set[Link]) -> bool:
    """Say whether two neighbours have swapped: "milk chocolate", "chocolate milk"."""
    small = set(keys(first, Role.OPTIONAL))
    return any(link[::-1] in gained and not small & set(link) for link in lost)


def _is_shuffled(first: list[Word], second: list[Word]) -> bool:
    """Say whether the order differs by more than one phrase that has moved to the front or the end."""
    ones, others = (_numbered([w.key for w in words if not w.is_small]) for words in (first, second))
    order = [others[key] for key in ones if key in others]
    steps_back = sum(after < before for before, after in pairwise(order))
    has_fixed_ends = len(order) > 5 and (order[0], order[-1]) == (min(order), max(order))
    return steps_back > (not has_fixed_ends)


def _numbered(keys: list[str]) -> dict[tuple[str, int], int]:
    """Map each key's first, second and later use to its place."""
    return {(key, keys[:place].count(key)): place for place, key in enumerate(keys)}
