"""`PromptModules`: prompts assembled from KV that was computed for each module alone.

This is "Prompt Cache" (Gim et al., MLSys 2024). Modules don't attend to each other, so it is approximate.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cache_core import make_key
from text_cache import upstream
from text_cache.kv.batch import Batch
from text_cache.kv.engine import Engine, Prefill, Session
from text_cache.kv.layers import Unsupported, stock_copy
from text_cache.kv.request import generation_options, read_generation
from text_cache.kv.reuse import Reuse
from text_cache.kv.runs import Path, Run, Step
from text_cache.modules.arrangement import Arrangement, Piece, Span
from text_cache.modules.schema import Schema


@dataclass(frozen=True)
class ModularPrompt:
    input_ids: Tensor  # (1, tokens)
    position_ids: Tensor  # The same shape, with gaps for unused modules and unfilled parts of slots.
    _pieces: list[Piece] = field(repr=False)
    _arrangement: Arrangement = field(repr=False)

    def __len__(self) -> int:
        return self.input_ids.shape[1]


@dataclass(frozen=True)
class Warmed:
    cached_tokens: int
    computed_tokens: int


class PromptModules:
    """A schema laid out for one model, as `CachedLM.modules` returns it. Safe from several threads."""

    def __init__(self, engine: Engine, tokenizer: Any, schema: Schema) -> None:
        if not isinstance(schema, Schema):
            raise TypeError(f"Give a Schema, or Schema.load(path), not {type(schema).__name__}.")
        if tokenizer is None:
            raise ValueError("Modules are text, so CachedLM needs a tokenizer.")
        self._engine = engine
        with self._session(None):
            self._arrangement = Arrangement(schema, tokenizer, upstream.plain_positions(engine.model))
        self._tokenizer = tokenizer

    def prompt(self, text: str, use: Iterable[str], slots: Mapping[str, str] | None = None) -> ModularPrompt:
        """The modules named in `use`, in the schema's order and with their slots filled, and then `text`."""
        pieces = self._arrangement.pieces(text, use, slots or {})
        batch = self._batch(Span.joining(piece.span for piece in pieces))
        return ModularPrompt(batch.ids, batch.positions, pieces, self._arrangement)

    def warm(self, salt: str | None = None) -> Warmed:
        """Compute and store each module that isn't cached."""
        spans = [placed.stored for placed in self._arrangement.placed.values()]
        with self._session(salt) as session:
            cached = sum(self._module(session, span)[1] for span in spans)
        computed = sum(len(span.tokens) for span in spans) - cached
        self._engine.cache.count({"computed_tokens": computed})
        return Warmed(cached, computed)

    def prefill(self, prompt: ModularPrompt, salt: str | None = None) -> Prefill:
        """The logits for the token after the prompt."""
        batch = self._batch_of(prompt)
        with self._session(salt) as session, self._assembled(session, prompt, 1) as (cache, cached):
            with torch.no_grad():
                output = self._engine.forward(batch, cache.get_seq_length(), cache=cache)
            return Prefill(output.logits[:, -1].clone(), cached, len(prompt) - cached)

    def generate(self, prompt: ModularPrompt, salt: str | None = None, **options: Any) -> Any:
        """`model.generate` on the prompt. As there, each sequence starts with the prompt's own tokens."""
        batch, model = self._batch_of(prompt), self._engine.model
        options = generation_options(options, self._tokenizer) | {"attention_mask": batch.mask}
        with self._session(salt) as session:
            generation = read_generation(model, batch.ids, options)
            room = self._arrangement.limit - int(batch.positions[0, -1])
            if generation.most_columns - len(prompt) > room:
                raise ValueError(f"After this prompt, {room:,} tokens fit. Lower max_new_tokens.")
            with self._assembled(session, prompt, generation.copies) as (cache, _):
                options |= {"position_ids": batch.positions, upstream.CACHE: cache}
                result = model.generate(input_ids=batch.ids, **options)
                if not isinstance(result, Tensor):
                    result[upstream.CACHE] = stock_copy(cache)
                return result

    @contextmanager
    def _session(self, salt: str | None) -> Iterator[Session]:
        """What would be a bypass is an error here, because no uncached call gives the same result."""
        engine = self._engine
        try:
            with engine.one_at_a_time:
                session = engine.session(salt)
                if session.support.layers.states:
                    raise Unsupported("recurrent layers")
                if "position_ids" not in engine.forward.takes:
                    raise Unsupported("a model that takes no position_ids")
                if upstream.gaps_split_sequences(engine.model):
                    raise Unsupported("attention other than sdpa or eager")
                yield session
        except Unsupported as reason:
            raise ValueError(f"Prompt modules don't work with this model or call: {reason}.") from reason

    @contextmanager
    def _assembled(self, session: Session, prompt: ModularPrompt, rows: int) -> Iterator[tuple[Any, int]]:
        """A cache of all but the prompt's last piece, and the number of tokens that were not computed."""
        engine, layers, pieces = self._engine, session.support.layers, prompt._pieces[:-1]
        names = dict.fromkeys(piece.module for piece in pieces if piece.module)
        modules = {name: self._module(session, self._arrangement.placed[name].stored) for name in names}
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
        counts = {"cached_tokens": cached, "computed_tokens": len(prompt) - cached, "module_prompts": 1}
        is_hot = cached > 0 and not any(path.from_store for path, _ in modules.values())
        engine.cache.count({"hits" if cached else "misses": 1, **counts}, hot_hits=is_hot)

    def _module(self, session: Session, span: Span) -> tuple[Path, int]:
        """A module's KV, and how many of its tokens were cached."""
        engine, layers, length = self._engine, session.support.layers, len(span.tokens)
        # No prefix has such a root, so this KV never serves an exact look-up.
        root = make_key(session.root, "module", span.positions.astype("<i4").tobytes())
        path = engine.prefixes.match(root, span.tokens)
        if path.length == length:
            engine.prefixes.touch(path)
            return path, length
        batch = self._batch(span)
        with engine.computing(layers.layout, 1, length) as workspace, torch.no_grad():
            reuse = Reuse(engine.prefixes, layers, root, batch, workspace)
            engine.forward(batch, reuse.covered, cache=reuse.cache)
            if engine.is_still(session):
                reuse.store()
            # From the workspace, because the budget may have kept only a part.
            whole = Run(span.tokens, workspace.read(0, 0, 0, length))
        return Path([Step("", whole, 0, length)], path.from_store), reuse.cached_tokens

    def _batch(self, span: Span) -> Batch:
        ids, positions = (torch.from_numpy(part).long()[None].to(self._engine.model.device) for part in span)
        return self._engine.checked(Batch.of(ids, positions=positions))

    def _batch_of(self, prompt: ModularPrompt) -> Batch:
        if not isinstance(prompt, ModularPrompt) or prompt._arrangement is not self._arrangement:
            raise TypeError("Give a prompt that this object's `prompt` method made.")
        return self._batch(Span.joining(piece.span for piece in prompt._pieces))
