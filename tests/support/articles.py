"""A seeded reading task: texts of unlike kinds with numbers in them, and questions in other words."""

import random

NUMBERS = [str(number) for number in range(21, 80)]
# A text, and a question for each of its blanks.
ARTICLES = [
    (
        "Lentil bake. Rinse the lentils and simmer them with a bay leaf until they are soft. Fry an onion "
        "in butter, then stir in {} grams of flour and enough milk to make a thick sauce. Mix everything "
        "in a deep dish and cover it with breadcrumbs. Bake for {} minutes, until the top is golden. It "
        "keeps well in the fridge, and tastes better the next day.",
        ["How much flour goes into the lentil bake?", "How long does the lentil bake stay in the oven?"],
    ),
    (
        "Dear Ms Okafor, thank you for booking with the Hotel Miramar. You will be staying in room {}, "
        "which looks out on the garden. Breakfast is served on the terrace, and is included in your rate. "
        "If you come by car, parking costs {} euros a night. Please tell us if you expect to arrive late, "
        "so that the porter can wait for you. Kind regards, the front desk.",
        ["Which room does Ms Okafor have?", "What is the price of parking at the hotel?"],
    ),
    (
        "The Hawks won again on Saturday, in front of a noisy home crowd. Their captain, Dana Reyes, scored "
        "{} points and hardly left the court. The visitors led at half time, but tired badly towards the "
        "end. The coach, who has been with the club for {} years, called it the best game of the season. "
        "The team travels north for its next match.",
        ["How many points did Dana Reyes get?", "How long has the coach been at the club?"],
    ),
    (
        "For sale: a wooden sailing boat, built by hand and always kept under cover. She is {} feet long "
        "and sleeps a small family in comfort. The sails were replaced last spring, and the hull has just "
        "been painted. Her fuel tank holds {} litres. We are selling only because we are moving inland. "
        "Viewing is by appointment at the marina.",
        ["What is the length of the boat?", "How much fuel can the boat carry?"],
    ),
    (
        "Field report. We reached the island at dawn and walked the whole of its western cliff. We counted "
        "{} puffin nests, most of them close to the lighthouse. Gulls were everywhere, and made the work "
        "slow. In the afternoon the wind rose to {} knots, so we packed up early. No rats were seen, and "
        "the traps were left in place.",
        ["How many puffin nests were found?", "How strong did the wind get?"],
    ),
    (
        "Notice to staff. The office moves to the new building at the end of the month. To get there, take "
        "bus number {} from the station. Please pack your own desk, and label every box with your name. "
        "Passwords for the new network must be changed every {} days. The canteen will open later in the "
        "year, so bring your lunch until then.",
        ["Which bus goes to the new office?", "How often must passwords be changed?"],
    ),
]


def articles(seed: int) -> dict[str, dict[str, str]]:
    """For each text, the answers to its questions. No number stands twice."""
    numbers = iter(random.Random(seed).sample(NUMBERS, len(NUMBERS)))
    texts = {}
    for text, questions in ARTICLES:
        answers = {question: next(numbers) for question in questions}
        texts[text.format(*answers.values())] = answers
    return texts
