"""What `Detector` takes as an image, what it says of anything else, and its way into supervision."""

import io
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from starlette.datastructures import UploadFile

from tests.support.detections import assert_equal
from tests.support.processes import ROOT, run_python
from yoloe_cache import Detector
from yoloe_cache.bundled import PICTURE
from yoloe_cache.media import pictures

TWO = ["red circle", "blue square"]
DATA = PICTURE.read_bytes()


@pytest.fixture
def detector():
    return Detector("shapes", "onnx")


def test_an_upload_gives_what_its_file_gives(detector):
    expected = detector.detect(PICTURE, TWO)
    assert len(expected) == 2
    with PICTURE.open("rb") as opened, tempfile.SpooledTemporaryFile() as written:
        written.write(DATA)
        uploads = [DATA, bytearray(DATA), memoryview(DATA), io.BytesIO(DATA), opened, written]
        for found in [*(detector.detect(one, TWO) for one in uploads), *detector.stream(uploads, TWO)]:
            assert_equal(found, expected)
        assert not opened.closed


def test_a_file_that_cannot_seek_is_read():
    reader, writer = os.pipe()
    os.write(writer, b"a few bytes")
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        assert pictures.Picture(pipe).file_bytes == b"a few bytes"


def test_bad_uploads_are_named(detector, monkeypatch):
    for upload, message in [
        (b"", "not an image"),
        (b"<html>", "not an image"),
        (io.StringIO("text"), '"rb"'),
        (UploadFile(io.BytesIO(DATA)), "await upload.read"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            detector.detect(upload, TWO)
    with pytest.raises(TypeError, match="For one image, use detect"):
        detector.stream(DATA, TWO)
    monkeypatch.setattr(pictures, "MAX_FILE_BYTES", len(DATA) - 1)
    for upload in (DATA, io.BytesIO(DATA)):
        with pytest.raises(ValueError, match="over the limit"):
            detector.detect(upload, TWO)


@pytest.mark.slow
@pytest.mark.parametrize("form", [str, Path])
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("labels.yaml", "is a class file.*as the classes"),
        ("clip.MP4", "is a video.*frames"),
        ("rtsp://ann:secret@127.0.0.1/live?key=secret", "is a live stream.*VideoCapture"),
    ],
)
def test_another_kind_of_input_is_named_in_any_place(detector, form, given, message):
    Path("labels.yaml").write_text("names: [cat]")
    Path("clip.MP4").write_bytes(b"\0\0\0\x18ftypmp42" + bytes(100))
    for call in (
        lambda: Detector(form(given)),
        lambda: detector.detect(form(given), TWO),
        *([] if given == "labels.yaml" else [lambda: detector.detect(PICTURE, form(given))]),
        lambda: detector.stream(form(given), TWO),
        lambda: list(detector.stream([form(given)], TWO)),
    ):
        with pytest.raises((TypeError, ValueError), match=message) as caught:
            call()
        assert "secret" not in str(caught.value)


def test_a_folder_is_named_and_a_misnamed_image_is_read(detector):
    Path("photos").mkdir()
    for call in (detector.detect, detector.stream):
        with pytest.raises(ValueError, match=r"is a folder.*label"):
            call("photos", TWO)
    assert len(detector.detect(shutil.copy(PICTURE, "still.mp4"), TWO)) == 2


@pytest.mark.slow
def test_supervision_gets_a_copy_of_every_field(detector):
    found = replace(detector.detect(PICTURE, TWO, masks=True), track_ids=np.array([7, 9]))
    theirs = found.to_supervision()
    for ours, other in [
        (found.boxes, theirs.xyxy),
        (found.scores, theirs.confidence),
        (found.class_ids, theirs.class_id),
        (found.names, theirs["class_name"]),
        (found.masks, theirs.mask),
        (found.track_ids, theirs.tracker_id),
    ]:
        assert np.array_equal(ours, other) and not np.shares_memory(ours, other)
    assert len(found[:0].to_supervision()) == 0


@pytest.mark.slow
def test_the_camera_demo_keeps_its_tracks_without_torch(detector):
    detector.detect(PICTURE, TWO)  # The first run converts the checkpoint.
    code = (
        f"import runpy, sys; runpy.run_path({str(ROOT / 'demos/camera.py')!r}); print('torch' in sys.modules)"
    )
    _, *frames, has_torch = run_python(code).splitlines()
    assert has_torch == "False" and len(frames) == 4 and len(set(frames)) == 1
    assert all(f"{name} #" in frames[0] for name in TWO)
