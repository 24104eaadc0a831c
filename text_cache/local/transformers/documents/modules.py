"""`PromptModules`: documents that a schema names and orders, and that may have slots.

The schema is that of "Prompt Cache" (Gim et al., MLSys 2024).
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from text_cache.local.transformers.documents.assembly import AssembledPrompt, Assembler, Piece
from text_cache.local.transformers.documents.schema import Module, Schema, Slot, modules_of, select
from text_cache.local.transformers.documents.tokens import SEPARATOR
from text_cache.local.transformers.kv.engine import Engine
from text_cache.local.usage import Usage


class Blank(NamedTuple):
    slot: Slot
    space: str  # A space before a slot belongs to the first token of its value.


class PromptModules(Assembler):
    """A schema tokenised for one model, as `CachedLM.modules` returns it. It is safe from several threads."""

    _kind, _title, _must_move = "module", "Prompt modules", False

    def __init__(self, engine: Engine, tokenizer: Any, schema: Schema, recompute: float) -> None:
        if not isinstance(schema, Schema):
            raise TypeError(f"Give a Schema, or Schema.load(path), not {type(schema).__name__}.")
        super().__init__(engine, tokenizer, recompute)
        self._schema = schema
        self._opening, self._between, self._closing = self._tokenizer.frame()
        self._parts = {module.name: list(self._tokenized(module)) for module in modules_of(schema)}
        for name in schema.names:
            self._check_length(len(self._opening) + len(self._own_tokens(name)), f"The module {name!r}")

    def prompt(
        self, text: str, use: Iterable[str], slots: Mapping[str, str] | None = None
    ) -> AssembledPrompt:
        """Join the modules in `use`, in the schema's order and with their slots filled, and then `text`."""
        names, values = select(self._schema, use, slots or {})
        if not (asked := self._tokenizer.tokens(text, "The prompt")):
            raise ValueError("The prompt is empty. Give some text to follow the modules.")
        texts = [
            [part if isinstance(part, Piece) else self._filled(part, values) for part in self._parts[name]]
            for name in names
        ]
        return self._prompt(texts, [*self._between, *asked, *self._closing])

    def warm(self, salt: str | None = None) -> Usage:
        """Compute and store each module that isn't cached."""
        return self._warm(map(self._own_tokens, self._parts), salt)

    def _own_tokens(self, name: str) -> list[int]:
        return [token for part in self._parts[name] if isinstance(part, Piece) for token in part.tokens]

    def _tokenized(self, module: Module) -> Iterator[Piece | Blank]:
        space = ""
        for index, part in enumerate(module.parts, 1):
            if isinstance(part, Slot):
                yield Blank(part, space)
            else:
                text = part + SEPARATOR if index == len(module.parts) else part
                space = " " if text.endswith(" ") else ""
                yield Piece(self._tokenizer.tokens(text.removesuffix(space), f"The module {module.name!r}"))

    def _filled(self, blank: Blank, values: Mapping[str, str]) -> Piece:
        name, room = blank.slot
        tokens = self._tokenizer.tokens(
            values[name], title := f"The value for the slot {name!r}", blank.space
        )
        if len(tokens) > room:
            raise ValueError(f"{title} has {len(tokens):,} tokens, and the slot holds {room:,}.")
        return Piece(tokens, is_stored=False)
