"""Every use of private parts of transformers, peft and torch, and all that differs between their versions.

test_upstream.py fails when one moves, and `make oldest` runs it on the oldest versions too.
"""

import inspect
import json
from collections.abc import Iterator, Mapping
from functools import partial, wraps
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel, cache_utils
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

Model = Any  # A causal language model of transformers, perhaps inside a peft or torch.compile wrapper.

# Where the model came from, and what doesn't shape its KV.
_INCIDENTAL = {"_name_or_path", "transformers_version", "architectures", "use_cache", "dtype"}

# Newer versions have one name for every model's cache, and `generate` resumes from it in more cases.
HAS_UNIFIED_CACHE = "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__
# The argument of `forward` and `generate`, and the field of their results.
CACHE = "cache" if HAS_UNIFIED_CACHE else "past_key_values"
# Stands for a layer that keeps nothing. Older versions leave an ordinary layer empty.
EmptyLayer = getattr(cache_utils, "DummyLayer", cache_utils.DynamicLayer)

# Hooks that change no value, by their file and name.
SAFE_HOOKS = {
    ("transformers.utils.output_capturing", "output_capturing_hook"),
    ("transformers.modeling_utils", "make_inputs_require_grads"),
    ("peft.peft_model", "make_inputs_require_grad"),
    ("peft.mixed_model", "make_inputs_require_grad"),
    ("peft.utils.other", "make_inputs_require_grad"),
}
# Attributes of modules that don't shape KV, that follow from the tensors, or that a pass rewrites.
BOOKKEEPING = frozenset(vars(nn.Module())) | {
    *("name_or_path", "generation_config", "kernel_config", "loss_type", "all_tied_weights_keys"),
    *("warnings_issued", "gradient_checkpointing", "_is_hf_initialized", "_compiled_call_impl"),
    *("padding_idx", "vocab_size", "num_embeddings", "in_features", "out_features", "max_seq_len_cached"),
}
# Where a peft layer keeps the layer that it replaced.
ADAPTED_LAYERS = ("base_layer", "original_module")


def base_of(model: Model) -> Model:
    """Find the transformers model inside any wrappers, or None."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def text_config(model: Model) -> Any:
    return base_of(model).config.get_text_config(decoder=True)


def forward_parameters(model: Model) -> frozenset[str]:
    return frozenset(inspect.signature(base_of(model).forward).parameters)


def generate_resumes(model: Model) -> bool:
    """Tell whether `generate` skips what a given cache covers, rather than feeding those tokens twice."""
    return HAS_UNIFIED_CACHE or {CACHE, "attention_mask"} <= forward_parameters(model)


def settings_that_restart() -> tuple[str, ...]:
    """List the settings under which `generate` doesn't go on from a given cache."""
    always = ("cache_implementation", "token_healing")
    return always if HAS_UNIFIED_CACHE else (*always, "prefill_chunk_size")


def configuration(model: Model) -> str:
    return settings_of(base_of(model).config)


