"""Models with recurrent layers resume from snapshots, and give the logits of an uncached run."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers.cache_utils import LinearAttentionLayer

from cache_core import Budget
from tests.support.language import (
    assert_close,
    bypasses,
    checked_generate,
    checked_prefill,
    joined,
    left_padded,
    observer,
    tiny,
    tokens,
)
from text_cache import CachedLM
from text_cache.local.transformers.upstream import CACHE, HAS_UNIFIED_CACHE

MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
LINEAR = {f"linear_{part}_head_dim": 8 for part in ("key", "value")} | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
HYBRIDS = {
    "mamba2": {"num_heads": 4, "head_dim": 16, "state_size": 8, "n_groups": 1, "chunk_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32, **LINEAR},
    "bamba": {"attn_layer_indices": [1], **MAMBA},
    "falcon_h1": {"mamba_d_ssm": 64, "head_dim": 8, **MAMBA},
}
# Older versions of transformers can't resume a model that has no attention layer.
RESUMABLE = [kind for kind in HYBRIDS if kind != "mamba2" or hasattr(LinearAttentionLayer, "get_seq_length")]
TOO_OLD = "needs a newer transformers"
END = torch.tensor([[2]])
SYSTEM = joined(tokens(70), END)


def hybrid(kind="qwen3_5_text", **options):
    model = tiny(kind, **HYBRIDS[kind])
    model.generation_config.eos_token_id = int(END)
    model.generation_config.suppress_tokens = [0, int(END)]
    return CachedLM(model, **({"cache": "memory://"} | options))


def turn(seed):
    return joined(tokens(20, seed), END, tokens(3, seed=99))


@pytest.mark.slow
@pytest.mark.parametrize("kind", RESUMABLE)
def test_a_second_turn_computes_only_itself_also_in_another_object(kind):
    lm = hybrid(kind, cache="folder")
    answered, cached = checked_generate(lm, joined(SYSTEM, turn(1)))
    assert cached == 0
    lm.cache.flush()
    # The answer's last token was never fed to the model.
    for seed, either in enumerate([lm, hybrid(kind, cache="folder")], 2):
        assert checked_generate(either, joined(answered, END, turn(seed)))[1] == answered.shape[1] - 1
    assert bypasses(lm) == {}


@pytest.mark.slow
@pytest.mark.parametrize("kind", RESUMABLE)
def test_a_warmed_prefix_serves_every_kind_of_decoding_and_is_never_changed(kind):
    lm = hybrid(kind)
    checked_prefill(lm, tokens(45))
    for seed, options in enumerate([{}, {"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}], 1):
        assert checked_generate(lm, joined(tokens(45), tokens(40, seed)), **options)[1] == 45
    assert checked_prefill(lm, joined(tokens(45), tokens(1, seed=7))) == 45


def test_each_messages_end_is_a_place_to_resume():
    lm = hybrid()
    checked_generate(lm, joined(SYSTEM, turn(1), turn(2)))
    assert checked_generate(lm, joined(SYSTEM, turn(3)))[1] == 71
    assert checked_generate(lm, joined(SYSTEM, turn(1)[:, :22], turn(4)))[1] == 71 + 21


def test_a_long_history_is_computed_in_few_passes():
    lm, passes = hybrid(), []
    lm.model.register_forward_hook(observer(lambda *_: passes.append(1)))
    lm.prefill(joined(SYSTEM, *map(turn, range(1, 16))))
    assert len(passes) == 9
    assert checked_prefill(lm, joined(SYSTEM, turn(20))) == 71


def test_where_two_prompts_part_a_third_resumes():
    lm = hybrid(RESUMABLE[0])
    prompts = [joined(tokens(50), tokens(20, seed)) for seed in (1, 2, 3, 3)]
    assert [checked_prefill(lm, prompt) for prompt in prompts] == [0, 0, 50, 69]


def test_short_prompts_other_salts_and_batches_are_right():
    lm = hybrid()
    assert [checked_prefill(lm, tokens(length)) for length in (1, 2, 3, 9, 12)] == [0, 0, 0, 0, 9]
    assert checked_prefill(lm, tokens(14), salt="other") == 0
    assert checked_generate(lm, **left_padded(tokens(30), tokens(20)))[1] == 0
    assert bypasses(lm) == {"batch on a recurrent model": 1}


def test_a_row_that_ended_early_leaves_no_state_of_its_padding():
    lm = hybrid()
    sampling = {"do_sample": True, "num_return_sequences": 2}
    end = int(checked_generate(hybrid(), SYSTEM, **sampling)[0][0, 72])
    sequences, _ = checked_generate(lm, SYSTEM, eos_token_id=end, **sampling)
    assert sequences[0, -1] == 0
    assert checked_prefill(lm, joined(sequences[:1, :73], tokens(4))) <= 71


@pytest.mark.parametrize("kind", ["qwen3_5_text", "falcon_h1"])
def test_the_returned_cache_goes_on_as_stocks_does(kind):
    lm = hybrid(kind)
    lm.prefill(SYSTEM)
    result = lm.generate(joined(SYSTEM, turn(1)), max_new_tokens=4, return_dict_in_generate=True)
    lm.generate(tokens(80, seed=9), max_new_tokens=4)
    with torch.no_grad():
        continued = lm.model(result.sequences[:, -1:], **{CACHE: result[CACHE]}).logits[:, -1]
        assert_close(continued, lm.model(result.sequences).logits[:, -1])
    assert checked_prefill(lm, result.sequences) == result.sequences.shape[1] - 1


@pytest.mark.slow
def test_snapshots_are_evicted_within_the_budget_and_any_entry_may_be_lost():
    lm = hybrid(budget=Budget(hot=150_000))
    for seed in range(1, 8):
        assert checked_prefill(lm, joined(SYSTEM, turn(seed))) == (71 if seed > 1 else 0)
    assert lm.cache.stats.evictions and lm.cache.stats.bytes <= 150_000
    for key in lm.cache.keys():  # noqa: SIM118
        lm.cache.delete(key)
        checked_prefill(lm, joined(SYSTEM, turn(7), tokens(2)))


def test_of_a_prompt_over_the_budget_the_start_is_kept():
    lm = hybrid(budget=Budget(hot=60_000))
    with pytest.warns(UserWarning, match="budget"):
        assert [checked_prefill(lm, joined(SYSTEM, tokens(200, seed=1))) for _ in range(2)] == [0, 71]


def test_every_salt_resumes_from_a_shared_snapshot_and_from_no_other():
    lm = hybrid()
    lm.prefill(SYSTEM, salt="all")
    lm._engine.prefixes.shared_root = lm._engine.session("all").root
    prompt = joined(SYSTEM, tokens(20, seed=1))
    assert [checked_prefill(lm, prompt, salt=salt) for salt in ("ann", "bob", "ann")] == [71, 71, 90]


def test_threads_share_snapshots():
    lm = hybrid()
    lm.prefill(SYSTEM)
    with ThreadPoolExecutor(4) as pool:
        reused = pool.map(lambda seed: checked_prefill(lm, joined(SYSTEM, turn(seed))), range(1, 13))
    assert set(reused) == {71}


JAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False}


@pytest.mark.slow
@pytest.mark.parametrize("scale", [0.2, 0.02])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("kind", "settings"), [("mamba", {}), ("falcon_mamba", {}), ("jamba", JAMBA)])
def test_models_that_transformers_resumes_wrongly_run_uncached(kind, settings, dtype, scale):
    lm = CachedLM(tiny(kind, **settings, initializer_range=scale).to(dtype), cache="memory://")
    assert [checked_prefill(lm, ids, atol=0.05) for ids in (SYSTEM, joined(SYSTEM, turn(1)))] == [0, 0]
    assert bypasses(lm) == {"failed self-check" if HAS_UNIFIED_CACHE or kind == "jamba" else TOO_OLD: 2}


@pytest.mark.slow
@pytest.mark.parametrize("kind", RESUMABLE)
def test_sound_models_pass_the_self_check_in_16_bits(kind):
    lm = CachedLM(tiny(kind, **HYBRIDS[kind]).bfloat16(), cache="folder")
    lm.prefill(SYSTEM)
    assert checked_prefill(lm, joined(SYSTEM, turn(1)), atol=0.25) == 71


@pytest.mark.slow
def test_a_limited_time_step_runs_uncached():
    lm = CachedLM(tiny("mamba2", **HYBRIDS["mamba2"], time_step_limit=(0.01, 0.1)), cache="memory://")
    answered, _ = checked_generate(lm, SYSTEM, max_new_tokens=40)
    assert checked_prefill(lm, joined(answered, turn(1))) == 0
    assert bypasses(lm) == {"limited time step" if HAS_UNIFIED_CACHE else TOO_OLD: 2}
