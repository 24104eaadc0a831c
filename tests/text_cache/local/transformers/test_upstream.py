"""What `upstream.py` assumes of transformers, peft and torch. A test fails when one of them moves."""

import torch
from transformers import DynamicCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tests.support.language import tiny, tokens
from text_cache.local.transformers import upstream
from text_cache.local.transformers.kv import attention


def test_generation_settings_are_merged_and_the_rest_is_for_the_model():
    model = tiny()
    model.generation_config.num_beams = 3
    config, rest = upstream.generation_settings(model, {"max_new_tokens": 5, "pixel_values": 1})
    assert (config.num_beams, config.max_new_tokens, rest) == (3, 5, {"pixel_values": 1})


def test_forward_and_generate_fill_and_return_the_cache_under_one_name():
    model, cache = tiny(), DynamicCache()
    given = {upstream.CACHE: cache}
    assert model(tokens(3), **given)[upstream.CACHE] is cache and cache.get_seq_length() == 3
    result = model.generate(tokens(5), max_new_tokens=2, return_dict_in_generate=True, **given)
    assert result[upstream.CACHE] is cache and cache.get_seq_length() == 6


def test_some_known_response_templates_read_tool_calls():
    assert any("tool_calls" in template["fields"] for template in upstream.known_response_templates())


def test_a_modules_contents_and_a_tensors_version():
    norm = torch.nn.BatchNorm1d(2)
    assert upstream.contents(torch.nn.Sequential(norm)) == ([norm], [])
    assert [name for name, _ in upstream.contents(norm)[1]] == list(norm.state_dict())
    before = upstream.version_of(norm.running_mean)
    assert upstream.version_of(norm.running_mean.add_(1)) == before + 1


def test_outside_our_calls_attention_is_stocks():
    assert attention._stock is sdpa_attention_forward


def test_a_torch_with_onednn_has_its_linear_operator():
    assert upstream.has_onednn() == torch.backends.mkldnn.is_available()
