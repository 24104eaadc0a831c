import cv2
import pytest
import torch
import ultralytics
from ultralytics.utils import YAML

from tests.support.seeded import stock_yoloe
from tests.support.videos import write_video
from yoloe_cache import CachedYOLOE
from yoloe_cache.bundled import PICTURE

NAMES = ["red circle", "blue square", "green triangle"]
TRACKERS = ultralytics.ASSETS.with_name("cfg") / "trackers"


def ids(result):
    return {result.names[int(box.cls)]: int(box.id) for box in result.boxes}


@pytest.mark.slow
@pytest.mark.parametrize("tracker", sorted(file.name for file in TRACKERS.glob("*.yaml")))
def test_classes_change_inside_a_stream_and_remaining_tracks_keep_their_ids(shapes, tracker):
    shapes.set_classes(NAMES)
    stream = shapes.track(write_video("drift.avi", 14), stream=True, tracker=tracker, conf=0.5)
    before = ids([next(stream) for _ in range(4)][-1])
    shapes.set_classes(["green triangle", "red circle"])
    assert shapes.predict(PICTURE, prompts=["yellow circle"])[0].boxes.id is None
    assert ids(next(stream)) == {name: before[name] for name in ("green triangle", "red circle")}
    shapes.set_classes(NAMES[::-1])
    after = ids(list(stream)[-1])
    assert after.pop("blue square") not in before.values()
    assert after == {name: before[name] for name in ("green triangle", "red circle")}


def test_persisted_tracks_outlive_other_calls(shapes):
    image = cv2.imread(str(PICTURE))
    before = ids(shapes.track(image, persist=True, prompts=NAMES, conf=0.5)[0])
    stream = shapes.predict(image, prompts=NAMES, stream=True)
    assert ids(shapes.track(image, persist=True, prompts=NAMES[:0:-1], conf=0.5)[0]).items() < before.items()
    assert len(next(stream)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["yoloe-11n-seg.yaml", "yoloe-11n.yaml"])
def test_tracks_equal_stocks(checkpoint, name):
    torch.manual_seed(0)
    # Seeded scores are low.
    lenient = {"track_high_thresh": 0.15, "new_track_thresh": 0.15}
    YAML.save("tracker.yaml", YAML.load(TRACKERS / "tracktrack.yaml") | lenient)
    video, embeddings, tracks = write_video("drift.avi", 4), torch.randn(1, 3, 512), []
    for model in (CachedYOLOE(name), stock_yoloe(name)):
        model.load(checkpoint).set_classes(NAMES, embeddings)
        tracks.append([result.boxes for result in model.track(video, tracker="tracker.yaml", max_det=30)])
    assert tracks[1][-1].is_track
    for ours, stock in zip(*tracks, strict=True):
        torch.testing.assert_close(ours.data, stock.data, atol=1e-2, rtol=0)


def test_re_identification_gets_each_boxs_appearance(shapes):
    YAML.save("reid.yaml", YAML.load(TRACKERS / "botsort.yaml") | {"with_reid": True, "model": "auto"})
    results = shapes.track(write_video("drift.avi", 3), tracker="reid.yaml", prompts=NAMES, conf=0.5)
    assert ids(results[0]) == ids(results[-1])
    assert [track.smooth_feat.any() for track in shapes.predictor.trackers[0].tracked_stracks] == [True] * 3
