"""Every way of calling `generate` gives the logits and the cache length of an uncached run."""

import pytest
import torch
from transformers import DynamicCache, GenerationConfig

from tests.support.language import (
    assert_close,
    bypasses,
    checked_generate,
    checked_prefill,
    joined,
    left_padded,
    tiny,
    tokens,
)
from text_cache import CachedLM
from text_cache.local.transformers.upstream import CACHE, HAS_UNIFIED_CACHE

PREFIX = tokens(70)
PROMPT = joined(PREFIX, tokens(9, seed=1))

DECODING = {
    "greedy": {},
    "sampling": {"do_sample": True, "temperature": 1.3, "top_k": 20},
    "several samples": {"do_sample": True, "num_return_sequences": 3},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "sampled beams": {"num_beams": 2, "do_sample": True},
    "a penalty on the whole prompt": {"repetition_penalty": 3.0, "no_repeat_ngram_size": 2},
    "guidance": {"guidance_scale": 1.5},
    "past the spare room": {"max_new_tokens": 280},
}
ARCHITECTURES = {
    "gpt2": {},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 16},
    "gemma3_text": {
        "head_dim": 8,
        "sliding_window": 16,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "gemma2": {"head_dim": 8, "sliding_window": 16},
    "gpt_neox": {},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.2},
    "mixtral": {"num_local_experts": 2},
    "phi3": {},
}


@pytest.mark.slow
@pytest.mark.parametrize("options", DECODING.values(), ids=DECODING)
def test_decoding_methods_reuse_the_prefix(lm, options):
    lm.prefill(PREFIX)
    sequences, cached = checked_generate(lm, PROMPT, **options)
    assert cached == 70
    assert checked_prefill(lm, joined(sequences[-1:], tokens(3))) >= PROMPT.shape[1]


@pytest.mark.slow
@pytest.mark.parametrize("attention", [None, "eager"])
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_architectures_reuse_any_length_also_in_padded_batches(kind, attention):
    lm = CachedLM(tiny(kind, attention=attention, **ARCHITECTURES[kind]), cache="memory://")
    assert checked_generate(lm, PROMPT)[1] == 0
    assert checked_generate(lm, joined(PREFIX[:, :41], tokens(5, seed=2)), num_beams=2)[1] == 41
    assert checked_prefill(lm, joined(PREFIX[:, :7], tokens(90, seed=3))) == 7
    rows = [joined(PREFIX, tokens(4, seed=4)), joined(PREFIX[:, :50], tokens(6, seed=5))]
    assert checked_generate(lm, **left_padded(*rows))[1] == 68 + 50
    assert [checked_prefill(lm, row) for row in rows] == [73, 55]


def test_chunked_prefill_reuses_the_prefix_where_transformers_can_resume_it(lm):
    lm.prefill(PREFIX)
    assert checked_generate(lm, PROMPT, prefill_chunk_size=4)[1] == (70 if HAS_UNIFIED_CACHE else 0)
    assert bypasses(lm) == ({} if HAS_UNIFIED_CACHE else {"prefill_chunk_size": 1})
    assert checked_prefill(lm, PROMPT) == (78 if HAS_UNIFIED_CACHE else 70)


def test_a_whole_cached_prompt_is_not_fed_twice(lm):
    lm.prefill(PROMPT)
    assert checked_generate(lm, PROMPT)[1] == PROMPT.shape[1] - 1
    assert checked_generate(lm, PROMPT[:, :1])[1] == 0


@pytest.mark.slow
def test_the_next_turn_reuses_the_answer(lm):
    answered, _ = checked_generate(lm, PROMPT, max_new_tokens=40)
    # The answer's last token was never fed to the model.
    assert checked_generate(lm, joined(answered, tokens(5)))[1] == answered.shape[1] - 1


def test_a_rewritten_history_reuses_what_still_agrees(lm):
    answered, _ = checked_generate(lm, PROMPT, max_new_tokens=20)
    assert checked_generate(lm, joined(answered[:, :85], answered[:, 90:]))[1] == 85


