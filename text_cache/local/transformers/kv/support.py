"""Whether a model's prefixes can be reused. Each model is tried, because no list of names stays true."""

import logging
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from text_cache.local.runs import PrefixMatch, Run, Step
from text_cache.local.transformers import upstream
from text_cache.local.transformers.kv.attention import reusing_prefixes
from text_cache.local.transformers.kv.batch import Batch
from text_cache.local.transformers.kv.layers import Layers, Unsupported
from text_cache.local.transformers.kv.workspace import Workspace

logger = logging.getLogger(__name__)

PROBE_PREFIX, PROBE_SUFFIX, PROBE_PADDING = 5, 3, 2


class Forward:
    """One pass of a model, with the positions and the mask that `generate` would give it."""

    def __init__(self, model: upstream.Model) -> None:
        self.model = model
        self.takes = upstream.forward_parameters(model)

    def __call__(
        self,
        batch: Batch,
        start: int = 0,
        end: int | None = None,
        *,
        cache: Any = None,
        logits_to_keep: int = 1,
        **options: Any,
    ) -> Any:
        """Compute the columns from `start` to `end`, given a cache of those before."""
        device = self.model.device
        if cache is not None:
            options |= {upstream.CACHE: cache, "use_cache": True}
        if batch.is_padded:
            options["attention_mask"] = batch.mask[:, :end].to(device)
        if "position_ids" in self.takes:
            options["position_ids"] = batch.positions[:, start:end].to(device)
        if "logits_to_keep" in self.takes:
            options["logits_to_keep"] = logits_to_keep
        return self.model(input_ids=batch.ids[:, start:end].to(device), return_dict=True, **options)


@dataclass(frozen=True)
class Support:
    layers: Layers
    allows_padding: bool


def try_reuse(forward: Forward) -> Support | str:
    """Return how to reuse this model's prefixes, or the reason not to."""
    try:
        with torch.no_grad():
            return _self_check(forward)
    except Unsupported as reason:
        cause = str(reason)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception:  # A model that was not written for such a cache may raise anything.
        logger.debug("The self-check failed.", exc_info=True)
        cause = "failed self-check"
    logger.warning("This model runs uncached: %s.", cause)
    return cause


def _self_check(forward: Forward) -> Support:
    if not upstream.generate_resumes(forward.model):
        raise Unsupported("needs a newer transformers")
    if upstream.adapter_reads_the_prompt(forward.model):
        raise Unsupported("adapter that reads the prompt")
    if upstream.keeps_positions_between_calls(forward.model):
        raise Unsupported("multimodal positions")
    if upstream.limits_time_step(forward.model):
        raise Unsupported("limited time step")
    vocabulary = upstream.vocabulary_size(forward.model)
    # From the lower half, because special tokens sit at either end of a vocabulary.
    ids = torch.linspace(vocabulary // 8, vocabulary // 2, PROBE_PREFIX + PROBE_SUFFIX).long()[None]
    probe = Batch.of(ids)
    stock = forward(probe, use_cache=True)
    layers = Layers(stock.get(upstream.CACHE))
    first = Workspace(layers.layout, 1, probe.columns)
    started = layers.cache_in(first, 0, probe.columns)
    forward(probe, 0, PROBE_PREFIX, cache=started)
    run = Run(probe.rows[0][:PROBE_PREFIX], first.read(0, 0, 0, PROBE_PREFIX))

    def resumed(padding: int) -> tuple[Batch, Any]:
        batch = Batch.of(*(torch.nn.functional.pad(part, (padding, 0)) for part in (ids, probe.mask)))
        workspace, covered = Workspace(layers.layout, 1, batch.columns), padding + PROBE_PREFIX
        workspace.load(slice(1), padding, PrefixMatch([Step("", run, 0, PROBE_PREFIX)]), covered)
        cache = layers.cache_in(workspace, covered, batch.columns)
        layers.states.restore(cache, layers.states.read(started), 1, covered)
        return batch, cache

    def agrees(padding: int) -> bool:
        batch, cache = resumed(padding)
        with reusing_prefixes():
            logits = forward(batch, padding + PROBE_PREFIX, cache=cache).logits
        dtypes = [forward.model.dtype, *(stream.dtype for stream in layers.layout.groups)]
        is_coarse = bool(upstream.precision()) or any(dtype.itemsize < 4 for dtype in dtypes)
        return int(cache.get_seq_length()) == batch.columns and _agree(logits, stock.logits, is_coarse)

    def reads_its_state() -> bool:
        """Mamba-1 starts afresh on several tokens. Rounding can hide that in a short probe, but not a NaN."""
        batch, cache = resumed(0)
        poisoned = [state.fill_(torch.nan) for state in upstream.recurrent_states_in(cache)]
        return not poisoned or forward(batch, PROBE_PREFIX, cache=cache).logits.isnan().any()

    if not (agrees(padding=0) and reads_its_state()):
        raise Unsupported("failed self-check")
    # Chunks are counted in columns, which a short probe can't show.
    is_chunked = getattr(upstream.text_config(forward.model), "attention_chunk_size", None)
    may_pad = "position_ids" in forward.takes and not is_chunked and not layers.states
    return Support(layers, may_pad and agrees(PROBE_PADDING))


def _agree(ours: Tensor, stock: Tensor, is_coarse: bool) -> bool:
    ours, stock = (logits[:, -1].float().log_softmax(-1) for logits in (ours, stock))
    finite = stock > -1e4  # Some models rule tokens out with a huge negative logit.
    spread = stock[finite].max() - stock[finite].min()
    return bool((ours - stock)[finite].abs().max() <= spread * (5e-2 if is_coarse else 5e-5) + 1e-6)
