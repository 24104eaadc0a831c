"""`PromptModules`: prompts assembled from KV that was computed for each module alone.

This is "Prompt Cache" (Gim et al., MLSys 2024). Modules don't attend to each other, so it is approximate.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from text_cache.local.transformers.documents.arrangement import Arrangement, Piece
from text_cache.local.transformers.documents.assembly import AssembledPrompt, Assembler, Warmed
from text_cache.local.transformers.documents.schema import Schema
from text_cache.local.transformers.documents.tokens import Span
from text_cache.local.transformers.kv.engine import Engine, Session


@dataclass(frozen=True)
class ModularPrompt(AssembledPrompt):
    _pieces: list[Piece] = field(repr=False)
    _arrangement: Arrangement = field(repr=False)


class PromptModules(Assembler[ModularPrompt]):
    """A schema laid out for one model, as `CachedLM.modules` returns it. Safe from several threads."""

    _kind, _title = "module", "Prompt modules"

    def __init__(self, engine: Engine, tokenizer: Any, schema: Schema) -> None:
        if not isinstance(schema, Schema):
            raise TypeError(f"Give a Schema, or Schema.load(path), not {type(schema).__name__}.")
        super().__init__(engine, tokenizer)
        with self._session(None):
            self._arrangement = Arrangement(schema, tokenizer, self._limit)

    def prompt(self, text: str, use: Iterable[str], slots: Mapping[str, str] | None = None) -> ModularPrompt:
        """The modules named in `use`, in the schema's order and with their slots filled, and then `text`."""
        pieces = self._arrangement.pieces(text, use, slots or {})
        batch = self._batch(Span.joining(piece.span for piece in pieces))
        return ModularPrompt(batch.ids, batch.positions, pieces, self._arrangement)

    def warm(self, salt: str | None = None) -> Warmed:
        """Compute and store each module that isn't cached."""
        return self._warm((placed.stored for placed in self._arrangement.placed.values()), salt)

    @contextmanager
    def _assembled(self, session: Session, prompt: ModularPrompt, rows: int) -> Iterator[tuple[Any, int]]:
        """A cache of all but the prompt's last piece, and the number of tokens that were not computed."""
        engine, layers, pieces = self._engine, session.support.layers, prompt._pieces[:-1]
        names = dict.fromkeys(piece.module for piece in pieces if piece.module)
        modules = {name: self._stored(session, self._arrangement.placed[name].stored) for name in names}
        batch = self._batch_of(prompt).repeated(rows)
        with engine.computing(layers.layout, rows, len(prompt)) as workspace:
            workspace.forget()
            column = cached = 0
            for (tokens, _), name, first in pieces:
                end = column + len(tokens)
                if name:
                    path, reused = modules[name]
                    workspace.place(slice(None), column - first, path, first, first + len(tokens))
                    cached += min(max(reused - first, 0), len(tokens))
                else:  # A slot's value, computed while the cache holds just what comes before it.
                    before = layers.cache_in(workspace, column, len(prompt))
                    with torch.no_grad():
                        engine.forward(batch, column, end, cache=before)
                column = end
            yield layers.cache_in(workspace, column, len(prompt)), cached
        self._count(session, prompt, cached, modules.values())

    def _made(self, prompt: object) -> bool:
        return isinstance(prompt, ModularPrompt) and prompt._arrangement is self._arrangement

    def _root_parts(self, span: Span) -> list[bytes]:
        return [span.positions.astype("<i4").tobytes()]
