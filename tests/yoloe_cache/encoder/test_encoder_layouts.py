"""However a CLIP text tower was written and saved, its weights are found and the fast pass equals it."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.mkldnn import MkldnnLinear

from tests.support.seeded import NAMES, text_model, tokenize, trace
from yoloe_cache.encoder.conversion import converted_encoder, load_encoder
from yoloe_cache.encoder.sources import EncoderFile

pytestmark = pytest.mark.filterwarnings("error:.*will run as it is", "error:Can't keep")
FORMS = {
    "plain": lambda module: module,
    "frozen": torch.jit.freeze,
    "optimised": torch.jit.optimize_for_inference,
}
each_form = pytest.mark.parametrize("form", FORMS)


def assert_converts(module, form):
    FORMS[form](module).save("encoder.ts")
    source = torch.jit.load("encoder.ts")
    load_encoder(EncoderFile(Path("encoder.ts")), "digest")
    with torch.no_grad():
        expected = source(tokenize(NAMES))
    np.testing.assert_allclose(converted_encoder("digest").encode(NAMES, "cpu"), expected, atol=1e-5, rtol=0)
    return str(source.inlined_graph)


@pytest.mark.slow
@each_form
@pytest.mark.parametrize("layout", ["apple", "open_clip", "torch"])
def test_each_makers_trace(layout, form):
    assert_converts(trace(text_model(layout)), form)


@pytest.mark.slow
@each_form
def test_the_batch_second(form):
    assert_converts(trace(text_model("torch", batch_first=False)), form)


@pytest.mark.slow
@each_form
def test_native_attention(form):
    assert "_native_multi_head_attention" in assert_converts(trace(text_model("torch", native=True)), form)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"native": True}, {"batch_first": False}])
def test_a_scripted_model_with_its_branches(options):
    assert "prim::If" in assert_converts(torch.jit.script(text_model("torch", **options)), "optimised")


def test_equal_constants_that_freezing_merges():
    model = text_model("torch", layers=3)
    first, _, last = model.text_encoder.blocks
    last.load_state_dict(first.state_dict())
    for norm in model.modules():
        if isinstance(norm, nn.LayerNorm):
            norm.reset_parameters()
    assert_converts(trace(model), "optimised")


class AttentionByHand(nn.Module):
    """Query, key and value apart, one of them with no bias, and the mask added to the scores."""

    def __init__(self, width):
        super().__init__()
        self.query, self.value, self.out = (nn.Linear(width, width) for _ in range(3))
        self.key = nn.Linear(width, width, bias=False)

    def forward(self, x):
        parts = self.query, self.key, self.value
        query, key, value = (part(x).unflatten(-1, (2, -1)).transpose(1, 2) for part in parts)
        scores = query @ key.mT / query.shape[-1] ** 0.5 + torch.full((77, 77), -torch.inf).triu(1)
        return self.out((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))


@pytest.mark.slow
@each_form
def test_attention_written_by_hand(form):
    model = text_model("apple")
    for block in model.text_encoder.transformer:
        block.pre_norm_mha[1] = AttentionByHand(32)
    assert_converts(trace(model), form)


class FusedBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(width, 2, 64, 0, "gelu", batch_first=True, norm_first=True)
        self.register_buffer("mask", torch.full((77, 77), -torch.inf).triu(1))

    def forward(self, x):
        return self.layer(x, self.mask)


def test_pytorchs_fused_encoder_layer():
    model = text_model("torch")
    model.text_encoder.blocks = nn.Sequential(FusedBlock(32), FusedBlock(32))
    assert "_transformer_encoder_layer_fwd" in assert_converts(trace(model.eval()), "optimised")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_weights_in_mkldnns_layout():
    model = text_model("torch")
    for block in model.text_encoder.blocks:
        block.mlp[0] = MkldnnLinear(block.mlp[0], torch.float32)
    assert "mkldnn_linear" in assert_converts(trace(model), "plain")
