import pytest
import torch
from transformers import GenerationConfig, T5Config, T5ForConditionalGeneration

from tests.support.language import observer, tiny, tokens
from text_cache import CachedLM


@pytest.mark.parametrize("method", ["generate", "prefill"])
@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "prompt is empty"),
        (torch.empty(1, 0, dtype=torch.long), "prompt is empty"),
        (tokens(513), "513 tokens, and this model's context is 512"),
        ([5, 200], "outside this model's vocabulary"),
        ("Hello", "Pass tokenizer"),
        ([[1.5]], "rows of integers"),
    ],
)
def test_a_bad_prompt_is_refused_and_nothing_is_stored(lm, method, prompt, message):
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(lm, method)(prompt)
    assert lm.cache.keys() == []


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 7},
        {"max_length": 52},
        {"generation_config": GenerationConfig(max_new_tokens=7)},
        {"max_new_tokens": 7, "use_cache": False},
    ],
)
def test_an_answer_past_a_table_of_positions_is_refused_before_any_pass(options):
    lm, passes = CachedLM(tiny("gpt2", max_position_embeddings=50)), []
    with (
        lm.model.register_forward_pre_hook(observer(lambda *_: passes.append(1))),
        pytest.raises(ValueError, match=r"context of 50 tokens\. After this prompt, 6 fit"),
    ):
        lm.generate(tokens(45), **options)
    assert not passes
    assert lm.generate(tokens(45), max_new_tokens=6, min_new_tokens=6).shape == (1, 51)


def test_rotary_positions_have_no_table_to_run_past():
    lm = CachedLM(tiny(max_position_embeddings=50))
    assert lm.generate(tokens(45), max_new_tokens=9, min_new_tokens=9).shape == (1, 54)


def test_what_is_no_causal_model():
    model = T5ForConditionalGeneration(T5Config(d_model=8, d_ff=8, d_kv=4, num_layers=1, vocab_size=10))
    model.save_pretrained("t5")
    for load in (lambda: CachedLM(model), lambda: CachedLM.from_pretrained("t5")):
        with pytest.raises(ValueError, match="encoder-decoder"):
            load()
    with pytest.raises(TypeError, match=r"use CachedLM\.from_pretrained"):
        CachedLM("gpt2")
    with pytest.raises(OSError, match=r"Can't load the model '\./missing'"):
        CachedLM.from_pretrained("./missing")
