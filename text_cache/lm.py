"""`CachedLM`: a causal language model that computes each prompt prefix once."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Self

import psutil
import torch
from torch import Tensor

from cache_core import Budget, Cache, Namespace, make_key
from cache_core.budget import GB
from cache_core.digests import Digests
from cache_core.stores import LOCATION_VARIABLE, MEMORY, Location
from text_cache import loading, upstream
from text_cache.kv.attention import reusing_prefixes
from text_cache.kv.batch import Batch, token_matrix
from text_cache.kv.fingerprint import Fingerprinter, Identity, Remember
from text_cache.kv.layers import Unsupported, stock_copy
from text_cache.kv.request import read_generation
from text_cache.kv.reuse import Reuse
from text_cache.kv.runs import Prefixes, Run, RunCodec
from text_cache.kv.support import Forward, Support, try_reuse
from text_cache.kv.workspace import Workspace

DAY = 86_400
HOT_SHARE_OF_MEMORY = 0.1


@dataclass(frozen=True)
class Prefill:
    logits: Tensor  # For the next token: (rows, vocabulary).
    cached_tokens: int
    computed_tokens: int


class CachedLM:
    """Wraps a Hugging Face causal language model. Its methods are safe from several threads.

    Args:
        model: The model, with or without peft adapters. Its weights are hashed now.
        tokenizer: Kept as `.tokenizer`, and passed to `generate` for stop strings.
        cache: A folder or "memory://". Stored KV reveals the prompt, so the default is memory unless
            `PROMPT_CACHE_URL` is set.
        budget: Byte limits. By default a tenth of the device's memory, and 4 GB on disk.
        ttl: Seconds that an unused prefix is kept, or None for no limit.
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
        hot_bytes = int(HOT_SHARE_OF_MEMORY * _memory_of(base.device))
        namespace = Namespace("kv", default_hot_bytes=hot_bytes, default_disk_bytes=4 * GB)
        codec = RunCodec(lambda: base.device)
        self.cache: Cache[Run] = Cache(
            namespace, codec, _location(cache), budget=budget, ttl=ttl, sliding=True, write_behind=True
        )
        self._prefixes = Prefixes(self.cache)
        self._forward = Forward(model)
        self._fingerprinter = Fingerprinter(model, _remember)
        self._self_checking = threading.Lock()
        self._start_afresh()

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
        """Load a model and its tokenizer. `options` go to `AutoModelForCausalLM.from_pretrained`."""
        digests = Digests(_location(cache))
        model, tokenizer, files = loading.load(name, options)
        model = model if device is None else model.to(device)

        def remember(description: str, compute: Any) -> str:
            return digests.remember(description, files, compute) if files else str(compute())

        return cls(model, tokenizer, cache, budget=budget, ttl=ttl, _remember=remember)

    def generate(self, inputs: Any = None, *args: Any, salt: str | None = None, **options: Any) -> Any:
        """`model.generate`, less the longest cached prefix. Only calls with equal `salt` share prefixes."""
        _check_salt(salt)
        options |= upstream.named_generation_arguments(args, options)
        if self.tokenizer is not None and "custom_generate" not in options:
            options.setdefault("tokenizer", self.tokenizer)
        if options.get("past_key_values") is None:
            options.pop("past_key_values", None)
        ids = options.pop("input_ids", None) if inputs is None else inputs
        if ids is None and options.get("inputs_embeds") is None:
            raise ValueError("The prompt is empty. Give at least one token.")
        with self._one_at_a_time:
            try:
                if options.get("inputs_embeds") is not None:
                    raise Unsupported("inputs_embeds")
                ids = token_matrix(ids)
                generation = read_generation(self.model, ids, options)
                batch = self._checked(ids, generation.mask)
                plan = self._plan(batch, generation.most_columns)
            except Unsupported as reason:
                self._count_bypass(reason, ids, options.get("attention_mask"))
                return self.model.generate(**({} if ids is None else {"input_ids": ids}), **options)
            with self._reusing(*plan, batch, salt, generation.copies) as reuse:
                if "attention_mask" in self._forward.takes:
                    options["attention_mask"] = batch.mask
                result = self.model.generate(input_ids=ids, **(options | {"cache": reuse.cache}))
                sequences = result if isinstance(result, Tensor) else result.sequences
                if self._is_still(plan[0]):
                    # Finished beams are not the rows that the cache ends with.
                    reuse.store(None if generation.has_beams else sequences, generation.end_tokens)
                if not isinstance(result, Tensor):
                    result.cache = stock_copy(reuse.cache)
                return result

    @torch.no_grad()
    def prefill(self, input_ids: Any, salt: str | None = None, *, attention_mask: Any = None) -> Prefill:
        """Compute and store a prompt, and return the logits for the token after it."""
        _check_salt(salt)
        batch = self._checked(token_matrix(input_ids), attention_mask)
        if not batch.mask[:, -1].all():
            raise ValueError("A row ends in padding, so it has no next token. Pad on the left.")
        with self._one_at_a_time:
            try:
                plan = self._plan(batch, batch.columns)
            except Unsupported as reason:
                self._count_bypass(reason, batch.ids, batch.mask)
                return Prefill(self._forward(batch).logits[:, -1].clone(), 0, batch.tokens)
            with self._reusing(*plan, batch, salt) as reuse:
                logits = self._forward(batch, reuse.covered, cache=reuse.cache, use_cache=True).logits
                if self._is_still(plan[0]):
                    reuse.store()
        return Prefill(logits[:, -1].clone(), reuse.cached_tokens, batch.tokens - reuse.cached_tokens)

    def refresh(self) -> None:
        """Hash the model again. Call it after editing the config, or a few weights through `.data`."""
        self._fingerprinter.forget()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._supports: dict[str, Support | str] = {}
        self._spare: list[Workspace] = []
        self._context = upstream.context_length(self.model)
        self._rope_threshold = upstream.rope_threshold(self.model)
        # Such a model rewrites its frequencies in place, so a long request would spoil a short one's KV.
        self._one_at_a_time: AbstractContextManager[Any] = (
            threading.RLock() if self._rope_threshold else nullcontext()
        )
        with suppress(Unsupported):
            self._examine()

    def _checked(self, ids: Tensor, mask: Tensor | None) -> Batch:
        batch = Batch.of(ids, mask)
        batch.check(upstream.vocabulary_size(self.model), self._context)
        return batch

    def _examine(self) -> tuple[Identity, Support]:
        if torch.is_autocast_enabled(self.model.device.type):
            raise Unsupported("autocast")
        identity = self._fingerprinter.identify()
        if (support := self._supports.get(identity.structure)) is None:
            with self._self_checking:
                support = self._supports.get(identity.structure) or try_reuse(self._forward)
                self._supports[identity.structure] = support
        if isinstance(support, str):
            raise Unsupported(support)
        return identity, support

    def _plan(self, batch: Batch, most_columns: int) -> tuple[Identity, Support]:
        identity, support = self._examine()
        if self._rope_threshold and most_columns >= self._rope_threshold:
            raise Unsupported("RoPE that changes with length")
        if batch.is_padded and not (support.allows_padding and batch.is_padded_on_the_left_only):
            raise Unsupported("padding")
        return identity, support

    def _is_still(self, identity: Identity) -> bool:
        """False if another thread changed the model during a request, whose KV then belongs to neither."""
        with suppress(Unsupported):
            return self._fingerprinter.identify() == identity
        return False

    @contextmanager
    def _reusing(
        self, identity: Identity, support: Support, batch: Batch, salt: str | None, copies: int = 1
    ) -> Iterator[Reuse]:
        root = make_key(identity.digest, str(support.layers.layout), *(() if salt is None else (salt,)))
        reuse = Reuse(self._prefixes, support.layers, root, batch, copies, self._spare)
        try:
            with reusing_prefixes():
                yield reuse
        except IndexError as error:  # A table of positions has run out.
            if self._context and reuse.cache.get_seq_length() >= self._context:
                raise ValueError(
                    f"The answer ran past this model's context of {self._context:,} tokens. "
                    "Lower max_new_tokens, or shorten the prompt."
                ) from error
            raise
        reuse.count()
        self._spare[:] = [reuse.workspace]

    def _count_bypass(self, reason: Unsupported, ids: Any, mask: Any) -> None:
        rows, tokens = 1, 0
        if isinstance(ids, Tensor) and ids.ndim == 2:
            rows, tokens = (
                len(ids),
                ids.numel() if mask is None else int(torch.as_tensor(mask).count_nonzero()),
            )
        self.cache.count({"misses": rows, "computed_tokens": tokens, "bypasses": 1, f"bypass: {reason}": 1})


def _location(cache: Location) -> Location:
    return MEMORY if cache is None and not os.environ.get(LOCATION_VARIABLE) else cache


def _check_salt(salt: object) -> None:
    if not isinstance(salt, str | None):
        raise TypeError(f"A salt is a string, not {type(salt).__name__}.")


def _memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return int(psutil.virtual_memory().total)
