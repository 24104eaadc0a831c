"""The fast pass equals the source model, or else the source model runs."""

import io
import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import open_clip
import pytest
import torch
from safetensors.torch import save_file

from tests.support.processes import run_python
from tests.support.seeded import NAMES, dataset_names, tokenize, write_encoder
from yoloe_cache import CachedYOLOE, bundled
from yoloe_cache.encoder import graph_blocks, trees
from yoloe_cache.encoder.conversion import converted_encoder, load_encoder
from yoloe_cache.encoder.encoders import Encoder
from yoloe_cache.encoder.source_models import SourceModel
from yoloe_cache.encoder.sources import EncoderFile
from yoloe_cache.encoder.tower import ACTIVATIONS, TextTower
from yoloe_cache.encoder.vectors import TextVectors
from yoloe_cache.weights import weights_folder

ENGINES = ["cpu", "onnx", "openvino", *["cuda"] * torch.cuda.is_available()]
AWKWARD = [*NAMES, "fire", "bus", "x " * 75, "y " * 76, "a <end_of_text> b", "&amp;", "🚒", "!"]
TINY_CLIP = {
    "embed_dim": 512,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 16, "patch_size": 8, "width": 64, "layers": 1},
    "text_cfg": {"width": 32, "heads": 4, "layers": 2},
}

pytestmark = pytest.mark.filterwarnings("error:.*will run as it is")


def assert_encodes_like(encoder, file, names=AWKWARD):
    with torch.no_grad():
        expected = torch.jit.load(io.BytesIO(file.read_bytes()))(tokenize(names))
    for engine in ENGINES:
        np.testing.assert_allclose(encoder.encode(names, engine), expected, atol=1e-5, rtol=0)


def test_torch_is_never_given_a_path_which_it_would_misread_on_windows(monkeypatch):
    file, load = write_encoder("编码器 é/encoder.ts"), torch.jit.load
    with monkeypatch.context() as patch:
        patch.setattr(torch.jit, "load", lambda opened, **options: load(io.BytesIO(opened.read()), **options))
        encoder = load_encoder(EncoderFile(file), "digest")
    assert_encodes_like(encoder, file)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "freeze"), [("apple", None), ("torch", torch.jit.optimize_for_inference)])
def test_both_published_forms_convert(layout, freeze):
    file = write_encoder("encoder.ts", layout, freeze=freeze)
    assert_encodes_like(load_encoder(EncoderFile(file), "digest"), file)
    assert_encodes_like(converted_encoder("digest"), file, dataset_names("lvis"))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("engine", ENGINES[1:])
def test_every_engine_runs_the_toy_as_torch_does(engine, activation):
    encoder = Encoder(replace(TextTower.load(bundled.ENCODER), activation=activation))
    for names in AWKWARD, ["bus"]:
        np.testing.assert_allclose(encoder.encode(names, engine), encoder.encode(names, "cpu"), atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*onnxtxt")
def test_the_graph_is_compiled_from_its_source():
    source = onnx.load(graph_blocks.GRAPH.with_suffix(".onnxtxt"))
    assert onnx.printer.to_text(source) == onnx.printer.to_text(onnx.load(graph_blocks.GRAPH))


def test_a_graph_that_fails_the_probes_is_not_used(monkeypatch):
    monkeypatch.setattr(graph_blocks.GraphBlocks, "__call__", lambda self, nodes, mask, ends: nodes[ends])
    file = write_encoder("encoder.ts")
    with pytest.warns(UserWarning, match="other vectors"):
        assert_encodes_like(load_encoder(EncoderFile(file), "digest", "onnx"), file, NAMES)


@pytest.mark.slow
def test_a_converted_encoder_needs_no_torch():
    file = write_encoder("mobileclip_blt.ts")
    TextVectors(None, None, None).of(["bus"], "mobileclip:blt", 512, "cpu")
    code = """
        import sys, numpy
        from yoloe_cache.encoder.vectors import TextVectors
        for engine in "onnx", "openvino":
            vectors = TextVectors(None, "memory://", None)
            numpy.save(engine, vectors.of(sys.argv[1:], "mobileclip:blt", 512, engine))
            vectors.of(sys.argv[1:], "shapes:toy", 512, engine)
        assert not {"torch", "ultralytics", "open_clip", "onnx"} & set(sys.modules)
    """
    run_python(code, *AWKWARD)
    expected = torch.jit.load(file)(tokenize(AWKWARD)).detach()
    for engine in "onnx", "openvino":
        np.testing.assert_allclose(np.load(f"{engine}.npy"), expected, atol=1e-5, rtol=0)


def test_the_apple_trace_refuses_short_input_as_the_published_one_does():
    with pytest.raises(RuntimeError, match="77"):
        torch.jit.load(write_encoder("encoder.ts"))(tokenize(["bus"])[:, :8])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"layout": "unknown"}, "layout"),
        ({"causal": False}, "other vectors"),
        ({"causal": False, "freeze": torch.jit.freeze}, "other vectors"),
    ],
)
def test_what_the_fast_pass_cannot_match_runs_as_it_is(options, cause):
    file = write_encoder("encoder.ts", **options)
    with pytest.warns(UserWarning, match=cause):
        encoder = load_encoder(EncoderFile(file), "digest")
    assert_encodes_like(encoder, file, AWKWARD * 7)
    assert converted_encoder("digest") is None


