"""A seeded look-up task: documents of made-up facts, and questions with a one-word answer."""

import random

TOWNS = ["Avonlea", "Brindle", "Corvin", "Dunmore", "Eskdale", "Farrow"]
FACTS = {
    "colour of the flag": ["red", "blue", "green", "yellow", "purple", "orange", "black", "white"],
    "animal on the crest": ["lion", "eagle", "bear", "wolf", "horse", "fox", "owl", "deer"],
    "main export": ["wool", "salt", "timber", "cheese", "copper", "glass", "honey", "paper"],
    "first name of the mayor": ["Anna", "Peter", "Maria", "James", "Laura", "David", "Emma", "Oscar"],
}
FILLERS = [
    "The streets are quiet in the morning.",
    "A market is held in the square every week.",
    "Visitors often arrive by train.",
    "The old bridge was repaired some years ago.",
    "Children walk to school along the river.",
    "Winters are long, and summers are mild.",
    "The library stays open until the evening.",
    "Several farms lie just outside the walls.",
]


def world(seed: int, fillers: int) -> tuple[dict[str, str], dict[tuple[str, str], str]]:
    """A document for each town, and the answer for each town and fact. No two towns share an answer."""
    chance = random.Random(seed)
    answers = {
        (town, fact): value
        for fact, values in FACTS.items()
        for town, value in zip(TOWNS, chance.sample(values, len(TOWNS)), strict=True)
    }
    documents = {}
    for town in TOWNS:
        sentences = [f"The {fact} of {town} is {answers[town, fact]}." for fact in FACTS]
        sentences += chance.choices(FILLERS, k=fillers)
        chance.shuffle(sentences)
        documents[town] = f"About the town of {town}. " + " ".join(sentences)
    return documents, answers
