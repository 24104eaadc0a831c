"""Whether a greedy answer is right, found with as few passes of the model as will tell."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.prefixes import ONE_TOKEN
from text_cache import CachedLM
from text_cache.local.runs import shared_length
from text_cache.local.transformers import upstream
from text_cache.local.transformers.kv.attention import reusing_prefixes

SYSTEM = "Answer from the notes below."
FIRST_TOKEN = {**ONE_TOKEN, "return_dict_in_generate": True}
MAX_ANSWER_TOKENS, MAX_GUESSED_TOKENS = 20, 12


class Case(NamedTuple):
    question: str
    texts: list[str]
    choices: Sequence[str]
    answer: str
    likely_start: str = ""


class Judge:
    """Judges several answers to one question. Each is a guess at the next, which changes only the time."""

    def __init__(self, lm: CachedLM, case: Case) -> None:
        self._lm, self._case = lm, case
        self._sources = [
            lm.tokenizer.encode(text) for text in (case.likely_start, *case.texts, case.question)
        ]

    def is_right(self, started: Any) -> bool:
        """Tell whether the first choice that an answer names, in its first sentence, is the true one.

        `started` is what `generate` returned for `FIRST_TOKEN`.
        """
        tokenizer, choices = self._lm.tokenizer, "|".join(self._case.choices)
        for answer in islice(self._growing_answer(started), MAX_ANSWER_TOKENS):
            text = tokenizer.decode(answer)
            named = re.search(rf"\b({choices})\b", text, re.IGNORECASE)
            if named or "." in text or tokenizer.eos_token in text:
                break
        self._sources.insert(0, answer)
        return named is not None and named[0].lower() == self._case.answer.lower()

    def _growing_answer(self, started: Any) -> Iterator[list[int]]:
        """Yield the answer after each token. One pass checks several guessed tokens."""
        answer, cache = [int(started.sequences[0, -1])], started[upstream.CACHE]
        yield answer
        while True:
            guess = self._guess(answer)
            with torch.no_grad(), reusing_prefixes():
                output = self._lm.model(torch.tensor([[answer[-1], *guess]]), **{upstream.CACHE: cache})
            chosen = output.logits[0].argmax(-1).numpy()
            agreed = shared_length(np.array(guess), chosen)
            for token in chosen[: agreed + 1].tolist():
                yield (answer := [*answer, token])
            if agreed < len(guess):
                cache.crop(agreed - len(guess))

    def _guess(self, answer: list[int]) -> list[int]:
        """Go on as the source does that has the longest piece of the answer's end."""
        for length in range(len(answer), 0, -1):
            # A short piece is a poor sign, and wrong guesses make a pass slower.
            count = MAX_GUESSED_TOKENS if length == len(answer) else min(3 * length, MAX_GUESSED_TOKENS)
            for source in self._sources:
                for end in range(length, len(source)):
                    if source[end - length : end] == answer[-length:]:
                        return source[end : end + count]
        return []
