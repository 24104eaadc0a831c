"""KV serves only the model that computed it."""

import copy
from types import SimpleNamespace
from unittest.mock import patch

import peft
import pytest
import torch

from tests.support.language import bypasses, checked_generate, checked_prefill, observer, tiny, tokens
from text_cache import CachedLM
from text_cache.local.transformers.kv import patches

PROMPT = tokens(40)


def lora(**options):
    return peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False, **options)


def key_weight(model):
    return model.model.layers[0].self_attn.k_proj.weight


def fused_step(model):
    model(PROMPT).logits.square().mean().backward()
    torch.optim.AdamW(model.parameters(), lr=0.01, fused=True).step()


EDITS = {
    "an optimiser step": fused_step,
    "through .data": lambda model: key_weight(model).data.add_(0.1),
    "one number, in place": lambda model: key_weight(model).detach()[1, 1].add_(1),
    "load_state_dict": lambda model: model.load_state_dict(tiny(seed=1).state_dict()),
    "a new module": lambda model: model.model.layers.__setitem__(0, tiny(seed=1).model.layers[0]),
    "a cast": lambda model: model.double(),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_is_noticed_at_the_next_request(lm, edit):
    lm.prefill(PROMPT)
    edit(lm.model)
    assert [checked_prefill(lm, PROMPT) for _ in range(2)] == [0, 39]


def test_refresh_notices_what_the_quick_check_cannot(lm):
    lm.prefill(PROMPT)
    key_weight(lm.model).data[0, 1] += 1
    lm.refresh()
    assert checked_prefill(lm, PROMPT) == 0


def test_an_edit_of_inference_tensors_is_noticed():
    with torch.inference_mode():
        lm = CachedLM(tiny())
        lm.prefill(PROMPT)
        key_weight(lm.model).add_(0.1)
        assert [checked_prefill(lm, PROMPT) for _ in range(2)] == [0, 39]


def test_only_equal_weights_config_and_dtype_share_a_folder():
    def cached(model, atol=1e-4):
        lm = CachedLM(model)
        count = checked_prefill(lm, PROMPT, atol)
        lm.cache.flush()
        return count

    assert cached(tiny().bfloat16(), atol=0.2) == 0
    assert cached(tiny().bfloat16(), atol=0.2) == 39
    assert cached(tiny().bfloat16().float()) == 0
    assert [cached(tiny()), cached(tiny(seed=1)), cached(tiny(rms_norm_eps=0.1))] == [0, 0, 0]
    assert cached(tiny()) == 39


@pytest.mark.filterwarnings("ignore")
def test_quantised_weights_are_part_of_the_fingerprint():
    counts = []
    for scale in (1, 2, 1):
        model = tiny()
        key_weight(model).data *= scale
        lm = CachedLM(torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, torch.float16).eval())
        counts.append(checked_prefill(lm, PROMPT))
        lm.cache.flush()
    assert counts == [0, 0, 39]


def test_training_mode_and_autocast_bypass(lm):
    lm.prefill(PROMPT)
    with torch.autocast("cpu"):
        assert checked_prefill(lm, PROMPT, atol=0.2) == 0
    lm.model.train()
    assert checked_generate(lm, PROMPT)[1] == 0
    assert bypasses(lm) == {"autocast": 1, "training mode": 1}
    lm.model.eval()
    assert checked_prefill(lm, PROMPT) == 39


def test_each_adapter_has_prefixes_of_its_own():
    model = peft.get_peft_model(tiny(), lora(), "one")
    model.add_adapter("other", lora())
    lm = CachedLM(model.eval())
    for expected in (0, 39):
        for name in ("one", "other"):
            model.set_adapter(name)
            assert checked_generate(lm, PROMPT)[1] == expected
        with model.disable_adapter():
            assert checked_prefill(lm, PROMPT) == expected
    assert checked_generate(lm, PROMPT, adapter_names=["one"])[1] == 0
    model.merge_adapter()
    assert checked_prefill(lm, PROMPT) == 0


def test_another_lora_under_the_same_name_misses():
    model = tiny()
    lm = CachedLM(model)
    for config in (lora(), lora(), lora(lora_alpha=64)):
        model.add_adapter(copy.deepcopy(config), "same")
        model.eval()
        assert [checked_prefill(lm, PROMPT) for _ in range(2)] == [0, 39]
        model.delete_adapter("same")


def test_prompt_tuning_runs_uncached():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    lm = CachedLM(peft.get_peft_model(tiny(), config).eval())
    assert checked_generate(lm, PROMPT, attention_mask=torch.ones_like(PROMPT))[1] == 0
    assert bypasses(lm) == {"adapter that reads the prompt": 1}


