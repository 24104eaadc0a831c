"""Tiny seeded language models, and comparing a cached run with plain transformers."""

import functools

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from text_cache.local.transformers.upstream import CACHE, SAFE_HOOKS

VOCABULARY = 200
GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,  # With the usual 0.02, even wrong KV would hardly move the logits.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}


def tiny(kind="llama", seed=0, attention=None, **settings):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **(SIZES | settings))
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


@functools.cache
def tokenizer_of(name):
    """A real tokenizer, which tests share and so must not change."""
    return AutoTokenizer.from_pretrained(name)


def tokens(count, seed=0):
    return torch.randint(3, VOCABULARY, (1, count), generator=torch.Generator().manual_seed(seed))


def joined(*parts):
    return torch.cat(parts, dim=1)


def left_padded(*rows):
    width = max(row.shape[1] for row in rows)
    ids = torch.cat([torch.nn.functional.pad(row, (width - row.shape[1], 0)) for row in rows])
    return {"input_ids": ids, "attention_mask": ids.ne(0).long()}


def assert_close(ours, stock, atol=1e-4):
    torch.testing.assert_close(ours, stock, atol=atol, rtol=0)


def checked_prefill(lm, ids, atol=1e-4, **options):
    """The number of cached tokens, once the logits have matched a full pass."""
    ours = lm.prefill(ids, **options)
    with torch.no_grad():
        assert_close(ours.logits, lm.model(input_ids=ids).logits[:, -1], atol)
    assert ours.cached_tokens + ours.computed_tokens == ids.numel()
    return ours.cached_tokens


def checked_generate(lm, input_ids=None, **options):
    """The sequences and the number of cached tokens, once all logits and the cache's length have matched."""
    options = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True} | options
    before = lm.cache.stats.counters.get("cached_tokens", 0)
    torch.manual_seed(1)
    ours = lm.generate(input_ids, **options)
    torch.manual_seed(1)
    stock = lm.model.generate(**({} if input_ids is None else {"input_ids": input_ids}), **options)
    assert torch.equal(ours.sequences, stock.sequences)
    assert_close(torch.stack(ours.logits), torch.stack(stock.logits))
    assert type(ours.get(CACHE)) is type(stock.get(CACHE))
    if any(hasattr(layer, "get_seq_length") for layer in getattr(stock.get(CACHE), "layers", ())):
        assert ours[CACHE].get_seq_length() == stock[CACHE].get_seq_length()
    return ours.sequences, lm.cache.stats.counters.get("cached_tokens", 0) - before


def observer(watch):
    """A hook that the cache takes for safe, for tests that count or hold up a model's passes."""

    def observe(*given):
        watch(*given)

    SAFE_HOOKS.add((__name__, observe.__name__))
    return observe


def bypasses(lm):
    counters = lm.cache.stats.counters
    return {name.removeprefix("bypass: "): n for name, n in counters.items() if name.startswith("bypass: ")}
