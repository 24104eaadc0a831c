import numpy as np
import onnx
import pytest

from yoloe_cache.detection.selection import Rules, logit_floor
from yoloe_cache.network.backbone import Classifier, sigmoid
from yoloe_cache.search import scan, screen, tables
from yoloe_cache.search.objects import Objects
from yoloe_cache.search.tables import RowLevel, Table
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
    scanned = query.best_scores(Table.of([(None, one) for one in frames], LEVELS).in_blocks())
    np.testing.assert_allclose(scanned, expected, atol=1e-5)
    reported = [query.detections(one).scores.max(initial=0) for one in frames]
    np.testing.assert_allclose(reported, expected, atol=1e-5)


def level_of(codes, scales):
    """Each object is a frame."""
    count = len(codes)
    return RowLevel(
        np.int8(codes), np.float32(scales), np.arange(count, dtype=np.uint32), np.zeros((count, 4), np.uint16)
    )


def adversaries(random, weight):
    """Codes that follow each prompt's signs, which saturate 16 bits, and those of its rounding errors."""
    steps = np.abs(weight).max(1, keepdims=True).clip(1e-30) / screen.STEPS
    errors = weight - np.rint(weight / steps) * steps
    signs = np.sign(np.vstack([weight, errors, np.ones_like(weight[:1]), np.zeros_like(weight[:1])]))
    aligned = np.rint(errors / np.abs(errors).max(1, keepdims=True).clip(1e-36) * 127)
    noise = random.integers(-127, 128, (600, weight.shape[1]))
    return np.vstack([127 * signs, -127 * signs, aligned, noise, noise[:50]])


@pytest.mark.parametrize(("prompts", "channels"), [(1, 128), (2, 7), (10, 384), (40, 128)])
@pytest.mark.parametrize("kind", ["normal", "largest", "whole steps", "one channel", "zero", "uneven"])
def test_every_object_passes_a_floor_at_its_own_logit(kind, prompts, channels, monkeypatch):
    random = np.random.default_rng(prompts)
    weight, bias = random.standard_normal((prompts, channels)), random.normal(-5, 5, prompts)
    if kind == "largest":
        weight = np.ones_like(weight) * random.choice([1, -1], (prompts, 1))
    elif kind == "whole steps":  # Only float32's own rounding is left.
        weight, bias = np.rint(weight / np.abs(weight).max(1, keepdims=True) * screen.STEPS) * 0.37, 0 * bias
    elif kind == "one channel":
        weight[:, 0] = 200
    elif kind == "zero":
        weight[0] = 0
    elif kind == "uneven":
        weight *= 10 ** random.uniform(-8, 8, (prompts, 1))
    classifier = Classifier(np.float32(weight), np.float32(bias))
    codes = adversaries(random, classifier.weight)
    codes = random.permutation(codes[:-600])[:30]
    level = level_of(codes, 10 ** random.uniform(-5, 1, len(codes)))
    monkeypatch.setattr(tables, "BLOCK_OBJECTS", 1)  # Then each has the narrowest margin.
    blocks, ours = level.in_blocks(), screen.Screen(classifier)
    for row, logit in enumerate(scan.logits_of(level.codes, level.scales, classifier).max(1).tolist()):
        assert ours.passes(blocks, logit)[row]


def test_the_shipped_graph_is_its_source():
    assert onnx.load(screen.GRAPH).graph == onnx.parser.parse_model(screen.SOURCE).graph


def query_of(classifier, conf):
    count = len(classifier.bias)
    vocabulary = Vocabulary(list(map(str, range(count))), np.eye(count, dtype=np.float32))
    return scan.Query(vocabulary, [classifier], Rules(conf, 0.7, 300, True))


@pytest.mark.parametrize("prompts", [1, 3, 300])
@pytest.mark.parametrize("scale", [1e-7, 1e-3, 0.1], ids=["nearly equal", "ordinary", "scores of 0 and 1"])
def test_screened_scores_are_float32s_to_the_bit_at_any_threshold(prompts, scale):
    random = np.random.default_rng(prompts)
    classifier = Classifier(random.standard_normal((prompts, 128), np.float32), -np.ones(prompts, np.float32))
    codes = adversaries(random, classifier.weight)
    level = level_of(codes, np.full(len(codes), scale))
    table = Table(np.zeros((len(codes), 3), np.int64), [level]).in_blocks()
    scores = sigmoid(logits := scan.logits_of(level.codes, level.scales, classifier).max(1))
    marks = np.sort(scores)[[0, 5, len(scores) // 2, -20, -2, -1]]
    for mark in map(float, [0, 1e-38, 1e-9, 1, *marks, *np.nextafter(marks, np.float32(0))]):
        above = query_of(classifier, mark).best_scores(table)
        np.testing.assert_array_equal(
            above, scores * (scores > np.float64(mark)) * (logits > logit_floor(mark))
        )
        at_least = query_of(classifier, 0.0).best_scores(table, mark)
        np.testing.assert_array_equal(at_least, scores * (scores >= mark))


@pytest.fixture
def scored_rows(monkeypatch):
    counts, logits_of = [], scan.logits_of
    monkeypatch.setattr(scan, "logits_of", lambda *given: counts.append(len(given[0])) or logits_of(*given))
    return counts


def test_few_objects_need_float32_if_few_are_wanted(scored_rows):
    random = np.random.default_rng(0)
    query = query_of(Classifier(random.standard_normal((1, 128), np.float32), np.float32([0])), 1e-9)
    level = level_of(random.integers(-127, 128, (5000, 128)), np.full(5000, 1e-3))
    table = Table(np.zeros((5000, 3), np.int64), [level]).in_blocks()
    least = float(np.sort(query.best_scores(table))[-20])
    scored_rows.clear()
    assert np.count_nonzero(query.best_scores(table, least)) == 20 <= sum(scored_rows) < 200
