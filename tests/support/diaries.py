"""A seeded task in prose: what somebody in a diary bought."""

import random

PEOPLE = [
    "Alice",
    "Bruno",
    "Clara",
    "Daniel",
    "Elena",
    "Frank",
    "Grace",
    "Henry",
    "Irene",
    "Jonas",
    "Karen",
    "Louis",
]
ASIDES = [
    "It rained for most of the day.",
    "The heating made an odd noise again.",
    "There was soup for dinner, as usual.",
    "We talked for a while about the holidays.",
    "The post came later than expected.",
    "Traffic on the main road was heavy.",
    "The shop on the corner was closed.",
    "A cold wind blew in from the sea.",
]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday"]
GOODS = [
    "lamp",
    "kettle",
    "bicycle",
    "hat",
    "guitar",
    "clock",
    "mirror",
    "ladder",
    "camera",
    "tent",
    "rug",
    "kite",
]
TRIPS = [
    "After lunch, {} went into town and bought a {}.",
    "{} bought a {} from a neighbour.",
    "On the way home, {} stopped at the market and bought a {}.",
    "We were surprised when {} bought a {}.",
]


def shopping_diary(seed: int, asides: int) -> dict[str, dict[str, str]]:
    """For each day its entry, and what each of its three people bought."""
    chance = random.Random(seed)
    events = list(zip(chance.sample(PEOPLE, len(PEOPLE)), chance.sample(GOODS, len(GOODS)), strict=True))
    entries = {}
    for index, day in enumerate(DAYS):
        own = events[index :: len(DAYS)]
        sentences = [chance.choice(TRIPS).format(*event) for event in own] + chance.sample(ASIDES, asides)
        chance.shuffle(sentences)
        entries[f"Diary, {day}. " + " ".join(sentences)] = dict(own)
    return entries
