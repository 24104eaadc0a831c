"""The oracle is stock Ultralytics, running the same weights with no cache."""

from pathlib import Path

import pytest
import torch
from ultralytics.utils import SETTINGS

from tests.support.detections import assert_same_detections, found
from tests.support.seeded import CHECKPOINTS, NAMES, PHOTOS, stock_yoloe
from yoloe_cache import CachedYOLOE
from yoloe_cache.weights import ENCODER_FILES, weights_folder

# Read before any test moves to a folder of its own.
PUBLISHED_FOLDERS = [Path.cwd(), Path(SETTINGS["weights_dir"]).absolute(), weights_folder()]


def assert_equals_stock(checkpoint, names, **settings):
    stock = stock_yoloe(checkpoint)
    stock.set_classes(names)
    expected = stock.predict(PHOTOS, **settings)
    for hits in (0, len(names)):
        ours = CachedYOLOE(checkpoint)
        ours.set_classes(names)
        assert ours.cache.stats.hits == hits
        torch.testing.assert_close(ours.model.pe, stock.model.pe, atol=1e-5, rtol=0)
        for result, reference in zip(ours.predict(PHOTOS, **settings), expected, strict=True):
            assert_same_detections(result, reference)
    return expected


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*will run as it is")
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_full_size_embeddings_and_detections(in_full_size, name):
    assert_equals_stock(name, NAMES)


@pytest.mark.slow
def test_a_detector_without_masks_takes_its_segmenters_weights_and_npz(in_full_size, tmp_path):
    segmenter = CachedYOLOE("yoloe-11s-seg.pt")
    segmenter.set_classes(NAMES)
    ours = CachedYOLOE("yoloe-11s.yaml").load("yoloe-11s-seg.pt")
    ours.load_prompt_embeddings(segmenter.save_prompt_embeddings(tmp_path / "names.npz"))
    stock = stock_yoloe("yoloe-11s.yaml").load("yoloe-11s-seg.pt")
    stock.set_classes(NAMES)
    assert_same_detections(ours.predict(PHOTOS[0])[0], stock.predict(PHOTOS[0])[0])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_the_fast_encoder_on_cuda(in_full_size):
    ours = CachedYOLOE("yoloe-11s-seg.pt").to("cuda")
    expected = stock_yoloe("yoloe-11s-seg.pt").get_text_pe(NAMES)
    torch.testing.assert_close(ours.get_text_pe(NAMES).cpu(), expected, atol=1e-5, rtol=0)


@pytest.mark.filterwarnings("error:.*will run as it is")
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_published_weights_find_a_bus_and_people(name):
    for file in (name, ENCODER_FILES["mobileclip2" if "26" in name else "mobileclip"]):
        present = [folder / file for folder in PUBLISHED_FOLDERS if (folder / file).is_file()]
        if not present:
            pytest.skip(f"the published {file} is not on this machine")
        Path(file).symlink_to(present[0])
    assert set(found(assert_equals_stock(name, ["person", "bus"])[0])) == {"person", "bus"}
