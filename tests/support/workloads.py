"""Prompts as four kinds of application send them, and what a perfect prefix cache would reuse."""

import random

from tests.support.language import VOCABULARY


def _text(rng, least, most):
    return [rng.randrange(3, VOCABULARY) for _ in range(rng.randint(least, most))]


def chatbot(rng):
    """Like the others, yields a prompt and is sent that prompt with its answer."""
    chats = [_text(rng, 40, 40)] * 4
    for _ in range(16):
        user = rng.randrange(len(chats))
        chats[user] = yield chats[user] + _text(rng, 3, 15)


def agent(rng):
    history = _text(rng, 90, 90)
    for step in range(14):
        if step == 9:  # Old tool results are cut out to save room.
            history = history[:110] + history[170:]
        history = yield history + _text(rng, 5, 25)


def document_questions(rng):
    system, documents = _text(rng, 20, 20), [_text(rng, 60, 130) for _ in range(3)]
    for _ in range(14):
        yield system + rng.choice(documents) + _text(rng, 4, 10)


def few_shot(rng):
    examples = [_text(rng, 10, 40) for _ in range(6)]
    for _ in range(14):
        shots = examples[: rng.randint(1, 5)] + rng.sample(examples, 1)
        yield [token for shot in shots for token in shot] + _text(rng, 4, 10)


WORKLOADS = [chatbot, agent, document_questions, few_shot]


def replay(workload, answer, seed=0):
    """Call `answer(prompt)` for each request, and return the tokens that a brute-force search would reuse."""
    requests, seen, reusable, answered = workload(random.Random(seed)), [], [], None
    while True:
        try:
            prompt = requests.send(answered)
        except StopIteration:
            return reusable
        reusable.append(longest_prefix(prompt[:-1], seen))
        answered = answer(prompt)
        seen.append(answered[:-1])


def longest_prefix(prompt, seen):
    lengths = range(len(prompt), 0, -1)
    return next((length for length in lengths if any(s[:length] == prompt[:length] for s in seen)), 0)
