"""What changes with a GPU and many cores, as far as a CPU can show it."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from tests.support.detections import assert_equal
from tests.support.devices import on_a_stand_in
from tests.support.videos import write_video
from yoloe_cache import Detector, PhotoIndex, label
from yoloe_cache.bundled import PICTURE
from yoloe_cache.detection import on_device
from yoloe_cache.labelling.detectors import LazyDetector
from yoloe_cache.labelling.run import FEW_PHOTOS
from yoloe_cache.media import streams
from yoloe_cache.network import loading
from yoloe_cache.network.loading import _torch_has_gpu
from yoloe_cache.search import model as search_model

CLASSES = {"round": ["red circle", "yellow circle"], "square": "blue square"}
PIXELS = cv2.imread(str(PICTURE))
# Those of 4:3 share an input's shape, whatever their size.
MIXED = [PIXELS, PIXELS[:, :400], PIXELS[::2, ::2], PIXELS[::-1], PIXELS[:, :400][::-1], PIXELS[:, ::-1]]


@pytest.fixture
def folder():
    Path("in").mkdir()
    for number, pixels in enumerate(MIXED):
        cv2.imwrite(f"in/{number}.png", pixels)
    Path("in/2-damaged.jpg").write_bytes(b"No picture.")
    write_video("in/3-video.avi", 3)
    return "in"


@pytest.mark.parametrize("cache_images", [False, True])
def test_a_result_does_not_depend_on_its_batch(cache_images):
    detector, alone, sizes = on_a_stand_in("shapes", cache_images=cache_images), Detector("shapes"), []
    detector.model.backbone.pyramid.register_forward_pre_hook(lambda _, given: sizes.append(len(given[0])))
    for image, found in zip(MIXED, detector.stream(MIXED, CLASSES, masks=True), strict=True):
        assert_equal(found, alone.detect(image, CLASSES, masks=True))
    assert sorted(sizes) == [1, 1, 1, 3]
    assert [detector.model.batch_size([side] * 2) for side in (64, 640, 896, 8192)] == [4, 4, 2, 1]


def test_scores_and_masks_each_come_back_in_one_copy(monkeypatch):
    detector, copies = on_a_stand_in("shapes"), []
    monkeypatch.setattr(on_device, "to_numpy", lambda tensor: copies.append(tensor.dtype) or tensor.numpy())
    assert len(detector.detect(PICTURE, CLASSES, masks=True)) >= 3
    assert copies == [torch.float32, torch.bool]


def test_many_cores_label_as_one_does(folder, monkeypatch):
    detector, runs = on_a_stand_in("shapes"), []
    for cores in (1, 16):
        monkeypatch.setattr(streams, "thread_count", lambda cores=cores: cores)
        runs.append(told := [])
        options = {"on_frame": told.append, "on_skip": lambda path, _, told=told: told.append(path)}
        label(detector, folder, CLASSES, save_dir=f"out{cores}", formats=["yolo-seg"], **options)
    assert runs[0] == runs[1] and len(runs[0]) == 10 and "in/2-damaged.jpg" in runs[0]
    assert all(found.polygon for found in runs[1][0].detections)


@pytest.mark.slow
def test_many_cores_and_batches_index_as_one_core_does(folder, monkeypatch):
    monkeypatch.setattr("yoloe_cache.search.index.broad_names", lambda: ["red circle", "blue square"])
    plain = PhotoIndex("plain", "shapes").update(folder)
    with monkeypatch.context() as patch:
        patch.setattr(streams, "thread_count", lambda: 16)
        patch.setattr(search_model.IndexModel, "detector", lambda *_, **__: on_a_stand_in("shapes"))
        assert PhotoIndex("batched", "shapes").update(folder) == plain
    ours, expected = (
        {(match.path, match.frame): match.detections.boxes[0] for match in index.search(["red circle"], None)}
        for index in (PhotoIndex("batched"), PhotoIndex("plain"))
    )
    assert ours.keys() == expected.keys() and len(ours) == 9
    for place, box in ours.items():
        np.testing.assert_allclose(box, expected[place], atol=1)


def test_only_a_job_that_repays_it_looks_for_a_gpu(monkeypatch):
    looks = []
    monkeypatch.setattr(loading, "_torch_has_gpu", lambda: looks.append(1))

    def looks_for_a_gpu(sources, runtime="auto", **options):
        looks.clear()
        assert label(LazyDetector("shapes", runtime), sources, ["red circle"], **options).frames
        return bool(looks)

    Path("in").mkdir()
    for number in range(FEW_PHOTOS + 1):
        shutil.copy(PICTURE, f"in/{number}.jpg")
    write_video("v.avi", 1)
    saving = {"save_dir": "out", "formats": ["csv"], "resume": True}
    assert looks_for_a_gpu("in", **saving) and looks_for_a_gpu("v.avi")
    assert looks_for_a_gpu(PICTURE, tile=400) and looks_for_a_gpu(PICTURE, "torch")
    shutil.copy(PICTURE, "in/new.jpg")
    assert not looks_for_a_gpu(PICTURE) and not looks_for_a_gpu("in", **saving)


def test_a_detector_that_a_fork_opens_takes_the_cpu_if_cuda_refuses(monkeypatch):
    monkeypatch.setattr(loading, "_has_cuda_device", lambda: True)
    monkeypatch.setattr(Path, "glob", lambda *_: ["libtorch_cuda.so"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "_initialized", False)
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    assert not _torch_has_gpu()
