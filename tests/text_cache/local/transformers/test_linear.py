"""The quicker linear layers of models that we load ourselves change nothing but the time."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests.support.language import assert_close, checked_generate, checked_prefill, joined, tiny, tokens
from text_cache import CachedLM
from text_cache.local.transformers.kv import linear
from text_cache.local.transformers.kv.attention import reusing_prefixes

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This torch has no oneDNN.")

PROMPT = tokens(40)


@pytest.fixture(autouse=True)
def products(monkeypatch):
    """The quicker products so far. They are on whatever the processor."""
    calls, product = [], linear._product
    monkeypatch.setattr(linear, "IS_QUICKER", True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(linear, "_product", lambda *arguments: calls.append(1) or product(*arguments))
    return calls


def loaded(kind="llama"):
    model = tiny(kind)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # They start at zero.
            parameter.data.normal_(std=0.2)
    model.save_pretrained("model")
    return CachedLM.from_pretrained("model", cache="memory://")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2"])
@pytest.mark.parametrize("beams", [1, 2])
def test_hits_and_decoding_equal_stock(kind, beams, products, two_threads):
    lm = loaded(kind)
    products.clear()
    lm.prefill(PROMPT)
    assert checked_generate(lm, joined(PROMPT, tokens(5, seed=1)), num_beams=beams)[1] == 40
    assert products


@pytest.mark.parametrize("shape", [(6,), (1, 1, 6), (2, 3, 6), (0, 6), (2, 0, 6)])
@pytest.mark.parametrize("outputs", [5, 128, 384])
@pytest.mark.parametrize(("is_intel", "has_avx512"), [(False, True), (True, True), (False, False)])
def test_any_shape_equals_stock(shape, outputs, is_intel, has_avx512, two_threads, monkeypatch):
    monkeypatch.setattr(linear, "IS_INTEL", is_intel)
    monkeypatch.setattr(linear, "HAS_AVX512", has_avx512)
    layer, rows = torch.nn.Linear(6, outputs), torch.randn(shape)
    stock = layer(rows)
    linear.speed_up_linear_layers(layer)
    with torch.no_grad(), reusing_prefixes():
        ours = layer(rows)
    assert_close(ours, stock, 1e-5)
    assert ours.is_contiguous()  # Models take views of it.


def test_a_callers_own_model_is_left_alone(lm, products):
    checked_generate(lm, PROMPT)
    assert not products


def test_it_shares_prefixes_with_a_callers_copy_of_the_model():
    tiny().save_pretrained("model")
    ours = CachedLM.from_pretrained("model", cache="folder")
    ours.prefill(PROMPT)
    ours.cache.flush()
    assert checked_prefill(CachedLM(tiny(), cache="folder"), PROMPT) == 39


def test_training_is_stocks_and_its_step_is_a_miss():
    lm, stock = loaded(), tiny()
    lm.prefill(PROMPT)
    for model in (lm.model, stock):
        model(PROMPT, labels=PROMPT).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    lm.model.save_pretrained("trained")
    assert_close(AutoModelForCausalLM.from_pretrained("trained").state_dict(), stock.state_dict(), 0)
    assert [checked_prefill(lm, PROMPT) for _ in range(2)] == [0, 39]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda lm: pickle.loads(pickle.dumps(lm))])
def test_a_copy_computes_with_its_own_weights(duplicate, products):
    lm = loaded()
    other = duplicate(lm)
    lm.model.lm_head.weight.data.zero_()
    products.clear()
    assert_close(other.prefill(PROMPT).logits, tiny()(PROMPT).logits[:, -1].detach())
    assert products


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.to(torch.float64),
        lambda model: get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False)),
        lambda model: torch.nn.utils.parametrizations.weight_norm(model.lm_head) and model,
    ],
    ids=["dtype", "adapter", "parametrization"],
)
def test_a_changed_model_still_hits_and_equals_stock(change):
    lm = CachedLM(change(loaded().model).eval(), cache="memory://")
    assert [checked_prefill(lm, PROMPT) for _ in range(2)] == [0, 39]


def test_a_layer_compiles_whole_and_is_freed_without_the_collector():
    layer, rows = torch.nn.Linear(6, 4), torch.randn(3, 6)
    linear.speed_up_linear_layers(layer)
    compiled = torch.compile(torch.nn.Sequential(copy.deepcopy(layer)), backend="eager", fullgraph=True)
    assert_close(compiled(rows), layer(rows))
    weight = weakref.ref(layer.weight)
    gc.disable()
    try:
        del layer
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(("vendor", "expected"), [("GenuineIntel", True), ("AuthenticAMD", False)])
def test_the_processors_maker_is_recognised(vendor, expected, monkeypatch):
    monkeypatch.setattr(linear.Path, "read_text", lambda *_, **__: f"vendor_id\t: {vendor}\n")
    assert linear._is_intel() is expected