def test_each_padded_row_equals_its_solo_run(lm):
    lm.prefill(PREFIX)
    rows = [PROMPT, PREFIX[:, :20], tokens(30, seed=7)]
    batch = left_padded(*rows)
    logits = lm.prefill(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    assert_close(logits, torch.cat([lm.model(row).logits[:, -1] for row in rows]).detach())
    assert [checked_prefill(lm, row) for row in rows] == [78, 19, 29]


def test_padding_after_a_rows_end_is_not_stored(lm):
    batch = left_padded(PROMPT, tokens(30, seed=8))
    end = int(lm.model.generate(**batch, max_new_tokens=2)[0, -1])
    sequences, _ = checked_generate(lm, **batch, eos_token_id=end)
    assert sequences[0, -3] == 0
    assert checked_prefill(lm, sequences[:1]) == PROMPT.shape[1] + 2


def test_a_streamer_gets_the_whole_prompt_and_each_token(lm):
    class Collector(list):
        def put(self, value):
            self.extend(value.flatten().tolist())

        def end(self):
            self.append("end")

    lm.prefill(PREFIX)
    sequences = lm.generate(PROMPT, max_new_tokens=5, streamer=(streamed := Collector()))
    assert streamed == [*lm.model.generate(PROMPT, max_new_tokens=5)[0].tolist(), "end"]
    assert sequences[0].tolist() == streamed[:-1]
    assert lm.cache.stats.hits == 1


def test_a_generation_config_by_position(lm):
    lm.prefill(PREFIX)
    config = GenerationConfig(max_new_tokens=3, num_beams=2)
    assert torch.equal(lm.generate(PROMPT, config), lm.model.generate(PROMPT, config))
    assert lm.cache.stats.hits == 1


def test_the_returned_cache_is_the_callers_own(lm):
    result = lm.generate(PROMPT, max_new_tokens=4, return_dict_in_generate=True)
    lm.generate(tokens(80, seed=9), max_new_tokens=4)
    with torch.no_grad():
        continued = lm.model(result.sequences[:, -1:], **{CACHE: result[CACHE]}).logits[:, -1]
        assert_close(continued, lm.model(result.sequences).logits[:, -1])
    result[CACHE].layers[0].keys.zero_()
    assert checked_prefill(lm, PROMPT) == 78


BYPASSED = [
    ("assisted decoding", lambda: {"prompt_lookup_num_tokens": 3}),
    ("assisted decoding", lambda: {"assistant_model": tiny(seed=1)}),
    ("use_cache=False", lambda: {"use_cache": False}),
    ("cache_implementation", lambda: {"cache_implementation": "static"}),
    ("output_hidden_states", lambda: {"output_hidden_states": True}),
    ("position_ids", lambda: {"position_ids": torch.arange(5, 84)[None]}),
    ("padding", lambda: {"attention_mask": torch.ones_like(PROMPT).index_fill(1, torch.tensor(30), 0)}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("reason", "options"), BYPASSED, ids=[reason for reason, _ in BYPASSED])
def test_what_cant_be_proved_right_runs_uncached(lm, reason, options):
    lm.prefill(PREFIX)
    assert checked_generate(lm, PROMPT, **options())[1] == 0
    assert bypasses(lm) == {reason: 1}
    assert checked_prefill(lm, PROMPT) == 70


def test_embeddings_and_a_callers_cache_run_uncached(lm):
    checked_generate(lm, inputs_embeds=lm.model.get_input_embeddings()(PROMPT).detach())
    own = DynamicCache()
    lm.generate(PROMPT, max_new_tokens=2, **{CACHE: own})
    assert own.get_seq_length() == 80
    assert bypasses(lm) == {"inputs_embeds": 1, CACHE: 1}
    assert lm.cache.keys() == []


def test_images_run_uncached_and_text_alone_reuses():
    from transformers import CLIPVisionConfig, LlavaConfig, LlavaForConditionalGeneration

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = CLIPVisionConfig(**sizes, image_size=8, patch_size=4)
    config = LlavaConfig(vision_config=vision, text_config=tiny().config, image_token_index=2)
    lm = CachedLM(LlavaForConditionalGeneration(config).eval(), cache="memory://")
    lm.prefill(PREFIX)
    for _ in range(2):
        ids = joined(PREFIX, torch.full((1, 4), 2), tokens(2))
        assert checked_generate(lm, ids, pixel_values=torch.randn(1, 3, 8, 8))[1] == 0
    assert bypasses(lm) == {"pixel_values": 2}
    assert checked_generate(lm, PROMPT)[1] == 70


ROPES = {
    "dynamic": {"factor": 4.0},
    "longrope": {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 4.0},
    "yarn": {"factor": 4.0},
}


@pytest.mark.parametrize("kind", ROPES)
def test_rope_is_right_on_both_sides_of_its_threshold(kind):
    rope = {"rope_type": kind, "rope_theta": 1e4, **ROPES[kind]}
    if kind != "dynamic":
        rope["original_max_position_embeddings"] = 64
    model = tiny(rope_parameters=rope, max_position_embeddings=64 if kind == "dynamic" else 256)
    lm = CachedLM(model, cache="memory://")
    reused = [checked_prefill(lm, PROMPT[:, :length]) for length in (40, 79, 50)]
    assert reused == ([0, 40, 49] if kind == "yarn" else [0, 0, 40])
    assert bool(checked_generate(lm, PROMPT[:, :60], max_new_tokens=10)[1]) == (kind == "yarn")


def test_a_subclass_of_a_known_layer_is_not_trusted(monkeypatch):
    from transformers.cache_utils import DynamicLayer

    class Lossy(DynamicLayer):
        pass

    def with_lossy_layer(self, *args, **options):
        initialise(self, *args, **options)
        self.layers[:1] = [Lossy()] if self.layers else []

    initialise = DynamicCache.__init__
    monkeypatch.setattr(DynamicCache, "__init__", with_lossy_layer)
    lm = CachedLM(tiny(), cache="memory://")
    assert [checked_prefill(lm, PROMPT) for _ in range(2)] == [0, 0]
    assert bypasses(lm) == {"unknown layer type": 2}


def test_attention_in_both_directions_fails_the_self_check():
    model = tiny("gemma3_text", head_dim=8, use_bidirectional_attention=True)
    lm = CachedLM(model, cache="memory://")
    assert [checked_prefill(lm, ids) for ids in (PREFIX, PROMPT)] == [0, 0]
    assert bypasses(lm) == {"failed self-check": 2}
