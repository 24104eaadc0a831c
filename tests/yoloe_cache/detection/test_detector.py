"""`Detector`: its arguments, its choice of runtime, and what a seen image costs."""

import shutil
import threading
from itertools import count, islice
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from PIL import Image

from cache_core import BytesCodec, Cache
from tests.support.detections import assert_equal
from tests.support.processes import run_python
from yoloe_cache import CachedYOLOE, Detector, load_prompt_embeddings, read_classes
from yoloe_cache.bundled import CHECKPOINT, PICTURE
from yoloe_cache.detection import selection
from yoloe_cache.media import pictures
from yoloe_cache.network import conversion, linear
from yoloe_cache.network.graph_backbone import GraphBackbone
from yoloe_cache.network.optimised_graphs import NETWORKS

TWO = ["red circle", "blue square"]
EXAMPLE = {"it": {"image": PICTURE, "boxes": [[255, 60, 415, 220]]}}


@pytest.fixture
def detector():
    return Detector("shapes")


def test_every_form_of_classes_and_images(detector):
    expected = detector.detect(PICTURE, TWO)
    assert sorted(expected.names) == sorted(TWO) and expected.masks is None and detector.runtime == "onnx"
    file = detector.save_prompt_embeddings("two.npz", TWO)
    for classes in (tuple(TWO), file, "two.npz", load_prompt_embeddings(file), detector.vocabulary(TWO)):
        assert_equal(detector.detect(str(PICTURE), classes), expected)
    pixels = cv2.imread(str(PICTURE))
    for image in (
        Image.open(PICTURE),
        pixels.astype(np.uint16) * 257,
        cv2.cvtColor(pixels, cv2.COLOR_BGR2BGRA),
    ):
        assert_equal(detector.detect(image, TWO), expected)
    Path("ids.yaml").write_text("names: {7: red circle, 2: blue square}")
    found = detector.detect(PICTURE, read_classes("ids.yaml"))
    assert dict(zip(found.names, found.class_ids, strict=True)) == {"red circle": 7, "blue square": 2}


def test_detections_are_indexed_like_arrays(detector):
    found = detector.detect(PICTURE, TWO, masks=True)
    circle = found[found.names == "red circle"]
    (left, top, right, bottom), (mask,) = circle.boxes[0], circle.masks
    assert mask.shape == (480, 640) and mask.sum() == pytest.approx(
        np.pi / 4 * (right - left) * (bottom - top), 0.1
    )
    assert detector.detect(PICTURE, TWO, conf=1, masks=True).masks.shape == (0, 480, 640)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("image", "classes", "settings", "cause"),
    [
        (PICTURE, None, {}, "Say what to look for"),
        (PICTURE, "bus", {}, "For one class"),
        (PICTURE, Path("absent.yaml"), {}, "No such file.*absent.yaml"),
        (PICTURE, TWO, {"conf": 25}, "conf is a number from 0 to 1"),
        (PICTURE, TWO, {"max_det": 0}, "max_det"),
        (PICTURE, TWO, {"imgsz": 10**6}, "imgsz"),
        ("absent.jpg", TWO, {}, "absent.jpg"),
        (CHECKPOINT, TWO, {}, "not an image"),
        (np.zeros((0, 5, 3), np.uint8), TWO, {}, "shape"),
        ([PICTURE], TWO, {}, "not list"),
    ],
)
def test_a_mistake_names_its_cause(detector, image, classes, settings, cause):
    with pytest.raises((ValueError, TypeError, OSError), match=cause):
        detector.detect(image, classes, **settings)


def test_a_stream_reads_only_a_little_ahead(detector):
    taken = count()
    assert len(list(islice(detector.stream((PICTURE for _ in taken), TWO), 3))) == 3
    assert next(taken) < 10


@pytest.mark.slow
def test_a_warm_process_imports_no_torch(detector):
    detector.vocabulary({**EXAMPLE, "red circle": "red circle"})
    Path("labels.yaml").write_text(f"it: {{image: '{PICTURE}', boxes: [[255, 60, 415, 220]]}}\nred circle:")
    code = """
        import sys
        from yoloe_cache.network import loading
        loading._torch_has_gpu = lambda: True
        from yoloe_cache.cli import main
        from yoloe_cache.labelling.formats import FORMATS
        options = ["--model=shapes", "--classes-file=labels.yaml", "--save-dir=out"]
        options += [f"--format={name}" for name in FORMATS]
        main(["detect", sys.argv[1], *options], standalone_mode=False)
        assert not {"torch", "ultralytics", "open_clip"} & set(sys.modules)
    """
    assert "1 red circle" in run_python(code, PICTURE)


def test_examples_equal_the_adapters(detector):
    model = CachedYOLOE("shapes", cache="memory://")
    model.set_classes(EXAMPLE)
    np.testing.assert_allclose(detector.vocabulary(EXAMPLE).embeddings, model.model.pe[0], atol=1e-5)


@pytest.mark.slow
def test_a_conversion_follows_the_files_content(checkpoint):
    shutil.copy(CHECKPOINT, "model.pt")
    assert len(Detector("model.pt").detect(PICTURE, TWO)) == 2
    shutil.copy(checkpoint, "model.pt")
    with pytest.raises(FileNotFoundError, match="mobileclip_blt"):
        Detector("model.pt").detect(PICTURE, TWO)