def settings_of(config: Any) -> str:
    def essential(settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        return {str(name): essential(value) for name, value in settings.items() if name not in _INCIDENTAL}

    settings = essential(config.to_dict())
    return json.dumps([transformers.__version__, settings], sort_keys=True, default=str)


def precision() -> str:
    """Name the modes, such as TF32, in which float32 products may now be rounded more coarsely."""
    backends: Any = torch.backends
    modes = {backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision}
    return " ".join(sorted(modes - {"none", "ieee"}))


def leave_thread_pool() -> None:
    """Use one thread in a forked child, where torch would wait for ever for OpenMP's lost threads."""
    torch.set_num_threads(1)


def has_onednn() -> bool:
    return hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear`, with no gradient, on the oneDNN kernels that torch keeps for compiled models."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
    return product


def contents(module: nn.Module) -> tuple[list[nn.Module], list[tuple[str, Tensor | None]]]:
    """Return a module's children, and its own parameters and buffers."""
    children = [child for child in module._modules.values() if child is not None]
    return children, [*module._parameters.items(), *module._buffers.items()]


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def forward_hooks(module: nn.Module) -> list[dict[int, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks]


def global_forward_hooks() -> list[dict[int, Any]]:
    return [nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks]


def hooks_ever_registered() -> int:
    return torch.utils.hooks.RemovableHandle.next_id


def attention_functions(model: Model) -> tuple[list[dict[str, Any]], Any]:
    """Return the registries of attention functions, and the model's entry in them, if it has one."""
    known = ALL_ATTENTION_FUNCTIONS
    return [known._global_mapping, known._local_mapping], known.get(text_config(model)._attn_implementation)


def forward_inside(module: nn.Module, forward: Any) -> Any:
    """Return what `forward` calls if it only compiles that or moves its tensors, and otherwise None."""
    function = forward.func if isinstance(forward, partial) else forward
    file = getattr(function, "__globals__", {}).get("__name__")
    if file == "accelerate.hooks" and _only_moves_tensors(vars(module).get("_hf_hook")):
        return module._old_forward
    return (
        getattr(forward, "_torchdynamo_orig_callable", None) if file == "torch._dynamo.eval_frame" else None
    )


def _only_moves_tensors(hook: Any) -> bool:
    name = type(hook).__name__ if type(hook).__module__ == "accelerate.hooks" else None
    if name == "SequentialHook":
        return all(map(_only_moves_tensors, hook.hooks))
    return name in ("ModelHook", "AlignDevicesHook", "CpuOffload")


def is_compiled_wrapper(module: nn.Module, forward: Any) -> bool:
    file = getattr(forward, "__globals__", {}).get("__name__", "")
    return type(module).__name__ == "OptimizedModule" and bool(file.startswith("torch._dynamo."))


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def adapter_reads_the_prompt(model: Model) -> bool:
    """Prompt learning adds tokens of its own, and activated LoRA depends on tokens that come later."""
    return any(
        config.is_prompt_learning
        or getattr(config, "alora_invocation_tokens", None)
        or config.peft_type in ("XLORA", "ADAPTION_PROMPT")
        for config in getattr(model, "peft_config", {}).values()
    )


def limits_time_step(model: Model) -> bool:
    """Mamba2 layers apply such a limit in a pass over several tokens, but not in a pass over one."""
    limits = (vars(module).get("time_step_limit") for module in model.modules())
    return any(limit and tuple(limit) != (0, torch.inf) for limit in limits)


def keeps_positions_between_calls(model: Model) -> bool:
    return any("rope_deltas" in vars(module) for module in model.modules())


def takes_any_mask(model: Model) -> bool:
    """Flash attention takes no mask of queries by keys, and a gap in positions starts a sequence there."""
    return text_config(model)._attn_implementation in ("sdpa", "eager")


def states_of(layer: Any) -> list[Tensor]:
    """List the states that a recurrent layer of a cache holds."""
    states = (*layer.conv_states.values(), *layer.recurrent_states.values())
    return [state for state in states if state is not None]


def recurrent_states_in(cache: Any) -> list[Tensor]:
    """List a cache's recurrent states, without those of its convolutions."""
    states = (state for layer in cache.layers for state in getattr(layer, "recurrent_states", {}).values())
    return [state for state in states if state is not None]


def restore_states(layer: Any, like: Any, states: Iterator[Tensor], length: int) -> None:
    """Fill an empty recurrent layer, taking one of `states` for each that `like` holds."""
    for own, update in (
        (like.conv_states, layer.update_conv_state),
        (like.recurrent_states, layer.update_recurrent_state),
    ):
        for index, state in own.items():
            if state is not None:
                update(next(states).to(state.device), index)
    layer.has_previous_state = dict(like.has_previous_state)
    if hasattr(like, "cumulative_length_linear"):  # Older versions count tokens in attention layers only.
        layer.cumulative_length_linear.fill_(length if like.cumulative_length_linear else 0)


def generation_settings(
    model: Model, arguments: Mapping[str, Any]
) -> tuple[GenerationConfig, dict[str, Any]]:
    """Return the settings that `generate` will use, and the arguments that it will pass on to the model."""
    options = dict(arguments)
    config, rest = base_of(model)._prepare_generation_config(
        options.pop("generation_config", None), **options
    )
    return config, rest


def named_generation_arguments(after_inputs: tuple[Any, ...], named: Mapping[str, Any]) -> dict[str, Any]:
    """Name the arguments of `generate` that were given by position."""
    if not after_inputs:
        return {}
    signature = inspect.signature(GenerationMixin.generate)
    bound = signature.bind(None, None, *after_inputs, **named)
    return dict(list(bound.arguments.items())[2 : 2 + len(after_inputs)])


def skip_prompt_pass(cache: Any, logits: Tensor, whole: Any) -> None:
    """Let a `generate` that is given `cache` start from the prompt's last `logits` and its `whole` cache.

    A model with a `generate` of its own ignores them, and computes what `cache` lacks as usual.
    """
    cache.text_cache_output = CausalLMOutputWithPast(logits=logits, **{CACHE: whole})


@wraps(_stock_prefill := GenerationMixin._prefill)
def _prefill(*arguments: Any, **options: Any) -> Any:
    caches = (given.get(CACHE) for given in arguments if isinstance(given, dict))
    known = getattr(next(caches, None), "text_cache_output", None)
    return _stock_prefill(*arguments, **options) if known is None else known


# `generate` has no argument for a prompt that is computed already. For any other cache, this defers to stock.
GenerationMixin._prefill = _prefill


def known_response_templates() -> list[dict[str, Any]]:
    """List the templates by which transformers' own server reads each family's tool calls."""
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS

    return list(_RESPONSE_TEMPLATE_FALLBACKS.values())


def vocabulary_size(model: Model) -> int:
    embeddings = base_of(model).get_input_embeddings()
    return max(getattr(embeddings, "num_embeddings", 0), getattr(text_config(model), "vocab_size", 0))


def _ropes(model: Model) -> list[dict[str, Any]]:
    parameters = getattr(text_config(model), "rope_parameters", None) or {}
    return [
        rope for rope in (parameters, *parameters.values()) if isinstance(rope, dict) and "rope_type" in rope
    ]


def rope_threshold(model: Model) -> int | None:
    """Return the length at which rotary frequencies change, for every position at once."""
    thresholds = [
        rope["original_max_position_embeddings"]
        if rope["rope_type"] == "longrope"
        else text_config(model).max_position_embeddings
        for rope in _ropes(model)
        if rope["rope_type"] == "longrope" or "dynamic" in rope["rope_type"]
    ]
    return min(thresholds, default=None)


def buffers_that_follow_length(model: Model) -> tuple[str, ...]:
    """Return the endings of the names of buffers that a forward pass rewrites."""
    return ("inv_freq",) if rope_threshold(model) else ()


def has_original_frequencies(model: Model) -> bool:
    """Tell whether the frequencies that follow length are those of a short prompt, unedited."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    return all(
        buffers[name.replace("original_inv_freq", "inv_freq")].equal(original)
        for name, original in buffers.items()
        if name.endswith("original_inv_freq")
    )


def has_table_of_positions(model: Model) -> bool:
    """Tell whether a position past the context is an index out of range, as for GPT-2, OPT and GPT-J."""
    context, words = context_length(model), base_of(model).get_input_embeddings()
    if not context or _ropes(model):
        return False
    # XGLM's table grows. OPT's has two spare rows.
    modules = [
        module for module in model.modules() if module is not words and not hasattr(module, "make_weights")
    ]
    tables = [module.weight for module in modules if isinstance(module, torch.nn.Embedding)]
    tables += [buffer for module in modules for buffer in module.buffers(recurse=False) if buffer.ndim == 2]
    return any(context <= len(table) <= context + 2 for table in tables)


def context_length(model: Model) -> int | None:
    """Return the most tokens that a model takes, or None if it has no fixed limit."""
    stated = getattr(text_config(model), "max_position_embeddings", None)
    if not stated or stated < 0 or any("dynamic" in rope["rope_type"] for rope in _ropes(model)):
        return None
    stretched = [
        rope.get("original_max_position_embeddings", stated) * (rope.get("factor") or 1)
        for rope in _ropes(model)
        if rope["rope_type"] in ("yarn", "linear")
    ]
    return int(max([stated, *stretched]))


def plain_positions(model: Model) -> int:
    """Return the length up to which no context, window, chunk or change of frequencies comes into play."""
    config = text_config(model)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    window = getattr(config, "sliding_window", None) if slides else None
    threshold = rope_threshold(model)
    chunk = getattr(config, "attention_chunk_size", None)
    return min(filter(None, [context_length(model), window, chunk, threshold and threshold - 1, 2**30]))


def changes_with_length(model: Model) -> bool:
    """Tell whether a window, a chunk or a change of frequencies comes into play within the context."""
    return plain_positions(model) < (context_length(model) or 2**30)


def rotary_frequencies(model: Model) -> dict[str, Tensor]:
    """Return RoPE's angles for one step, by the name of their buffer."""
    return {name: buffer for name, buffer in model.named_buffers() if name.endswith("inv_freq")}


def is_eager(model: Model) -> bool:
    """Eager attention adds its mask to the scores, and can return its weights."""
    return bool(text_config(model)._attn_implementation == "eager")