def test_weights_that_change_during_a_request_store_nothing(lm):
    def editing(ids, scores):
        key_weight(lm.model).add_(0.1)
        return scores

    with lm.model.register_forward_hook(observer(lambda _, __, output: editing(None, output))):
        lm.generate(PROMPT, max_new_tokens=3)
    assert lm.cache.keys() == []
    lm.generate(PROMPT, max_new_tokens=3, logits_processor=[editing])
    assert lm.cache.keys() == []
    late = [lambda ids, scores: editing(ids, scores) if ids.shape[1] > 43 else scores]
    lm.generate(
        PROMPT, max_new_tokens=6, min_new_tokens=6, logits_processor=late
    )  # The prompt is stored by then.
    assert sum(len(run.tokens) for run in lm.cache.get_many(lm.cache.keys()).values()) == PROMPT.numel()


def test_a_warm_start_from_files_hashes_nothing_until_they_change(monkeypatch):
    from text_cache.local.transformers.kv import fingerprint

    hashed, digest = [], fingerprint._digest
    monkeypatch.setattr(fingerprint, "_digest", lambda tensor: hashed.append(1) or digest(tensor))
    outcomes = []
    for seed in (0, None, 1):
        if seed is not None:
            tiny(seed=seed).save_pretrained("model")
        hashed.clear()
        lm = CachedLM.from_pretrained("model")
        outcomes.append((checked_prefill(lm, PROMPT), bool(hashed)))
        lm.cache.flush()
    assert outcomes == [(0, True), (39, False), (0, True)]


def adapted(config):
    return peft.get_peft_model(tiny(), config).eval()


def key_layer(model):
    return model.get_base_model().model.layers[0].self_attn.k_proj


KEYS = {"target_modules": ["k_proj"]}
ADAPTER_EDITS = {
    "scaling": (lora, lambda layer: patch.dict(layer.scaling, default=5.0)),
    "dora": (lambda: lora(use_dora=True), lambda layer: patch.dict(layer.lora_variant, clear=True)),
    "ia3": (
        lambda: peft.IA3Config(**KEYS, feedforward_modules=[], init_ia3_weights=False),
        lambda layer: patch.object(layer, "_disable_adapters", True),
    ),
    "adalora": (
        lambda: peft.AdaLoraConfig(**KEYS, total_step=9, init_lora_weights=False),
        lambda layer: patch.dict(layer.scaling, default=99.0),
    ),
    "fourier": (
        lambda: peft.FourierFTConfig(**KEYS, n_frequency=50, init_weights=False),
        lambda layer: patch.dict(layer.fourierft_scaling, default=900.0),
    ),
    "a tensor in a dict": (
        lambda: peft.FourierFTConfig(**KEYS, n_frequency=50, init_weights=False),
        lambda layer: patch.dict(layer.indices, default=layer.indices["default"].flip(1)),
    ),
}


@pytest.mark.parametrize(("config", "edit"), ADAPTER_EDITS.values(), ids=ADAPTER_EDITS)
def test_an_adapters_plain_attributes_are_part_of_the_fingerprint(config, edit, tmp_path):
    lm = CachedLM(adapted(config()), cache=tmp_path)
    assert checked_generate(lm, PROMPT, max_new_tokens=1)[1] == 0
    with edit(key_layer(lm.model)):
        assert [checked_prefill(lm, PROMPT) for _ in range(2)] == [0, 39]
    assert checked_prefill(lm, PROMPT) == 39
    lm.cache.flush()
    assert checked_prefill(CachedLM(adapted(config()), cache=tmp_path), PROMPT) == 39


class Rounding(torch.nn.Linear):
    """Keeps its settings as quantisers do: on itself, in an object, and on its weight."""

    __module__ = "bitsandbytes.nn"

    class Weight(torch.nn.Parameter):
        pass

    def forward(self, x):
        step = self.step * self.state.scale * self.weight.scale
        return torch.nn.functional.linear(x, (self.weight / step).round() * step)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda layer: setattr(layer, "step", 0.3), None),
        (lambda layer: setattr(layer.state, "scale", 30), None),
        (lambda layer: layer.weight.scale.mul_(30), None),
        (lambda layer: setattr(layer.state, "source", iter([])), "unknown attribute"),
    ],
)
def test_a_quantisers_plain_attributes_are_part_of_the_fingerprint(edit, reason, monkeypatch):
    monkeypatch.setattr(patches, "_LIBRARIES", {*patches._LIBRARIES, __name__.partition(".")[0]})
    model = tiny()
    layer = model.model.layers[0].self_attn.k_proj
    layer.__class__, layer.step, layer.state = Rounding, 0.01, SimpleNamespace(scale=1)
    layer.weight = Rounding.Weight(layer.weight)
    layer.weight.scale = torch.ones(())
    lm = CachedLM(model)
    assert [checked_prefill(lm, PROMPT) for _ in range(2)] == [0, 39]
    edit(layer)
    assert [checked_prefill(lm, PROMPT) for _ in range(2)] == [0, 0 if reason else 39]
    assert bypasses(lm) == ({reason: 2} if reason else {})
