"""GGUF files for llama.cpp: tiny seeded models of each kind of memory, and SmolLM2."""

import ctypes
import json
import tempfile
from pathlib import Path

import gguf
import numpy as np

ARCHITECTURES = {
    "llama": "llama",
    "sliding": "gemma3",
    "sinks": "gpt-oss",
    "recurrent": "mamba",
    "hybrid": "lfm2",
    "sliding hybrid": "lfm2",
    "delta": "qwen35",
}
CONTEXT, WINDOW = 4096, 48
WIDTH, HIDDEN, LAYERS, HEADS, KV_HEADS = 64, 128, 2, 2, 1
HEAD = WIDTH // HEADS
CONVOLUTION, STATE, RANK, EXPERTS = 4, 8, 4, 4

CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MERGES = ["Ġ t", "h e", "Ġt he", "i n", "e r", "Ġ a", "o n", "r e", "a t", "e n", "o r", "e s", "Ġ s"]
# ChatML, with tool calls in the form that Hermes and Qwen use.
CHAT_TEMPLATE = r"""
{%- if tools %}
    {{- '<|im_start|>system\n<tools>\n' }}
    {%- for tool in tools %}{{- tool | tojson }}{{- '\n' }}{%- endfor %}
    {{- '</tools><|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {%- set arguments = call.function.arguments %}
        {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- arguments if arguments is string else arguments | tojson }}
        {{- '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{- '<|im_start|>assistant\n' }}{%- endif %}
""".strip()


def write_tiny(path, kind="llama", seed=0, added=(), template=CHAT_TEMPLATE, add_bos=False, window=WINDOW):
    """Write a seeded model that reads any text, at about a token a byte, and return its path.

    Its likely tokens are printable ASCII, so it goes on until a limit, a grammar or a bias stops it.
    `added` lists user-defined tokens.
    """
    writer = gguf.GGUFWriter(path, ARCHITECTURES[kind])
    letters = gguf.vocab.bytes_to_unicode()
    merged = [merge.replace(" ", "") for merge in MERGES]
    tokens = [*CONTROL_TOKENS, *(letters[byte] for byte in range(256)), *merged, *added]
    _add_tokenizer(writer, tokens, MERGES, CONTROL_TOKENS, template, added, add_bos)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_layer_norm_rms_eps(1e-5)
    if kind in ("sliding", "sinks", "sliding hybrid"):
        writer.add_sliding_window(window)
    layers = _add_layers(writer, ARCHITECTURES[kind])

    chance = np.random.default_rng(seed)
    shapes = {f"blk.{i}.{name}": shape for i, layer in enumerate(layers) for name, shape in layer.items()}
    shapes["token_embd_norm.weight" if "hybrid" in kind else "output_norm.weight"] = (WIDTH,)
    shapes["token_embd.weight"] = shapes["output.weight"] = (len(tokens), WIDTH)
    weights = {name: _seeded(chance, name, shape) for name, shape in shapes.items()}
    printable = {*merged, *(letters[byte] for byte in range(32, 127))}
    weights["output.weight"] *= np.array([[4 * (token in printable)] for token in tokens])
    return _finish(writer, weights, path)


def _add_layers(writer, architecture):
    """Describe the layers in the file's header, and return the shapes of each layer's weights."""
    if architecture == "mamba":
        writer.add_feed_forward_length(0)
        writer.add_head_count(0)
        writer.add_ssm_conv_kernel(CONVOLUTION)
        writer.add_ssm_inner_size(HIDDEN)
        writer.add_ssm_state_size(STATE)
        writer.add_ssm_time_step_rank(RANK)
        mamba = _weights(
            attn_norm=(WIDTH,),
            ssm_in=(2 * HIDDEN, WIDTH),
            ssm_conv1d=(HIDDEN, CONVOLUTION),
            ssm_x=(RANK + 2 * STATE, HIDDEN),
            ssm_dt=(HIDDEN, RANK),
            ssm_out=(WIDTH, HIDDEN),
        )
        mamba |= dict.fromkeys(["ssm_conv1d.bias", "ssm_dt.bias", "ssm_d"], (HIDDEN,))
        return [mamba | {"ssm_a": (HIDDEN, STATE)}] * LAYERS

    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv([0, KV_HEADS] if architecture == "lfm2" else KV_HEADS)
    up, square, kv = (HIDDEN, WIDTH), (WIDTH, WIDTH), (KV_HEADS * HEAD, WIDTH)
    common = _weights(attn_norm=(WIDTH,), ffn_norm=(WIDTH,), ffn_gate=up, ffn_up=up, ffn_down=up[::-1])
    attention = common | _weights(attn_q=square, attn_k=kv, attn_v=kv, attn_output=square)
    if architecture == "llama":
        return [attention] * LAYERS
    if architecture == "gpt-oss":
        return [_add_experts_and_sinks(writer, attention)] * LAYERS
    attention |= _weights(attn_q_norm=(HEAD,), attn_k_norm=(HEAD,))
    if architecture == "qwen35":
        return _add_delta_net(writer, common, attention)
    if architecture == "gemma3":
        writer.add_sliding_window_pattern(2)  # The first layer slides, and the second sees everything.
        return [attention | _weights(post_attention_norm=(WIDTH,), post_ffw_norm=(WIDTH,))] * LAYERS
    writer.add_shortconv_l_cache(CONVOLUTION)
    convolution = {"conv": (WIDTH, CONVOLUTION), "in_proj": (3 * WIDTH, WIDTH), "out_proj": square}
    return [common | {f"shortconv.{name}.weight": shape for name, shape in convolution.items()}, attention]


