"""Reading the arguments of `generate`: what it is about to do, and whether a prefix can serve that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.generation import (
    GenerationMode,
    LogitsProcessor,
    LogitsProcessorList,
    StoppingCriteria,
    StoppingCriteriaList,
)

from text_cache.local.transformers import upstream
from text_cache.local.transformers.kv.layers import Unsupported

# These act on logits or on finished tokens, and never reach the model.
_HARMLESS = {
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
    "streamer",
    "tokenizer",
    "negative_prompt_ids",
    "negative_prompt_attention_mask",
    "synced_gpus",
    "trust_remote_code",
    "attention_mask",
}
_MODES = (
    GenerationMode.GREEDY_SEARCH,
    GenerationMode.SAMPLE,
    GenerationMode.BEAM_SEARCH,
    GenerationMode.BEAM_SAMPLE,
)


@dataclass(frozen=True)
class Generation:
    mask: Tensor | None
    copies: int  # Rows that each prompt becomes.
    has_beams: bool
    max_columns: int
    end_tokens: list[int]


def generation_options(options: Mapping[str, Any], tokenizer: Any) -> dict[str, Any]:
    """Add the tokenizer that stop strings need to a caller's options."""
    completed = dict(options)
    if tokenizer is not None and "custom_generate" not in options:
        completed.setdefault("tokenizer", tokenizer)
    if options.get("past_key_values") is None:
        completed.pop("past_key_values", None)
    return completed


class _AfterPrompt(LogitsProcessor):  # type: ignore[misc]
    def __init__(self, action: Callable[[], object]) -> None:
        self._actions = [action]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._actions:
            self._actions.pop()()
        return scores


def after_prompt(options: Mapping[str, Any], action: Callable[[], object]) -> dict[str, Any]:
    """Return options with which `generate` calls `action` between the prompt's pass and the first token."""
    # Ahead of the caller's processors, which may be slow or fail.
    processors = LogitsProcessorList([_AfterPrompt(action), *(options.get("logits_processor") or ())])
    return {**options, "logits_processor": processors}


class _AfterFirstToken(StoppingCriteria):  # type: ignore[misc]
    # A streamer gets a token after the criteria have, and on a GPU another step later.
    STEP = 3

    def __init__(self, action: Callable[[], object]) -> None:
        self._action, self._steps = action, 0

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        self._steps += 1
        if self._steps == self.STEP:
            self._action()
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


def after_first_token(options: Mapping[str, Any], action: Callable[[], object]) -> dict[str, Any]:
    """Return options with which `generate` calls `action` once the first token is out, if it goes on."""
    criteria = StoppingCriteriaList([*(options.get("stopping_criteria") or ()), _AfterFirstToken(action)])
    return {**options, "stopping_criteria": criteria}


def check_room(model: upstream.Model, ids: Tensor, arguments: Mapping[str, Any]) -> None:
    """Refuse an answer that may run past a table of positions, which on CUDA ends all use of the GPU."""
    if not (context := upstream.context_length(model)):
        return
    given = arguments.get("generation_config")
    sources = (arguments, vars(given) if given else {}, vars(model.generation_config))
    new_tokens, total = (
        next((source[name] for source in sources if source.get(name) is not None), None)
        for name in ("max_new_tokens", "max_length")
    )
    if new_tokens is None:  # With neither, transformers itself stops at the context.
        new_tokens = (total or 0) - ids.shape[1]
    mask = arguments.get("attention_mask")
    prompt = ids.shape[1] if mask is None else int(torch.as_tensor(mask).count_nonzero(-1).max())
    room = context - prompt + 1  # The last token is never fed back.
    if new_tokens > room > 0 and upstream.has_table_of_positions(model):
        raise ValueError(
            f"The answer may run past this model's context of {context:,} tokens. After this prompt, "
            f"{room:,} fit. Lower max_new_tokens, or shorten the prompt."
        )


def read_generation(model: upstream.Model, ids: Tensor, arguments: Mapping[str, Any]) -> Generation:
    """Read what a call to `generate` asks for, or raise `Unsupported` if it must run uncached."""
    if arguments.get("assistant_model") is not None:
        raise Unsupported("assisted decoding")
    config, for_model = upstream.generation_settings(
        model, {name: value for name, value in arguments.items() if name not in _HARMLESS}
    )
    mode = config.get_generation_mode()
    if mode not in _MODES:
        raise Unsupported("assisted decoding" if mode == GenerationMode.ASSISTED_GENERATION else mode.value)
    if config.use_cache is False:
        raise Unsupported("use_cache=False")
    for setting in upstream.settings_that_restart():
        if getattr(config, setting):
            raise Unsupported(setting)
    if others := [name for name, value in for_model.items() if value is not None]:
        raise Unsupported(others[0])
    end_tokens = [] if config.eos_token_id is None else torch.as_tensor(config.eos_token_id).view(-1).tolist()
    mask, pad = arguments.get("attention_mask"), config.pad_token_id
    if mask is None and pad is not None and int(pad) not in end_tokens:  # As transformers infers it.
        mask = ids.ne(pad).long()
    new_tokens = config.max_length if config.max_new_tokens is None else config.max_new_tokens
    copies = max(config.num_beams, config.num_return_sequences)
    return Generation(mask, copies, config.num_beams > 1, ids.shape[1] + new_tokens, end_tokens)
