"""Turning the parts of a prompt into tokens one by one, so that a part has the same tokens in any prompt."""

import copy
from functools import partial
from typing import Any, NamedTuple

from jinja2 import TemplateError

SEPARATOR = "\n\n"
# No tokenizer averages more, so such a text is refused without the seconds that tokenising it would take.
MAX_CHARACTERS_PER_TOKEN = 100
_SYSTEM, _USER = "\ue000system\ue000", "\ue000user\ue000"


class Frame(NamedTuple):
    """A chat template's tokens before the system text, between it and the user's text, and after that."""

    opening: list[int]
    between: list[int]
    closing: list[int]


class PartTokenizer:
    def __init__(self, tokenizer: Any, limit: int) -> None:
        # A copy, because `split_special_tokens` sets a flag that other threads' calls would see and reset.
        self._tokenizer, self._limit = copy.deepcopy(tokenizer), limit

    def tokens(self, text: str, title: str, space: str = "") -> list[int]:
        """Tokenise a text that follows another. `title` names it in errors."""
        self._check(text, title)
        # A document that quotes a special token must not end the message.
        return self._continuing(space + text, split_special_tokens=True) if text else []

    def paragraph(self, text: str, title: str) -> list[int]:
        """Tokenise a text and a blank line. A word follows, since line breaks differ at the very end."""
        self._check(text, title)
        return self._continuing(f"{text.strip()}{SEPARATOR}A", split_special_tokens=True)[:-1]

    def frame(self, has_system: bool = True) -> Frame:
        tokenizer = self._tokenizer
        if not tokenizer.chat_template:
            return Frame([] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id], [], [])
        both = [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": _USER}]
        user_only = [{"role": "user", "content": _SYSTEM + _USER}]
        for messages in (both, user_only) if has_system else (user_only,):
            try:
                rendered = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            except TemplateError:  # Some refuse a system message.
                continue
            opening, _, rest = rendered.partition(_SYSTEM)
            between, found, closing = rest.partition(_USER)
            if found:
                first = tokenizer(opening, add_special_tokens=False).input_ids
                return Frame(first, self._continuing(between), self._continuing(closing))
        raise ValueError("This model's chat template has no place for other texts before the user's.")

    def _check(self, text: str, title: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"{title} must be a string, not {type(text).__name__}.")
        if len(text) > MAX_CHARACTERS_PER_TOKEN * self._limit:
            raise ValueError(f"{title} is far longer than this model's {self._limit:,} positions.")
        if text.encode(errors="ignore").decode() != text:
            raise ValueError(f"{title} is not UTF-8 text. Set your terminal, or save the file, as UTF-8.")

    def _continuing(self, text: str, **options: bool) -> list[int]:
        """Tokenise a text that follows another. SentencePiece puts a space before a text on its own."""
        encode = partial(self._tokenizer.encode, add_special_tokens=False, verbose=False, **options)
        line_break, behind = encode("\n"), encode(f"\n{text}")
        return list(behind[len(line_break) :] if behind[: len(line_break)] == line_break else encode(text))
