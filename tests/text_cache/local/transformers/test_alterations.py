"""Hooks, patches and edits never get stale KV, and leave none behind."""

import functools
from unittest.mock import patch

import peft
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from transformers.models.llama import modeling_llama as llama

from tests.support.language import SMOL, assert_close, bypasses, checked_prefill, tiny, tokenizer_of, tokens
from text_cache import CachedLM, Schema
from text_cache.local.transformers.kv.alterations import Alterations, twin_of

PROMPT = tokens(40)


class Tripled(nn.Module):
    def forward(self, x):
        return x * 3


def first(model):
    return model.model.layers[0]


def tripled(owner, name):
    stock = getattr(owner, name)
    return patch.object(owner, name, functools.wraps(stock)(lambda *given: stock(*given) * 3))


def triple_mlp(module, _, output):
    return output * 3 if isinstance(module, llama.LlamaMLP) else None


CHANGES = {
    "hook": (lambda m: first(m).mlp.register_forward_hook(triple_mlp), "forward hook"),
    "pre-hook": (lambda m: first(m).mlp.register_forward_pre_hook(lambda _, x: x[0] * 3), "forward hook"),
    "global hook": (lambda _: nn.modules.module.register_module_forward_hook(triple_mlp), "forward hook"),
    "instance": (lambda m: tripled(first(m).mlp, "forward"), "patched method"),
    "class": (lambda _: tripled(llama.LlamaMLP, "forward"), "patched method"),
    "function": (lambda _: tripled(llama, "rotate_half"), "patched method"),
    "own module": (lambda m: patch.dict(first(m).mlp._modules, act_fn=Tripled().eval()), "custom module"),
    "stock module": (lambda m: patch.dict(first(m).mlp._modules, act_fn=nn.ReLU().eval()), None),
    "attribute": (lambda m: patch.object(first(m).self_attn, "scaling", 2.0), None),
    "config": (lambda m: patch.object(m.config, "num_hidden_layers", 1), None),
}


@pytest.mark.slow
@pytest.mark.parametrize("is_before_wrapping", [False, True])
@pytest.mark.parametrize(("change", "reason"), CHANGES.values(), ids=CHANGES)
def test_a_changed_model_shares_nothing_with_the_plain_one(change, reason, is_before_wrapping, tmp_path):
    model, other = tiny(), tokens(40, seed=1)
    lm = CachedLM(model, cache=tmp_path)
    lm.prefill(PROMPT)
    lm.cache.flush()
    with change(model):
        lm = CachedLM(model, cache=tmp_path) if is_before_wrapping else lm
        counts = [checked_prefill(lm, ids) for ids in (PROMPT, other, other)]
    assert counts == [0, 0, 0 if reason else 39]
    assert bypasses(lm) == ({reason: 3} if reason else {})
    assert [checked_prefill(lm, ids) for ids in (PROMPT, other)] == [39, 0]


def test_a_hook_that_comes_and_goes_within_an_answer_stores_nothing(lm):
    hooks = []

    def steer(ids, scores):
        if ids.shape[1] < 43:  # The prompt is stored after the answer's first tokens.
            return scores
        if hooks:
            hooks[0].remove()
        else:
            hooks.append(first(lm.model).mlp.register_forward_hook(triple_mlp))
        return scores

    assert checked_prefill(lm, lm.generate(PROMPT, max_new_tokens=8, logits_processor=[steer])) == 40


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3", "gemma2"])
def test_ordinary_use_adds_nothing_to_the_key(kind):
    model = tiny(kind)
    model(PROMPT, output_hidden_states=True)
    model.enable_input_require_grads()
    add_hook_to_module(model.lm_head, AlignDevicesHook("cpu"))
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    for wrapper in (adapted, torch.compile(adapted, backend="eager")):
        found = Alterations(wrapper, twin_of(wrapper, None))
        assert (found.foreign_code, found.edits, found.tensors) == ("", [], [])
        assert found.is_current()


@pytest.mark.slow
@pytest.mark.usefixtures("shared_models")
@pytest.mark.parametrize("kind", ["documents", "modules"])
def test_documents_and_modules_are_computed_anew_under_a_hook(kind):
    tokenizer, text = tokenizer_of(SMOL), "Bees make honey."

    def asker(lm):
        parts = lm.documents() if kind == "documents" else lm.modules(Schema({"a": text}))
        return functools.partial(parts.prefill, parts.prompt("Why?", [text if kind == "documents" else "a"]))

    lm = CachedLM(tiny(vocab_size=len(tokenizer)), tokenizer, "memory://")
    ask = asker(lm)
    plain = ask()
    with first(lm.model).mlp.register_forward_hook(triple_mlp):
        assert [ask().cached_tokens, ask().cached_tokens] == [0, 0]
        assert_close(ask().logits, asker(CachedLM(lm.model, tokenizer, "memory://"))().logits)
    assert bypasses(lm) == {"forward hook": 3}
    again = ask()
    assert again.cached_tokens
    assert_close(again.logits, plain.logits)


@pytest.mark.parametrize(
    "text",
    [
        "é ticket # 4, no price",
        "Rules\n  # 4 no price",
        "# 4\n  no price",
        "|\n    Rules\n  # 4",
        "&c is short",
        "! Be brief",
        "!!! Be brief",
        r'"See C:\new"',
        r'"Use \frac"',
        "\n  text: ticket # 4",
    ],
)
def test_yaml_that_would_change_a_text_is_refused(text, tmp_path):
    (file := tmp_path / "s.yaml").write_text(f"a: é\nsystem: {text}\n", "utf-8")
    with pytest.raises(ValueError, match="line 2"):
        Schema.load(file)


def test_comments_that_cut_no_text_are_allowed(tmp_path):
    (file := tmp_path / "s.yaml").write_text(
        "# One\na: 'x # 4' # Two\nb: | # Three\n  # y\n# Four\nc: # Five\n  text: &t C# {n}\n"
        "  slots:\n    n: 3 # Six\nd: *t\n"
    )
    assert Schema.load(file).names == ["a", "b", "c", "d"]
