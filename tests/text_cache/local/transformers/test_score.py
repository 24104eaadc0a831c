"""Scores equal those of full passes."""

import itertools

import pytest
import torch

from tests.support.language import assert_close, bypasses, checked_prefill, joined, observer, tiny, tokens
from tests.text_cache.local.transformers.test_hybrid import HYBRIDS, RESUMABLE
from text_cache import CachedLM
from text_cache.local.transformers.kv import scoring

PREFIX = tokens(40)
CHOICES = [tokens(length, seed) for seed, length in enumerate([3, 1, 12, 2, 3, 7], 1)]
MODELS = {
    "llama": {},
    "gpt2": {},
    "bloom": {},
    "mistral": {"sliding_window": 8},
    "gemma3_text": {
        "sliding_window": 44,
        "head_dim": 8,
        "layer_types": ["sliding_attention", "full_attention"],
    },
} | {kind: HYBRIDS[kind] for kind in RESUMABLE}


def checked_score(lm, prefix=PREFIX, choices=CHOICES, **options):
    """The request's usage, once the scores have matched."""
    usages, expected = [], []
    scores = lm.score(prefix, choices, on_usage=usages.append, **options)
    for ids in choices:
        with torch.no_grad():
            logits = lm.model(joined(prefix, ids), use_cache=False).logits[0, prefix.shape[1] - 1 : -1]
        expected.append(logits.log_softmax(-1).gather(1, ids.T).sum())
    assert_close(scores, torch.stack(expected), atol=3e-4)
    (usage,) = usages
    return usage.cached_tokens, usage.computed_tokens


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_scores_equal_full_passes_cold_and_warm_and_in_several_passes(kind, monkeypatch):
    lm = CachedLM(tiny(kind, **MODELS[kind]), cache="memory://")
    assert checked_score(lm) == (0, 40)
    monkeypatch.setattr(scoring, "MAX_PASS_ROWS", 2)
    assert checked_score(lm) == (39, 1)
    assert checked_prefill(lm, joined(PREFIX, CHOICES[2])) == 40
    assert checked_score(lm, tokens(1, seed=9)) == (0, 1)
    assert not bypasses(lm)


def test_choices_share_one_pass_and_single_tokens_need_none(lm):
    passes = []
    lm.model.register_forward_pre_hook(
        observer(lambda _, __, named: passes.append(named["input_ids"].shape)), with_kwargs=True
    )
    lm.score(PREFIX, CHOICES)
    lm.score(PREFIX, [[5], [6]])
    assert passes == [(1, 40), (5, 11), (1, 1)]


def test_scores_where_the_cache_is_bypassed():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    lm = CachedLM(tiny(max_position_embeddings=45, rope_parameters=rope), cache="memory://")
    assert checked_score(lm, choices=CHOICES[:3]) == (0, 120)
    assert bypasses(lm) == {"RoPE that changes with length": 1}


def test_ids_in_any_form_and_a_salt(lm):
    rows = joined(tokens(3, 1), tokens(3, 2)).view(2, 3)
    expected = lm.score(PREFIX, [row[None] for row in rows])
    for choices in (rows, rows.tolist(), rows.int().numpy(), (tuple(row) for row in rows.tolist())):
        assert_close(lm.score(PREFIX[0].tolist(), choices), expected)
    assert checked_score(lm, salt="another") == (0, 40)


@pytest.mark.parametrize(
    ("prefix", "choices", "message"),
    [
        ([], [[5]], "prompt is empty"),
        ("Hello", [[5]], "Pass tokenizer"),
        ([[5, 6], [7, 8]], [[5]], "one prefix, not a batch of 2"),
        ([5], [], "from 1 to 100,000 continuations"),
        ([5], itertools.repeat([5]), "from 1 to 100,000 continuations"),
        ([5], None, "are a list, not NoneType"),
        ([5], [[5], []], "Continuation 1 is not one row of token ids, with at least one token"),
        ([5], ["yes", "no"], "Continuation 0 .* add_special_tokens=False"),
        ([5], [5, 6], "Continuation 0 is not one row"),
        ([5], [[[5], [6]]], "Continuation 0 is not one row"),
        ([5], [[5, -100]], "outside this model's vocabulary"),
        (tokens(510), [[5], [5, 6, 7]], "continuation 1 have 513 tokens, and this model's context is 512"),
    ],
)
def test_bad_input_is_refused_before_any_work(lm, prefix, choices, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lm.score(prefix, choices)
    assert lm.cache.keys() == []
