"""`CachedLM`: a causal language model that computes each prompt prefix once."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from cache_core import Budget, Cache
from cache_core.digests import Digests
from cache_core.stores.locations import Location
from text_cache.local.rates import MIN_TIMED_TOKENS, Rates
from text_cache.local.runs import Run
from text_cache.local.storage import DAY, kv_location, open_kv_cache
from text_cache.local.transformers import loading, upstream
from text_cache.local.transformers.documents import DEFAULT_RECOMPUTE
from text_cache.local.transformers.documents.documents import Documents
from text_cache.local.transformers.documents.modules import PromptModules
from text_cache.local.transformers.documents.schema import Schema
from text_cache.local.transformers.dropin import ModelWrapper
from text_cache.local.transformers.kv.batch import Batch, token_matrix
from text_cache.local.transformers.kv.codec import TensorCodec
from text_cache.local.transformers.kv.engine import Engine, Prefill, Session
from text_cache.local.transformers.kv.fingerprint import Remember
from text_cache.local.transformers.kv.layers import Unsupported, stock_copy
from text_cache.local.transformers.kv.pending import Pending, Write, again_if_stale
from text_cache.local.transformers.kv.request import (
    after_first_token,
    after_prompt,
    check_room,
    generation_options,
    read_generation,
)
from text_cache.local.transformers.kv.reuse import Reuse
from text_cache.local.transformers.kv.scoring import checked_continuations, score_behind, score_uncached
from text_cache.local.transformers.kv.snapshots import SnapshotReuse
from text_cache.local.usage import OnUsage, Usage, count_bypass, usage_reporter

Publish = Callable[[Callable[[], None]], Usage]


class CachedLM(ModelWrapper):
    """Wraps a Hugging Face causal language model. Its methods are safe from several threads.

    It has the model's attributes too, so it can stand in for the model, as in a `pipeline`.
    A deep copy has its own model and shares the cache. A pickle holds the model and the cache's location.

    Args:
        model: The model, with or without peft adapters. Its weights are hashed now.
        tokenizer: Kept as `.tokenizer`, and passed to `generate` for stop strings.
        cache: A folder, "memory://" or "redis://…". Stored KV reveals the prompt, so the default is
            memory unless `PROMPT_CACHE_URL` is set.
        budget: Byte limits. By default a tenth of the device's memory, and 8 GB in a folder.
        ttl: Seconds that an unused prefix is kept, or 0 or None for no limit.
    """

    def __init__(
        self,
        model: upstream.Model,
        tokenizer: Any = None,
        cache: Location = None,
        *,
        budget: Budget | None = None,
        ttl: float | None = DAY,
        _remember: Remember | None = None,
    ) -> None:
        base = upstream.base_of(model) if isinstance(model, torch.nn.Module) else None
        if base is None or not base.can_generate():
            raise TypeError(
                f"CachedLM wraps a causal language model of transformers, not {type(model).__name__}. "
                "To load one by name, use CachedLM.from_pretrained."
            )
        loading.check_decoder_only(base.config, type(base).__name__)
        self.model, self.tokenizer = model, tokenizer
        codec = TensorCodec(base.device)
        self.cache: Cache[Run] = open_kv_cache(codec, cache, budget, ttl)
        self._engine = Engine(model, self.cache, codec, Rates(kv_location(cache)), _remember)

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        cache: Location = None,
        budget: Budget | None = None,
        ttl: float | None = DAY,
        device: str | torch.device | None = None,
        **options: Any,
    ) -> Self:
        """Load a model and its tokenizer, by default onto a GPU if there is one.

        `options` go to `AutoModelForCausalLM.from_pretrained`.
        """
        digests = Digests(kv_location(cache))
        model, tokenizer, files = loading.load(name, options)
        if device is None and options.get("device_map") is None and model.device.type == "cpu":
            device = torch.accelerator.current_accelerator(check_available=True)
        model = model if device is None else model.to(device)

        def remember(description: str, compute: Any) -> str:
            return digests.remember(description, files, compute) if files else str(compute())

        return cls(model, tokenizer, cache, budget=budget, ttl=ttl, _remember=remember)

    @again_if_stale
    def generate(
        self,
        inputs: Any = None,
        *args: Any,
        salt: str | None = None,
        on_usage: OnUsage | None = None,
        **options: Any,
    ) -> Any:
        """Run `model.generate` from the longest cached prefix. Only calls with equal `salt` share one.

        `on_usage` is called before the first new token, with `.cached_tokens`, `.computed_tokens` and
        `.divergence`, which is where the prompt left a stored one.
        """
        options |= upstream.named_generation_arguments(args, options)
        options, engine = generation_options(options, self.tokenizer), self._engine
        ids = options.pop("input_ids", None) if inputs is None else inputs
        report = usage_reporter(on_usage)
        with engine.one_at_a_time:
            try:
                if options.get("inputs_embeds") is not None:
                    raise Unsupported("inputs_embeds")
                if ids is None:  # The model starts from its first token. A pipeline asks so for "".
                    raise Unsupported("no prompt")
                ids = token_matrix(ids)
                check_room(self.model, ids, options)
                generation = read_generation(self.model, ids, options)
                batch = engine.checked(Batch.of(ids, generation.mask))
                session = self._plan(batch, generation.max_columns, salt)
            except Unsupported as reason:
                report(self._count_bypass(reason, ids, options.get("attention_mask")))
                return self.model.generate(**({} if ids is None else {"input_ids": ids}), **options)
            with self._reusing(session, batch, generation.copies, generation.end_tokens) as (
                reuse,
                pending,
                publish,
            ):
                if "attention_mask" in engine.forward.takes:
                    options["attention_mask"] = batch.mask
                options = after_prompt(options, lambda: report(publish(reuse.store_before_answer)))
                options = after_first_token(options, pending.confirm)
                result = self.model.generate(input_ids=ids, **(options | {upstream.CACHE: reuse.cache}))
                sequences = result if isinstance(result, Tensor) else result.sequences
                is_one_token = sequences.shape[1] == batch.columns + 1
                if is_one_token and reuse.is_nearly_cached and not engine.fingerprinter.watches_every_tensor:
                    # Checking the weights would delay that token by more than so little KV could save.
                    pending.drop()
                    reuse.renew()
                elif reuse.has_more_to_store:
                    # Finished beams are not the rows that the cache ends with.
                    answers = None if generation.has_beams else sequences
                    store = partial(reuse.store, answers, generation.end_tokens)
                    pending.writes.append(Write(session.root, [], store))
                if not isinstance(result, Tensor):
                    result[upstream.CACHE] = stock_copy(reuse.cache)
                return result

    @again_if_stale
    @torch.no_grad()
    def prefill(self, input_ids: Any, salt: str | None = None, *, attention_mask: Any = None) -> Prefill:
        """Compute and store a prompt, and return the logits for the token after it."""
        engine = self._engine
        batch = engine.checked(Batch.of(token_matrix(input_ids), attention_mask))
        if not batch.mask[:, -1].all():
            raise ValueError("A row ends in padding, so it has no next token. Pad on the left.")
        with engine.one_at_a_time:
            try:
                session = self._plan(batch, batch.columns, salt)
            except Unsupported as reason:
                self._count_bypass(reason, batch.ids, batch.mask)
                return Prefill(engine.forward(batch).logits[:, -1].clone(), 0, batch.tokens)
            with self._reusing(session, batch, 1, []) as (reuse, _, publish):
                logits = engine.forward(batch, reuse.covered, cache=reuse.cache).logits
                usage = publish(reuse.store)
        return Prefill(logits[:, -1].clone(), usage.cached_tokens, usage.computed_tokens, usage.divergence)

    @again_if_stale
    @torch.no_grad()
    def score(
        self, prefix_ids: Any, continuations: Any, salt: str | None = None, *, on_usage: OnUsage | None = None
    ) -> Tensor:
        """Return each continuation's summed log-probability as float32, and store their one prefix."""
        engine, report = self._engine, usage_reporter(on_usage)
        prefix = engine.checked(Batch.of(token_matrix(prefix_ids)))
        choices = checked_continuations(engine, prefix, continuations)
        with engine.one_at_a_time:
            try:
                session = self._plan(prefix, prefix.columns + max(map(len, choices)), salt)
            except Unsupported as reason:
                report(self._count_bypass(reason, prefix.ids.expand(len(choices), -1), None))
                return score_uncached(engine.forward, prefix, choices)
            with self._reusing(session, prefix, 1, []) as (reuse, pending, publish):
                logits = engine.forward(prefix, reuse.covered, cache=reuse.cache).logits[0, -1]
                report(publish(reuse.store))
                pending.confirm(wait=True)  # The continuations go on from a recurrent model's state.
                layers = session.support.layers
                return score_behind(engine.forward, layers, prefix, reuse.cache, logits, choices)

    def modules(self, schema: Schema, recompute: float = DEFAULT_RECOMPUTE) -> PromptModules:
        """Prompt with any of a schema's modules, which are reused as documents are."""
        return PromptModules(self._engine, self.tokenizer, schema, recompute)

    def documents(self, system: str = "", recompute: float = DEFAULT_RECOMPUTE) -> Documents:
        """Prompt with any texts in any order, each computed once. The results are approximate.

        `recompute` is the share of the texts' tokens that each prompt computes again. 1 is exact.
        """
        return Documents(self._engine, self.tokenizer, system, recompute)

    def refresh(self) -> None:
        """Check every weight now, and not after the next request's first token."""
        self._engine.fingerprinter.forget()
        self._engine.start_afresh()

    def _plan(self, batch: Batch, max_columns: int, salt: str | None) -> Session:
        session, threshold = self._engine.session(salt), self._engine.rope_threshold
        if threshold and max_columns >= threshold:
            raise Unsupported("RoPE that changes with length")
        if session.support.layers.states and len(batch.rows) > 1:
            raise Unsupported("batch on a recurrent model")
        if batch.is_padded and not (session.support.allows_padding and batch.is_padded_on_the_left_only):
            raise Unsupported("padding")
        return session

    @contextmanager
    def _reusing(
        self, session: Session, batch: Batch, copies: int, end_tokens: list[int]
    ) -> Iterator[tuple[Reuse, Pending, Publish]]:
        """Once the prompt is computed, call `publish` with the way to store it. Others may be waiting."""
        engine, layers = self._engine, session.support.layers
        kind = SnapshotReuse if layers.states else Reuse
        cached_length = partial(kind.cached_length, engine.prefixes, session.root)
        with (
            engine.turn(session.root, batch.rows, cached_length) as end_turn,
            engine.computing(layers.layout, len(batch.rows) * copies, batch.columns) as workspace,
            engine.storing(session) as pending,
        ):
            reuse = kind(engine.prefixes, layers, session.root, batch, workspace)
            usage = reuse.usage(getattr(self.tokenizer, "decode", None))
            pending.has_reused = usage.cached_tokens > 0
            began, seconds = time.perf_counter(), 0.0
            if isinstance(reuse, SnapshotReuse):
                reuse.advance(engine.forward, [*end_tokens, *self._message_ends()])

            def publish(store: Callable[[], None]) -> Usage:
                nonlocal seconds
                if usage.computed_tokens >= MIN_TIMED_TOKENS:
                    torch.zeros((), device=self.model.device).item()  # Waits for a GPU to finish the pass.
                    seconds = time.perf_counter() - began
                if reuse.has_new_prompt:
                    pending.writes.append(Write(session.root, batch.rows, store))
                else:
                    reuse.renew()
                end_turn()
                reuse.count(usage)
                return usage

            yield reuse, pending, publish
            if seconds:
                engine.rates.note_computing(usage.computed_tokens, seconds)

    def _message_ends(self) -> list[int]:
        """Chat templates close each message with a token that also ends an answer."""
        sources = (self.model.generation_config, self.tokenizer)
        ends = [getattr(source, "eos_token_id", None) for source in sources]
        return [token for end in ends if end is not None for token in torch.as_tensor(end).view(-1).tolist()]

    def _count_bypass(self, reason: Unsupported, ids: Any, mask: Any) -> Usage:
        rows, tokens = 1, 0
        if isinstance(ids, Tensor) and ids.ndim == 2:
            rows = len(ids)
            tokens = ids.numel() if mask is None else int(torch.as_tensor(mask).count_nonzero())
        return count_bypass(self.cache, reason, tokens, rows)
