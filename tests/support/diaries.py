"""Seeded tasks in prose: who did a deed that is asked in other words, and what somebody bought."""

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
# What happened, and the same as a question has it.
DEEDS = [
    ("After lunch, {} climbed a ladder and fixed the leaking roof.", "repaired the roof"),
    ("It was {} who baked a chocolate cake for the party.", "made the cake"),
    ("{} stayed late, and painted the garden fence green.", "painted the fence"),
    ("On the way home, {} lost the keys to the van.", "lost the van's keys"),
    ("Everyone thanked {}, who had paid for the train tickets.", "bought the tickets"),
    ("Nobody else dared, so {} phoned the angry landlord.", "called the landlord"),
    ("By accident, {} broke the kitchen window with a ball.", "smashed the window"),
    ("In the evening {} played the piano for the guests.", "played music for the guests"),
    ("The letter to the bank was written by {}.", "wrote to the bank"),
    ("{} got up early and took the dog for a walk.", "walked the dog"),
    ("While tidying the attic, {} found an old gold ring.", "discovered the ring"),
    ("At last {} won the chess tournament.", "was the winner at chess"),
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


def diary(seed: int, asides: int) -> dict[str, dict[str, str]]:
    """For each day its entry, and who did each of its three deeds."""
    chance = random.Random(seed)
    events = list(zip(chance.sample(PEOPLE, len(PEOPLE)), chance.sample(DEEDS, len(DEEDS)), strict=True))
    entries = {}
    for index, day in enumerate(DAYS):
        own = events[index :: len(DAYS)]
        sentences = [told.format(person) for person, (told, _) in own] + chance.sample(ASIDES, asides)
        chance.shuffle(sentences)
        entries[f"Diary, {day}. " + " ".join(sentences)] = {asked: person for person, (_, asked) in own}
    return entries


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