def test_prefixes_are_computed_once_in_trees_of_bounded_size():
    assert [len(tree.nodes) for tree in trees.prefix_trees([[1, 2, 9], [1, 2, 3, 9], [1, 2, 9]])] == [5]
    many = list(trees.prefix_trees([[0, n, n, 1] for n in range(5000)]))
    assert max(len(tree.nodes) for tree in many) <= trees.MAX_NODES
    assert sorted(row for tree in many for row in tree.ends) == list(range(5000))


@pytest.mark.slow
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-2] + b"\x12\x34"])
def test_a_damaged_converted_copy_is_made_again(checkpoint, damage):
    file = write_encoder("encoder.ts")
    expected = CachedYOLOE(checkpoint, encoder=file, cache="memory://").get_text_pe(NAMES)
    (copy,) = weights_folder().glob("*.safetensors")
    copy.write_bytes(damage(copy.read_bytes()))
    assert torch.equal(CachedYOLOE(checkpoint, encoder=file, cache="memory://").get_text_pe(NAMES), expected)
    assert converted_encoder(copy.stem) is not None


def test_an_unwritable_weights_folder_only_warns():
    weights_folder().write_text("a file, so no folder can be made")
    file = write_encoder("encoder.ts")
    with pytest.warns(UserWarning, match="Can't keep"):
        assert_encodes_like(load_encoder(EncoderFile(file), "digest"), file)


def test_the_callers_precision_settings_do_not_reach_the_cache(checkpoint):
    file = write_encoder("encoder.ts")
    expected = CachedYOLOE(checkpoint, encoder=file, cache="memory://").get_text_pe(NAMES)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            CachedYOLOE(checkpoint, encoder=file).half().get_text_pe(NAMES)
    finally:
        torch.set_float32_matmul_precision("highest")
    warm = CachedYOLOE(checkpoint, encoder=file)
    torch.testing.assert_close(warm.get_text_pe(NAMES), expected, atol=1e-6, rtol=0)
    assert warm.cache.stats.misses == 0


def test_a_source_model_runs_in_full_precision_and_leaves_the_callers_setting():
    """Only some processors act on the setting, so the model reports it."""
    matmul = torch.backends.mkldnn.matmul
    model = SourceModel(tokenize, lambda ids: torch.tensor([[matmul.fp32_precision == "ieee"]]))
    torch.set_float32_matmul_precision("medium")
    try:
        assert model(["bus"]).all()
        assert matmul.fp32_precision == "bf16" and torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.fixture
def clip_folder(tmp_path):
    folder = tmp_path / "clip"
    folder.mkdir()
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": TINY_CLIP}))
    torch.manual_seed(0)
    model = open_clip.CLIP(**TINY_CLIP).eval()
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    return folder, model.encode_text(tokenize(NAMES), normalize=True).detach()


def assert_embeds(model, raw):
    expected = model.model.model[-1].get_tpe(raw[None])
    torch.testing.assert_close(model.get_text_pe(NAMES), expected, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_an_open_clip_folder_is_not_imported_again_when_warm(checkpoint, clip_folder):
    folder, raw = clip_folder
    assert_embeds(CachedYOLOE(checkpoint, encoder=folder), raw)
    code = """
        import sys, yoloe_cache
        yoloe_cache.CachedYOLOE(sys.argv[1], encoder=sys.argv[2]).set_classes(["bus", "an unseen name"])
        print("open_clip" in sys.modules)
    """
    assert run_python(code, checkpoint, folder).split()[-1] == "False"


@pytest.mark.slow
def test_an_open_clip_model_and_tag(checkpoint, clip_folder, monkeypatch):
    folder, raw = clip_folder
    monkeypatch.delenv("YOLO_OFFLINE")  # The release is a local file.
    release = {"file": str(folder / "open_clip_model.safetensors")}
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Tiny", TINY_CLIP)
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "Tiny", {"seeded": release})
    assert_embeds(CachedYOLOE(checkpoint, encoder="Tiny:seeded"), raw)
    with pytest.raises(ValueError, match="its tags: seeded"):
        CachedYOLOE(checkpoint, encoder="Tiny:sedeed").set_classes(NAMES)
    monkeypatch.setitem(sys.modules, "open_clip", None)
    assert_embeds(CachedYOLOE(checkpoint, encoder="Tiny:seeded"), raw)


def test_an_open_clip_release_is_not_fetched_offline(checkpoint):
    with pytest.raises(FileNotFoundError, match="Copy apple/MobileCLIP-B"):
        CachedYOLOE(checkpoint, encoder="MobileCLIP-B:datacompdr").set_classes(NAMES)


@pytest.mark.slow
def test_a_wrong_encoder_is_refused_and_stores_nothing(checkpoint):
    Path("junk.ts").write_text("<html>")
    for file, cause in [
        ("junk.ts", "not a text encoder"),
        (write_encoder("narrow.ts", output=64), "needs 512"),
    ]:
        model = CachedYOLOE(checkpoint, encoder=file)
        with pytest.raises(ValueError, match=cause):
            model.set_classes(NAMES)
        assert model.cache.keys() == []
    with pytest.raises(FileNotFoundError, match=r"absent\.ts does not exist"):
        CachedYOLOE(checkpoint, encoder="absent.ts")
    with pytest.raises(FileNotFoundError, match=r"open_clip_config\.json"):
        CachedYOLOE(checkpoint, encoder=checkpoint.parent)
