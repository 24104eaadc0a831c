import numpy as np
import pytest

from yoloe_cache.detection.selection import Rules
from yoloe_cache.network.backbone import Classifier
from yoloe_cache.search import scan
from yoloe_cache.search.objects import Objects
from yoloe_cache.search.segments import Table
from yoloe_cache.vocabulary.vocabulary import Vocabulary

CHANNELS, LEVELS = 16, 3


def random_objects(random, count):
    """None is on the last level."""
    boxes = np.tile(np.float32([0, 0, 10, 10]), (count, 1))
    codes = random.integers(-127, 128, (count, CHANNELS), np.int8)
    scales = random.uniform(0.001, 0.004, count).astype(np.float32)
    return Objects((20, 20), boxes, random.integers(0, LEVELS - 1, count, np.uint8), codes, scales)


@pytest.mark.parametrize(
    ("names", "conf"),
    [(["a"], 0.5), (["a", "b", "c"], 0.7), (["a", "b", "a"], np.float32([0.9, 0.4]))],
    ids=["one prompt", "several", "a threshold for each label"],
)
def test_a_scan_in_blocks_equals_scoring_each_object_alone(names, conf, monkeypatch):
    monkeypatch.setattr(scan, "ROWS_AT_ONCE", 7)
    random, count = np.random.default_rng(0), len(names)
    frames = [random_objects(random, number % 9) for number in range(60)]
    classifiers = [
        Classifier(random.standard_normal((count, CHANNELS), np.float32), -random.random(count, np.float32))
        for _ in range(LEVELS)
    ]
    vocabulary = Vocabulary(names, np.eye(count, dtype=np.float32), merged=True)
    thresholds = dict(zip(vocabulary.labels, np.broadcast_to(conf, len(vocabulary.labels)), strict=True))

    def score(level, codes, scale):
        logits = classifiers[level].weight @ (codes * float(scale)) + classifiers[level].bias
        best = 1 / (1 + np.exp(-logits.max()))
        return best if best > thresholds[names[logits.argmax()]] else 0

    expected = [max(map(score, one.levels, one.codes, one.scales), default=0) for one in frames]
    assert 10 < np.count_nonzero(expected) < 50
    query = scan.Query(vocabulary, classifiers, Rules(conf, 0.7, 300, True))
    scanned = query.best_scores(Table.of([(None, one) for one in frames], LEVELS))
    np.testing.assert_allclose(scanned, expected, atol=1e-5)
    reported = [query.detections(one).scores.max(initial=0) for one in frames]
    np.testing.assert_allclose(reported, expected, atol=1e-5)
