"""A schema as tokens at fixed positions, and a prompt as the pieces that it takes from there."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from text_cache.local.transformers.documents.schema import Module, Schema, Slot, modules_of, select
from text_cache.local.transformers.documents.tokens import SEPARATOR, PartTokenizer, Span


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
        self._schema, self._tokenizer, self.limit = schema, PartTokenizer(tokenizer, limit), limit
        opening, self._before_text, self._after_text = self._tokenizer.frame()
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
        if not (tokens := self._tokenizer.tokens(text, "The prompt")):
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
            tokens = self._tokenizer.tokens(text.removesuffix(space), f"The module {module.name!r}")
            spans.append(Span.at(min(position, self.limit), tokens))
            parts.append(Piece(spans[-1], module.name, stored))
            position, stored = position + len(tokens), stored + len(tokens)
        return Placed(parts, Span.joining(spans), position)

    def _filled(self, gap: Gap, value: str) -> Piece:
        title = f"The value for the slot {gap.slot.name!r}"
        tokens = self._tokenizer.tokens(value, title, gap.space)
        if len(tokens) > gap.slot.tokens:
            raise ValueError(f"{title} has {len(tokens):,} tokens, and the slot holds {gap.slot.tokens:,}.")
        return Piece(Span.at(gap.position, tokens))
