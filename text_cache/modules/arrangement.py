"""A schema as tokens at fixed positions, and a prompt as the pieces that it takes from there."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError

from text_cache.kv.runs import Tokens
from text_cache.modules.schema import Module, Schema, Slot, modules_of, select

SEPARATOR = "\n\n"
# No tokenizer averages more, so such a text is refused without the seconds that tokenising it would take.
MOST_CHARACTERS_A_TOKEN = 100
_MODULES, _TEXT = "\ue000modules\ue000", "\ue000text\ue000"


class Span(NamedTuple):
    tokens: Tokens
    positions: Tokens

    @classmethod
    def at(cls, position: int, tokens: Iterable[int]) -> "Span":
        ids = np.fromiter(tokens, np.int32)
        return cls(ids, np.arange(position, position + len(ids), dtype=np.int32))

    @classmethod
    def joining(cls, spans: Iterable["Span"]) -> "Span":
        return cls(*map(np.concatenate, zip(*spans, strict=True)))


class Piece(NamedTuple):
    """Neighbouring tokens of a prompt: those of a module's `stored` span from `first` on, or new ones."""

    span: Span
    module: str | None = None
    first: int = 0


class Gap(NamedTuple):
    slot: Slot
    position: int
    space: str  # A space before a slot belongs to the first token of its value.


@dataclass(frozen=True)
class Placed:
    parts: list[Piece | Gap]
    stored: Span  # The opening and the module's own text, which are computed together and alone.
    end: int


class Arrangement:
    """All modules follow one opening: the start of the chat template, or else the token that starts a text.

    Models park spare attention on their first token. Without a shared one, each module would bring its own.
    """

    def __init__(self, schema: Schema, tokenizer: Any, limit: int) -> None:
        # A copy, because `split_special_tokens` sets a flag that other threads' calls would see and reset.
        self._schema, self._tokenizer, self.limit = schema, copy.deepcopy(tokenizer), limit
        opening, self._before_text, self._after_text = _frame(self._tokenizer)
        self._opening = Span.at(0, opening)
        self.placed: dict[str, Placed] = {}
        starts: dict[str, int] = {}
        end = len(opening)
        for module in modules_of(schema):
            self.placed[module.name] = self._place(module, starts.setdefault(module.place, end))
            end = max(end, self.placed[module.name].end)
            if (needed := end + len(self._before_text) + len(self._after_text) + 1) > limit:
                raise ValueError(
                    f"The schema needs {needed:,} positions up to {module.name!r}, and this model has "
                    f"{limit:,} for modules. Shorten it, or put modules that never meet into a union."
                )

    def pieces(self, text: str, use: Iterable[str], slots: Mapping[str, str]) -> list[Piece]:
        names, values = select(self._schema, use, slots)
        pieces = [Piece(self._opening, names[0] if names else None)]
        for name in names:
            for part in self.placed[name].parts:
                pieces.append(part if isinstance(part, Piece) else self._filled(part, values[part.slot.name]))
        if not (tokens := self._tokens(text, "The prompt")):
            raise ValueError("The prompt is empty. Give some text to follow the modules.")
        start = self.placed[names[-1]].end if names else len(self._opening.tokens)
        pieces.append(Piece(Span.at(start, [*self._before_text, *tokens, *self._after_text])))
        if (end := start + len(pieces[-1].span.tokens)) > self.limit:
            raise ValueError(f"The prompt needs {end:,} positions, and this model has {self.limit:,}.")
        return [piece for piece in pieces if len(piece.span.tokens)]

    def _place(self, module: Module, position: int) -> Placed:
        parts: list[Piece | Gap] = []
        spans, stored, space = [self._opening], len(self._opening.tokens), ""
        for index, part in enumerate(module.parts, 1):
            if isinstance(part, Slot):
                parts.append(Gap(part, position, space))
                position += part.tokens
                continue
            text = part + SEPARATOR if index == len(module.parts) else part
            space = " " if text.endswith(" ") else ""
            tokens = self._tokens(text.removesuffix(space), f"The module {module.name!r}")
            spans.append(Span.at(min(position, self.limit), tokens))
            parts.append(Piece(spans[-1], module.name, stored))
            position, stored = position + len(tokens), stored + len(tokens)
        return Placed(parts, Span.joining(spans), position)

    def _filled(self, gap: Gap, value: str) -> Piece:
        title = f"The value for the slot {gap.slot.name!r}"
        tokens = self._tokens(value, title, gap.space)
        if len(tokens) > gap.slot.tokens:
            raise ValueError(f"{title} has {len(tokens):,} tokens, and the slot holds {gap.slot.tokens:,}.")
        return Piece(Span.at(gap.position, tokens))

    def _tokens(self, text: str, title: str, space: str = "") -> list[int]:
        if not isinstance(text, str):
            raise TypeError(f"{title} must be a string, not {type(text).__name__}.")
        if len(text) > MOST_CHARACTERS_A_TOKEN * self.limit:
            raise ValueError(f"{title} is far longer than this model's {self.limit:,} positions.")
        if text.encode(errors="ignore").decode() != text:
            raise ValueError(f"{title} is not UTF-8 text. Set your terminal, or save the file, as UTF-8.")
        # A document that quotes a special token must not end the message.
        return _continuing(self._tokenizer, space + text, split_special_tokens=True) if text else []


def _continuing(tokenizer: Any, text: str, **options: bool) -> list[int]:
    """The tokens of a text that follows another. SentencePiece would put a space before a text on its own."""
    encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False, **options)
    line_break, behind = encode("\n"), encode(f"\n{text}")
    return list(behind[len(line_break) :] if behind[: len(line_break)] == line_break else encode(text))


def _frame(tokenizer: Any) -> list[list[int]]:
    """The tokens before the modules, between them and the free text, and after that."""
    if not tokenizer.chat_template:
        return [[] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id], [], []]
    with_system = [{"role": "system", "content": _MODULES}, {"role": "user", "content": _TEXT}]
    for messages in (with_system, [{"role": "user", "content": _MODULES + _TEXT}]):
        try:
            rendered = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except TemplateError:  # Some refuse a system message.
            continue
        opening, _, rest = rendered.partition(_MODULES)
        between, found, closing = rest.partition(_TEXT)
        if found:
            first = tokenizer(opening, add_special_tokens=False).input_ids
            return [first, _continuing(tokenizer, between), _continuing(tokenizer, closing)]
    raise ValueError("This model's chat template has no place for modules before the user's text.")
