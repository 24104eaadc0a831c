"""OWL-ViT and OWLv2 give what transformers' default processor and model give."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ultralytics.utils import ASSETS

from tests.support.owl import EVERY_PATCH, TRAINED, Oracle, assert_equals_patches, trained_tokenizer, worded
from tests.support.seeded import dataset_names
from yoloe_cache import Detector
from yoloe_cache.encoder.tokens import END, tokenizer
from yoloe_cache.families import OWL_ENCODER
from yoloe_cache.network import conversion

pytestmark = pytest.mark.slow
BOTH_FAMILIES = pytest.mark.parametrize("family", ["owlvit", "owlv2"])
TALL, WIDE = (cv2.imread(str(ASSETS / name)) for name in ("bus.jpg", "zidane.jpg"))
TINY = cv2.resize(WIDE, (23, 13), interpolation=cv2.INTER_AREA)
NAMES = ["bus", "person", "fire truck", "dog"]
ODD_TEXTS = [
    *["stop!", "!", "a!!b", "?!", "it's", "IT\u2019LL", "\u201cdog\u201d", "R&amp;D", "&#128658;", "<b>"],
    *[
        "Crème BRÛLÉE",
        "e\u0301",
        "İ",
        "ΟΔΟΣ",
        "消防车",
        "🚒",
        "caf\u00c3\u00a9",
        "\uff21\ufb01",
        "12½",
        "</w>",
    ],
    *["<|endoftext|>", "<|STARTOFTEXT|>", "<end_of_text>", " ", "\t\n", "\xa0", "\x00", "\x1c", "'\u017f"],
]


@BOTH_FAMILIES
def test_pictures_of_any_shape_at_any_imgsz_on_each_runtime(model, oracle):
    detectors = [Detector(model, runtime, device="cpu") for runtime in ("torch", "onnx", "openvino")]
    if torch.cuda.is_available():
        detectors.append(Detector(model, device=0))
    wide, tall, as_the_input = WIDE[::4, ::4], TALL[::4, ::4], TALL[400:496, 300:396]
    large = TALL[:700, :500]  # Seven times the input, as a 20-megapixel photo is for the trained models.
    cases = [(pixels, None) for pixels in (wide, tall, TINY, large, as_the_input, wide[:1], tall[:1, :1])]
    for pixels, imgsz in [*cases, (wide, [160, 160]), (tall, [64, 128]), (wide[:90, :100], [128, 64])]:
        boxes, scores = oracle(pixels, worded(NAMES), imgsz)
        assert scores.std() > 0.05
        for detector in detectors:
            assert_equals_patches(detector.detect(pixels, NAMES, imgsz=imgsz, **EVERY_PATCH), boxes, scores)


def test_odd_and_overlong_texts_score_as_in_transformers(model, oracle):
    detector = Detector(model)

    def check(text):
        found = detector.detect(TINY, {"thing": text}, template="{}", **EVERY_PATCH)
        assert_equals_patches(found, *oracle(TINY, [text]))

    for text in ("stop! go", "\u201cIT\u2019S\u201d", "R&amp;D", "a <|endoftext|> b", "x " * 14):
        check(text)
    with pytest.warns(UserWarning, match="too long for the text encoder, which reads 16 tokens"):
        check("x " * 14 + "y")


def test_only_a_name_that_its_template_makes_overlong_is_warned_of(model, recwarn):
    detector, name = Detector(model), " ".join("x" * 11)
    detector.vocabulary([name[2:]])
    detector.vocabulary([name], template="{}")
    assert not recwarn
    with pytest.warns(UserWarning, match="too long"):
        detector.vocabulary([name])


def assert_same_tokens(texts):
    rows = trained_tokenizer()(texts, truncation=True, max_length=16).input_ids
    assert tokenizer(None, OWL_ENCODER).unpadded(texts, 16) == [row[: row.index(END) + 1] for row in rows]


def test_the_tokens_of_real_and_odd_names():
    assert_same_tokens([*ODD_TEXTS, "x " * 14, "y " * 15, *dataset_names("lvis")])


@settings(deadline=None, database=None, max_examples=200, derandomize=True)
@given(st.lists(st.text(st.characters(max_codepoint=0x52F)) | st.sampled_from(ODD_TEXTS), max_size=6))
def test_the_tokens_of_any_text(pieces):
    assert_same_tokens(["".join(pieces)])


def test_the_trained_model_finds_what_is_in_a_photo_as_transformers_does(converting_once, monkeypatch):
    """It is one test, so that one worker converts the model, once."""
    monkeypatch.setattr(conversion, "convert", converting_once)  # With no spare copy of 350 MB.
    detector = Detector(TRAINED, cache_images=True, device="cpu")
    assert (detector.runtime, detector.identity.name) == ("onnx", "owlvit-base-patch32")

    found = detector.detect(TALL, ["bus", "dog", "giraffe", "pizza"])
    assert found.names.tolist() == ["bus"]
    assert found.boxes[0] == pytest.approx([15, 230, 800, 745], abs=30)
    people = detector.detect(TALL, ["person", "dog"], conf=0.1)
    assert set(people.names) == {"person"}
    for walker in ([50, 400, 245, 905], [220, 405, 345, 860], [670, 390, 810, 880]):
        assert np.abs(people.boxes - walker).max(1).min() < 30

    example = {"walker": {"image": TALL, "boxes": [[50, 400, 245, 905]]}}
    assert detector.detect(TALL, example).boxes[0] == pytest.approx([50, 400, 245, 905], abs=30)

    oracle = Oracle(detector.model.path)
    for pixels in (WIDE, TINY, TALL):
        expected = oracle(pixels, worded(NAMES))
        assert_equals_patches(detector.detect(pixels, NAMES, **EVERY_PATCH), *expected)
    for runtime in ("torch", "openvino"):
        assert_equals_patches(Detector(TRAINED, runtime).detect(TALL, NAMES, **EVERY_PATCH), *expected)
