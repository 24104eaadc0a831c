"""An edit that changes no version, pointer or sampled value spoils nobody's KV."""

from unittest.mock import Mock

import pytest
import torch

from tests.support.language import checked_generate, checked_prefill, tiny, tokens
from text_cache import CachedLM
from text_cache.local.transformers.kv import checksums, fingerprint

PROMPT = tokens(40)
LONGER = torch.cat([PROMPT, tokens(9, seed=1)], 1)


@pytest.fixture(autouse=True)
def large_model(monkeypatch):
    """Read no tensor whole before a request, as for the matrices of a real model."""
    monkeypatch.setattr(fingerprint, "WATCHED_BYTES", 0)
    monkeypatch.setattr(fingerprint, "SAMPLES_PER_TENSOR", 1)
    monkeypatch.setattr(checksums, "THREADED_BYTES", 0)


def keys_of(model):
    return model.model.layers[0].self_attn.k_proj.weight


# Each undoes itself when it is made again.
EDITS = {
    "data": lambda model: keys_of(model).data[1, 1:9].neg_(),
    "numpy": lambda model: torch.from_numpy(keys_of(model).detach().numpy())[1, 1:9].neg_(),
    "swap": lambda model: keys_of(model).data[:2, 1:9].copy_(keys_of(model).data[:2, 1:9].flip(0)),
    "buffer": lambda model: model.model.rotary_emb.inv_freq.data[1].neg_(),
}
REQUESTS = {
    "prefill": lambda lm: lm.prefill(PROMPT),
    "one token": lambda lm: lm.generate(PROMPT, max_new_tokens=1),
    "answer": lambda lm: lm.generate(PROMPT, max_new_tokens=6),
    "score": lambda lm: lm.score(PROMPT, [[5, 6]]),
}


@pytest.mark.parametrize("ask", REQUESTS.values(), ids=REQUESTS)
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_that_is_undone_at_once_spoils_no_clean_model(edit, ask, tmp_path):
    lm = CachedLM(tiny(), cache=tmp_path)
    edit(lm.model)
    ask(lm)
    edit(lm.model)
    lm.cache.flush()
    assert checked_prefill(CachedLM(tiny(), cache=tmp_path), PROMPT) == 0
    checked_prefill(lm, PROMPT)


def test_a_matrix_that_is_transposed_in_place_is_another_model(tmp_path):
    lm = CachedLM(tiny(), cache=tmp_path)
    weight = lm.model.model.layers[0].self_attn.o_proj.weight
    weight.data = weight.data.t()
    checked_prefill(lm, PROMPT)
    lm.cache.flush()
    assert checked_prefill(CachedLM(tiny(), cache=tmp_path), PROMPT) == 0


def test_remembered_hashes_vouch_for_no_edit(tmp_path):
    tiny().save_pretrained("model")
    CachedLM.from_pretrained("model", cache=tmp_path)
    lm = CachedLM.from_pretrained("model", cache=tmp_path)
    EDITS["data"](lm.model)
    lm.prefill(PROMPT)
    assert lm.cache.keys() == []


def test_frequencies_that_follow_length_are_checked_too():
    lm = CachedLM(tiny(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}))
    EDITS["buffer"](lm.model)
    lm.prefill(PROMPT)
    assert lm.cache.keys() == []


@pytest.mark.parametrize("ask", [checked_prefill, checked_generate])
def test_the_edited_models_own_hit_is_computed_again_and_so_is_one_after_undoing(lm, ask):
    lm.prefill(PROMPT)
    EDITS["data"](lm.model)
    ask(lm, LONGER)
    assert checked_prefill(lm, LONGER) == 48
    EDITS["data"](lm.model)
    assert checked_prefill(lm, PROMPT) == 39


def test_a_stream_that_began_from_a_stale_hit_is_stopped(lm):
    lm.prefill(PROMPT)
    EDITS["data"](lm.model)
    with pytest.raises(RuntimeError, match="before the weights were edited"):
        lm.generate(LONGER, max_new_tokens=6, streamer=Mock())
    assert checked_prefill(lm, LONGER) == 0


def test_small_tensors_are_read_before_the_look_up(monkeypatch):
    monkeypatch.undo()
    lm = CachedLM(tiny(), cache="memory://")
    lm.prefill(PROMPT)
    EDITS["data"](lm.model)
    assert checked_prefill(lm, PROMPT) == 0


def test_no_first_token_waits_for_the_check(lm, monkeypatch):
    events = Mock()
    events.check.side_effect = checksums.checksums
    monkeypatch.setattr(fingerprint, "checksums", events.check)
    prompt = tokens(300)
    lm.generate(prompt, max_new_tokens=5, min_new_tokens=5, streamer=events)
    names = [name for name, *_ in events.mock_calls if name in ("put", "check")]
    assert names.index("check") >= 2  # The prompt is put first.
    events.reset_mock()
    lm.generate(torch.cat([prompt, tokens(8, seed=2)], 1), max_new_tokens=1)
    assert checked_prefill(lm, prompt) == 299
    events.check.assert_not_called()


@pytest.mark.parametrize("size", [64, 63])
def test_sums_on_a_device_show_each_changed_byte_and_a_swap(size):
    data = torch.arange(size, dtype=torch.uint8)
    others = [data.index_fill(0, torch.tensor(index), 255) for index in range(size)] + [data.roll(4)]
    assert len({int(checksums.folded(each)) for each in (data, data.clone(), *others)}) == size + 2
