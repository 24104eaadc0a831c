"""The one way in which documents and modules become a cache to generate from.

Each text's KV is stored once and moved into place. The tokens that matter most to the question are computed
again, now seeing the texts before them. The idea is CacheBlend's (Yao et al., EuroSys 2025).
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cache_core import make_key
from text_cache.local.runs import PrefixMatch, Run, Step
from text_cache.local.transformers import upstream
from text_cache.local.transformers.documents.recompute import blend
from text_cache.local.transformers.documents.rotation import move
from text_cache.local.transformers.documents.self_check import self_check
from text_cache.local.transformers.documents.tokens import PartTokenizer
from text_cache.local.transformers.kv.batch import Batch
from text_cache.local.transformers.kv.engine import Engine, Prefill, Session
from text_cache.local.transformers.kv.layers import Unsupported, stock_copy
from text_cache.local.transformers.kv.pending import Pending, Write, again_if_stale
from text_cache.local.transformers.kv.request import after_first_token, generation_options, read_generation
from text_cache.local.transformers.kv.reuse import Reuse
from text_cache.local.transformers.kv.workspace import Workspace
from text_cache.local.usage import OnUsage, Usage, usage_reporter


class Piece(NamedTuple):
    """Neighbouring tokens of one text. Those of a slot's value are not stored."""

    tokens: list[int]
    is_stored: bool = True


@dataclass(frozen=True)
class AssembledPrompt:
    input_ids: Tensor  # (1, tokens)
    _columns: list[Tensor] = field(repr=False)  # Of each text's stored tokens.
    _maker: PartTokenizer = field(repr=False)

    def __len__(self) -> int:
        return self.input_ids.shape[1]


class Stored(NamedTuple):
    path: PrefixMatch
    cached_tokens: int


class Computed(NamedTuple):
    """A prompt whose KV is all in a workspace."""

    workspace: Workspace
    logits: Tensor  # For the next token: (1, vocabulary).
    cached_tokens: int
    pending: Pending


def _bypass_counts(session: Session) -> dict[str, int]:
    reason = session.identity.foreign_code
    return {"bypasses": 1, f"bypass: {reason}": 1} if reason else {}


