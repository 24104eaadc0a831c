"""What modules and documents share: KV stored for each text, and generating from a cache made of it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from cache_core import make_key
from text_cache.local.transformers import upstream
from text_cache.local.transformers.documents.tokens import Span
from text_cache.local.transformers.kv.batch import Batch
from text_cache.local.transformers.kv.engine import Engine, OnUsage, Prefill, Session, Usage, usage_reporter
from text_cache.local.transformers.kv.layers import Unsupported, stock_copy
from text_cache.local.transformers.kv.request import generation_options, read_generation
from text_cache.local.transformers.kv.reuse import Reuse
from text_cache.local.transformers.kv.runs import PrefixMatch, Run, Step


@dataclass(frozen=True)
class AssembledPrompt:
    input_ids: Tensor  # (1, tokens)
    position_ids: Tensor  # The same shape. Unused modules and unfilled parts of slots leave gaps.

    def __len__(self) -> int:
        return self.input_ids.shape[1]


@dataclass(frozen=True)
class Warmed:
    cached_tokens: int
    computed_tokens: int


class Stored(NamedTuple):
    path: PrefixMatch
    cached_tokens: int


Prompt = TypeVar("Prompt", bound=AssembledPrompt)


def _bypass_counts(session: Session) -> dict[str, int]:
    reason = session.identity.foreign_code
    return {"bypasses": 1, f"bypass: {reason}": 1} if reason else {}


class Assembler(ABC, Generic[Prompt]):
    _kind: ClassVar[str]  # In keys and counters.
    _title: ClassVar[str]  # In errors.

    def __init__(self, engine: Engine, tokenizer: Any) -> None:
        if tokenizer is None:
            raise ValueError(f"{self._title} are text, so CachedLM needs a tokenizer.")
        self._engine, self._tokenizer = engine, tokenizer
        self._limit = upstream.plain_positions(engine.model)

    def prefill(self, prompt: Prompt, salt: str | None = None) -> Prefill:
        """The logits for the token after the prompt."""
        batch = self._batch_of(prompt)
        with self._session(salt) as session, self._assembled(session, prompt, 1) as (cache, cached):
            with torch.no_grad():
                output = self._engine.forward(batch, cache.get_seq_length(), cache=cache)
            return Prefill(output.logits[:, -1].clone(), cached, len(prompt) - cached)

    def generate(
        self, prompt: Prompt, salt: str | None = None, *, on_usage: OnUsage | None = None, **options: Any
    ) -> Any:
        """`model.generate` on the prompt. As there, each sequence starts with the prompt's own tokens.

        `on_usage` is called before the first new token, with `.cached_tokens` and `.computed_tokens`.
        """
        batch, model, report = self._batch_of(prompt), self._engine.model, usage_reporter(on_usage)
        options = generation_options(options, self._tokenizer) | {"attention_mask": batch.mask}
        with self._session(salt) as session:
            generation = read_generation(model, batch.ids, options)
            room = self._limit - int(batch.positions[0, -1])
            if generation.max_columns - len(prompt) > room:
                raise ValueError(f"After this prompt, {room:,} tokens fit. Lower max_new_tokens.")
            with self._assembled(session, prompt, generation.copies) as (cache, cached):
                report(Usage(cached, len(prompt) - cached))
                options |= {"position_ids": batch.positions, upstream.CACHE: cache}
                result = model.generate(input_ids=batch.ids, **options)
                if not isinstance(result, Tensor):
                    result[upstream.CACHE] = stock_copy(cache)
                return result

    @contextmanager
    def _session(self, salt: str | None) -> Iterator[Session]:
        """What would be a bypass is an error here, because no uncached call gives the same result.

        But a model with a hook or a patch computes every text anew, and stores none.
        """
        engine = self._engine
        try:
            with engine.one_at_a_time:
                session = engine.session(salt, allow_foreign_code=True)
                if session.support.layers.states:
                    raise Unsupported("recurrent layers")
                if "position_ids" not in engine.forward.takes:
                    raise Unsupported("a model that takes no position_ids")
                if upstream.gaps_split_sequences(engine.model):
                    raise Unsupported("attention other than sdpa or eager")
                yield session
        except Unsupported as reason:
            raise ValueError(f"{self._title} don't work with this model or call: {reason}.") from reason

    @abstractmethod
    def _assembled(
        self, session: Session, prompt: Prompt, rows: int
    ) -> AbstractContextManager[tuple[Any, int]]:
        """A cache of the prompt up to some point before its end, and how many tokens were not computed."""

    @abstractmethod
    def _made(self, prompt: object) -> bool:
        """Whether this is one of this object's prompts."""

    def _root_parts(self, span: Span) -> list[bytes]:
        """What a span's KV depends on, beside the model, the salt and its tokens."""
        return []

    def _warm(self, spans: Iterable[Span], salt: str | None) -> Warmed:
        cached = total = 0
        with self._session(salt) as session:
            for span in spans:
                cached += self._stored(session, span).cached_tokens
                total += len(span.tokens)
        self._engine.cache.count({"computed_tokens": total - cached, **_bypass_counts(session)})
        return Warmed(cached, total - cached)

    def _count(self, session: Session, prompt: Prompt, cached: int, parts: Iterable[Stored]) -> None:
        counts = {
            "cached_tokens": cached,
            "computed_tokens": len(prompt) - cached,
            f"{self._kind}_prompts": 1,
            **_bypass_counts(session),
        }
        is_hot = cached > 0 and not any(part.path.from_store for part in parts)
        self._engine.cache.count({"hits" if cached else "misses": 1, **counts}, hot_hits=is_hot)

    def _stored(self, session: Session, span: Span) -> Stored:
        """A span's KV, computed with nothing before it unless it is cached."""
        engine, layers, length = self._engine, session.support.layers, len(span.tokens)
        # No prefix has such a root, so this KV never serves an exact look-up.
        root = make_key(session.root, self._kind, *self._root_parts(span))
        path = engine.prefixes.match(root, span.tokens)
        if path.length == length:
            engine.prefixes.touch(path)
            return Stored(path, length)
        batch = self._batch(span)
        with (
            engine.arrivals.turn(root, batch.rows, partial(Reuse.cached_length, engine.prefixes, root)),
            engine.computing(layers.layout, 1, length) as workspace,
            torch.no_grad(),
        ):
            reuse = Reuse(engine.prefixes, layers, root, batch, workspace)
            engine.forward(batch, reuse.covered, cache=reuse.cache)
            if engine.is_model_unchanged(session):
                reuse.store()
            # From the workspace, because the budget may have kept only a part.
            whole = Run(span.tokens, workspace.read(0, 0, 0, length))
        return Stored(PrefixMatch([Step("", whole, 0, length)], path.from_store), reuse.cached_tokens)

    def _batch(self, span: Span) -> Batch:
        ids, positions = (torch.from_numpy(part).long()[None].to(self._engine.model.device) for part in span)
        return self._engine.checked(Batch.of(ids, positions=positions))

    def _batch_of(self, prompt: Prompt) -> Batch:
        if not self._made(prompt):
            raise TypeError("Give a prompt that this object's `prompt` method made.")
        device = self._engine.model.device
        return self._engine.checked(
            Batch.of(prompt.input_ids.to(device), None, prompt.position_ids.to(device))
        )