def _add_experts_and_sinks(writer, attention):
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(2)
    writer.add_expert_feed_forward_length(WIDTH)
    layer = {name: shape for name, shape in attention.items() if name.startswith("attn")}
    layer |= _weights(ffn_gate_inp=(EXPERTS, WIDTH))
    layer |= {f"ffn_{part}_exps.weight": (EXPERTS, WIDTH, WIDTH) for part in ("gate", "up", "down")}
    biases = {name.replace("weight", "bias"): shape[:-1] for name, shape in layer.items() if len(shape) > 1}
    return layer | biases | _weights(post_attention_norm=(WIDTH,), attn_sinks=(HEADS,))


def _add_delta_net(writer, common, attention):
    heads = HIDDEN // HEAD
    writer.add_rope_dimension_count(16)
    writer.add_rope_dimension_sections([3, 3, 2, 0])
    writer.add_ssm_conv_kernel(CONVOLUTION)
    writer.add_ssm_inner_size(HIDDEN)
    writer.add_ssm_state_size(HEAD)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_group_count(heads // 2)
    writer.add_full_attention_interval(2)
    delta = dict.fromkeys(["ssm_dt.bias", "ssm_a"], (heads,)) | _weights(
        attn_qkv=(2 * HIDDEN, WIDTH),
        attn_gate=(HIDDEN, WIDTH),
        ssm_conv1d=(2 * HIDDEN, CONVOLUTION),
        ssm_alpha=(heads, WIDTH),
        ssm_beta=(heads, WIDTH),
        ssm_norm=(HEAD,),
        ssm_out=(WIDTH, HIDDEN),
    )
    layers = common | delta, attention | _weights(attn_q=(2 * WIDTH, WIDTH))  # Each query has a gate.
    return [
        {name.replace("ffn_norm", "post_attention_norm"): shape for name, shape in layer.items()}
        for layer in layers
    ]


def _weights(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _seeded(chance, name, shape):
    if name.endswith("norm.weight"):
        return np.ones(shape)
    if name.endswith("ssm_a"):  # A slow decay, so that early tokens still count.
        return -chance.uniform(0.001, 0.05, shape)
    return chance.normal(0, shape[-1] ** -0.5, shape)


def write_smollm(path, quantise=False):
    """Write SmolLM2 with its tokenizer and chat template, in float32 or Q8_0, and return its path."""
    if quantise:
        with tempfile.TemporaryDirectory() as folder:
            return write_q8(write_smollm(Path(folder, "float32.gguf")), path)

    import transformers

    from tests.support.language import SMOL

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    tokenizer, config = transformers.AutoTokenizer.from_pretrained(SMOL), model.config
    writer = gguf.GGUFWriter(path, "llama")
    tokens = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    merges = [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    _add_tokenizer(writer, tokens, merges, tokenizer.get_added_vocab(), tokenizer.chat_template)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names, weights = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers), {}
    for name, parameter in model.named_parameters():
        weight = parameter.detach().numpy()
        # RoPE pairs neighbours in llama.cpp, and the two halves of a head in transformers.
        if count := heads.get(name.split(".")[-2]):
            weight = weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        weights[names.get_name(name, try_suffixes=(".weight",))] = weight
    return _finish(writer, weights, path)


def write_q8(source, path):
    """Write a model again, quantised to Q8_0 by llama.cpp, and return its path."""
    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0
    if llama_cpp.llama_model_quantize(bytes(Path(source)), bytes(Path(path)), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp couldn't quantise {source}.")
    return Path(path)


def _add_tokenizer(writer, tokens, merges, controls, template, added=(), add_bos=False):
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    types = dict.fromkeys(controls, "CONTROL") | dict.fromkeys(added, "USER_DEFINED")
    writer.add_token_types([gguf.TokenType[types.get(token, "NORMAL")] for token in tokens])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(tokens.index("<|im_start|>"))
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_add_bos_token(add_bos)
    writer.add_chat_template(template)


def _finish(writer, weights, path):
    for name, weight in weights.items():
        writer.add_tensor(name, weight.astype(np.float32, copy=False))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)