class Assembler:
    """Answers the prompts that a subclass makes of its texts."""

    _kind: ClassVar[str]  # In counters.
    _title: ClassVar[str]  # In errors.
    _must_move: ClassVar[bool]  # If not, a model whose KV can't move stores a text for each of its places.
    # All texts follow these tokens. Models park spare attention on their first token, so texts share one.
    _opening: list[int]

    def __init__(self, engine: Engine, tokenizer: Any, recompute: object) -> None:
        if isinstance(recompute, bool) or not isinstance(recompute, Real):
            raise TypeError(f"`recompute` is a number from 0 to 1, not {type(recompute).__name__}.")
        if not 0 <= float(recompute) <= 1:
            raise ValueError(f"`recompute` is a share from 0 to 1, such as 0.3, not {recompute}.")
        if tokenizer is None:
            raise ValueError(f"{self._title} are text, so CachedLM needs a tokenizer.")
        self._engine, self._share, self._generation_tokenizer = engine, float(recompute), tokenizer
        self._limit = upstream.plain_positions(engine.model)
        self._tokenizer = PartTokenizer(tokenizer, self._limit)
        with self._session(None) as session:
            self._rotations = self_check(engine, session.support.layers, self._must_move)

    @again_if_stale
    def prefill(self, prompt: AssembledPrompt, salt: str | None = None) -> Prefill:
        """Return the logits for the token after the prompt."""
        batch = self._batch_of(prompt)
        with self._session(salt) as session, self._computed(session, prompt, batch.ids, 1) as done:
            return Prefill(done.logits, done.cached_tokens, len(prompt) - done.cached_tokens)

    @again_if_stale
    def generate(
        self,
        prompt: AssembledPrompt,
        salt: str | None = None,
        *,
        on_usage: OnUsage | None = None,
        **options: Any,
    ) -> Any:
        """Run `model.generate` on the prompt. As there, each sequence starts with the prompt's own tokens.

        `on_usage` is called before the first new token, with `.cached_tokens` and `.computed_tokens`.
        """
        batch, model, report = self._batch_of(prompt), self._engine.model, usage_reporter(on_usage)
        options = generation_options(options, self._generation_tokenizer) | {"attention_mask": batch.mask}
        with self._session(salt) as session:
            generation = read_generation(model, batch.ids, options)
            room = self._limit - len(prompt) + 1
            if generation.max_columns - len(prompt) > room:
                raise ValueError(f"After this prompt, {room:,} tokens fit. Lower max_new_tokens.")
            with self._computed(session, prompt, batch.ids, generation.copies) as done:
                report(Usage(done.cached_tokens, len(prompt) - done.cached_tokens))
                cache_of = partial(session.support.layers.cache_in, done.workspace, prompt=len(prompt))
                cache, whole = cache_of(len(prompt) - 1), cache_of(len(prompt))
                upstream.skip_prompt_pass(cache, done.logits.expand(generation.copies, 1, -1), whole)
                options = after_first_token(options, done.pending.confirm)
                result = model.generate(input_ids=batch.ids, **(options | {upstream.CACHE: cache}))
                if not isinstance(result, Tensor):
                    result[upstream.CACHE] = stock_copy(result[upstream.CACHE])
                return result

    @contextmanager
    def _session(self, salt: str | None) -> Iterator[Session]:
        """Raise an error for what would be a bypass, because no uncached call gives the same result.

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
                if not upstream.takes_any_mask(engine.model):
                    raise Unsupported("attention other than sdpa or eager")
                yield session
        except Unsupported as reason:
            raise ValueError(f"{self._title} don't work with this model or call: {reason}.") from reason

    def _check_length(self, length: int, title: str) -> None:
        if length > self._limit:
            raise ValueError(f"{title} needs {length:,} positions, and this model has {self._limit:,}.")

    def _prompt(self, texts: list[list[Piece]], question: list[int]) -> AssembledPrompt:
        ids, columns = list(self._opening), []
        for pieces in texts or [[]]:  # The opening is stored even if no text follows it.
            stored: list[int] = []
            for tokens, is_stored in pieces:
                if is_stored:
                    stored += range(len(ids), len(ids) + len(tokens))
                ids += tokens
            columns.append(torch.tensor(stored, dtype=torch.long))
        self._check_length(len(ids) + len(question), "The prompt")
        input_ids = torch.tensor([ids + question], device=self._engine.model.device)
        return AssembledPrompt(input_ids, columns, self._tokenizer)

    def _warm(self, texts: Iterable[list[int]], salt: str | None) -> Usage:
        cached = total = 0
        with self._session(salt) as session:
            for text in texts:
                with self._engine.storing(session) as pending:
                    cached += self._stored(session, pending, torch.tensor(self._opening + text)).cached_tokens
                total += len(self._opening) + len(text)
        self._engine.cache.count({"computed_tokens": total - cached, **_bypass_counts(session)})
        return Usage(cached, total - cached)

    @contextmanager
    def _computed(
        self, session: Session, prompt: AssembledPrompt, ids: Tensor, rows: int
    ) -> Iterator[Computed]:
        """Put a prompt's texts in place, and compute the rest of it."""
        engine, layers, opening = self._engine, session.support.layers, len(self._opening)
        texts = [torch.cat([torch.arange(opening), columns]) for columns in prompt._columns]
        distances = torch.zeros(len(prompt), dtype=torch.long)
        is_placed, is_cached = torch.zeros(2, len(prompt), dtype=torch.bool)
        with ExitStack() as stack:
            pending = stack.enter_context(engine.storing(session))
            stored = self._stored_once(session, pending, ids[0].cpu(), texts)
            pending.has_reused = any(part.cached_tokens for part in stored)
            workspace = stack.enter_context(engine.computing(layers.layout, rows, len(prompt)))
            workspace.forget()
            for number, (columns, (path, cached)) in enumerate(zip(texts, stored, strict=True)):
                first = opening if number else 0  # The first text brings the opening with it.
                moves = (columns - torch.arange(len(columns)))[first:]
                distances[columns[first:]] = moves
                is_placed[columns[first:]] = is_cached[columns[first:cached]] = True
                for distance, count in zip(*moves.unique_consecutive(return_counts=True), strict=True):
                    workspace.place(slice(None), int(distance), path, first, first := first + int(count))
            # The first text is exact up to its first slot.
            exact = int((distances[texts[0]] == 0).sum())
            whole = layers.cache_in(workspace, len(prompt), len(prompt))
            with torch.no_grad():
                if self._rotations is not None:
                    move(engine.model, whole, self._rotations, distances[exact:])
                chosen, logits = blend(engine, whole, ids, is_placed, range(opening, exact), self._share)
            is_cached[chosen] = False
            cached = int(is_cached.sum())
            yield Computed(workspace, logits, cached, pending)
        counts = {
            "cached_tokens": cached,
            "computed_tokens": len(prompt) - cached,
            f"{self._kind}_prompts": 1,
            **_bypass_counts(session),
        }
        is_hot = cached > 0 and not any(part.path.from_store for part in stored)
        self._engine.cache.count({"hits" if cached else "misses": 1, **counts}, hot_hits=is_hot)

    def _stored_once(
        self, session: Session, pending: Pending, ids: Tensor, texts: list[Tensor]
    ) -> list[Stored]:
        """Look each text up once, so that one which a prompt has twice doesn't count as cached."""
        if self._rotations is None:
            return [self._stored(session, pending, ids[columns], columns) for columns in texts]
        contents = [ids[columns].numpy().tobytes() for columns in texts]
        distinct = dict(zip(contents, texts, strict=True))
        stored = {
            content: self._stored(session, pending, ids[columns]) for content, columns in distinct.items()
        }
        return [stored[content] for content in contents]

    def _stored(
        self, session: Session, pending: Pending, ids: Tensor, positions: Tensor | None = None
    ) -> Stored:
        """Find or compute the KV of the opening and one text. By default, the text is at the first place."""
        engine, layers, length = self._engine, session.support.layers, len(ids)
        tokens, first_place = ids.numpy().astype(np.int32), torch.arange(length)
        positions = first_place if positions is None else positions
        place = [] if positions.equal(first_place) else [positions.numpy().astype("<i4").tobytes()]
        # No prefix has such a root, so this KV never serves an exact look-up.
        root = make_key(session.root, "document", *place)
        path = engine.prefixes.match(root, tokens)
        if path.length == length:
            engine.prefixes.touch(path)
            return Stored(path, length)
        batch = engine.checked(Batch.of(ids[None].to(engine.model.device), positions=positions[None]))
        with (
            engine.turn(root, batch.rows, partial(Reuse.cached_length, engine.prefixes, root)),
            engine.computing(layers.layout, 1, length) as workspace,
            torch.no_grad(),
        ):
            reuse = Reuse(engine.prefixes, layers, root, batch, workspace)
            engine.forward(batch, reuse.covered, cache=reuse.cache)
            whole = Run(tokens, workspace.read(0, 0, 0, length))

            def read(start: int, end: int) -> tuple[Tensor, ...]:
                return tuple(
                    part[:, :, start:end].clone(memory_format=torch.contiguous_format)
                    for part in whole.tensors
                )

            store = partial(engine.prefixes.store, root, tokens, path, layers.layout.token_bytes, read)
            pending.writes.append(Write(root, batch.rows, store))
        return Stored(PrefixMatch([Step("", whole, 0, length)], path.from_store), reuse.cached_tokens)

    def _batch_of(self, prompt: AssembledPrompt) -> Batch:
        if not isinstance(prompt, AssembledPrompt) or prompt._maker is not self._tokenizer:
            raise TypeError("Give a prompt that this object's `prompt` method made.")
        return self._engine.checked(Batch.of(prompt.input_ids.to(self._engine.model.device)))