@pytest.mark.slow
def test_a_conversion_that_fails_its_check_is_not_used_or_tried_again(converting_once, monkeypatch):
    monkeypatch.setattr(conversion, "convert", converting_once)
    features = GraphBackbone.features
    monkeypatch.setattr(GraphBackbone, "features", lambda self, images: features(self, images[..., ::-1]))
    for _ in range(2):
        with pytest.warns(UserWarning, match="runs on torch.*differ from the original's"):
            detector = Detector("shapes")
        assert detector.runtime == "torch" and len(detector.detect(PICTURE, TWO)) == 2
        monkeypatch.setattr(conversion, "convert", lambda *_: pytest.fail("It was tried again."))
    with pytest.raises(ValueError, match="can't run on onnx"):
        Detector("shapes", "onnx")


def test_a_seen_file_is_not_decoded_and_gets_masks_only_when_asked(detector, monkeypatch):
    first = Detector("shapes", cache_images=True)
    expected = first.detect(PICTURE, TWO)
    first.image_cache.flush()
    (stored,) = first.image_cache.get_many(first.image_cache.keys()).values()
    assert stored.masks is None
    later = Detector("shapes", cache_images=True)
    with monkeypatch.context() as patch:
        patch.delattr(pictures, "_decode")
        patch.delattr(GraphBackbone, "features")
        assert_equal(later.detect(shutil.copy(PICTURE, "copy.jpg"), TWO), expected)
    assert_equal(later.detect("copy.jpg", TWO, masks=True), detector.detect(PICTURE, TWO, masks=True))
    cv2.imwrite("copy.jpg", cv2.imread(str(PICTURE))[:, :240])
    assert later.detect("copy.jpg", TWO).names.tolist() == ["red circle"]


def test_the_shipped_linear_graph_is_its_source():
    assert onnx.load(linear.GRAPH).graph == onnx.parser.parse_model(linear.SOURCE).graph


def test_nms_is_as_exact_for_a_high_class_as_for_the_first():
    """Shifted by 7680 for each class, these boxes would round to the same."""
    boxes, scores = np.float32([[0, 0, 10, 10], [3, 3, 13, 13], [1, 0, 11, 10]]), np.float32([0.9, 0.8, 0.7])
    for label in (0, 99_999):
        assert selection.nms(boxes, scores, 0.7, np.full(3, label)).tolist() == [0, 1]
    assert selection.nms(boxes, scores, 0.7, np.array([99_999, 0, 99_998])).tolist() == [0, 1, 2]


def test_a_vocabulary_serves_only_the_weights_that_made_it(detector, checkpoint, shapes):
    vocabulary, other = detector.vocabulary([*TWO, "bus"]).without(["bus"]), Detector(checkpoint, "torch")
    shapes.set_classes(vocabulary)
    assert len(shapes.predict(PICTURE)[0]) == 2
    with pytest.raises(ValueError, match="other weights"):
        other.detect(PICTURE, vocabulary)
    with pytest.raises(ValueError, match="other weights"):
        other.save_prompt_embeddings("wrong.npz", vocabulary)
    with pytest.raises(ValueError, match="read-only"):
        vocabulary.embeddings[0] = 0


def test_a_stream_may_refill_one_array(detector):
    pixels, is_refilled = cv2.imread(str(PICTURE)), threading.Event()

    def camera():
        yield pixels
        pixels[:] = 0
        is_refilled.set()
        yield pixels

    detect = detector._detect_alike
    detector._detect_alike = lambda *arguments: is_refilled.wait(30) and detect(*arguments)
    assert [len(found) for found in detector.stream(camera(), TWO)] == [2, 0]


def test_a_source_that_waits_doesnt_block_the_exit():
    code = """
        import threading
        from yoloe_cache.media import streams
        streams.STOP_SECONDS, is_waiting = 0, threading.Event()
        def camera():
            yield "first"
            is_waiting.set()
            threading.Event().wait()
        frames = streams.read_ahead(camera(), 2)
        print(next(frames), is_waiting.wait())
    """
    assert run_python(code) == "first True\n"


@pytest.mark.filterwarnings("ignore")
def test_auto_doesnt_convert_for_a_cache_that_takes_no_writes(monkeypatch):
    Path("file").touch()
    monkeypatch.setattr(conversion, "convert", lambda *_: pytest.fail("Every process would pay for this."))
    detector = Detector("shapes", cache="file/cache")
    assert detector.runtime == "torch" and len(detector.detect(PICTURE, TWO)) == 2


def test_an_evicted_graph_is_converted_again_but_not_from_other_weights(checkpoint):
    shutil.copy(CHECKPOINT, "model.pt")
    _, first, second = (Detector("model.pt", cache="kept") for _ in range(3))
    networks = Cache(NETWORKS, BytesCodec(), "kept")
    networks.clear()
    assert len(first.detect(PICTURE, TWO, masks=True)) == 2
    networks.clear()
    shutil.copy(checkpoint, "model.pt")
    with pytest.raises(ValueError, match="has changed since"):
        second.detect(PICTURE, TWO)
