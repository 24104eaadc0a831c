"""`CachedYOLOE` on the bundled model."""

import copy
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import ultralytics
from ultralytics.models.yolo.yoloe import YOLOEPESegTrainer

from cache_core import Budget
from tests.support.detections import assert_same_detections, found
from tests.support.seeded import stock_yoloe
from training.shapes import NAMES, write_dataset
from yoloe_cache import CachedYOLOE, bundled
from yoloe_cache.bundled import PICTURE
from yoloe_cache.weights import weights_folder

TWO = ["red circle", "blue square"]
QUIET = {"plots": False, "verbose": False, "workers": 0}


def test_the_prompted_shapes_are_found_as_in_stock(shapes):
    shapes.set_classes([*TWO, "yellow circle", "red triangle"])
    (result,) = shapes.predict(PICTURE)
    assert found(result) == ["blue square", "red circle", "yellow circle", "yellow circle"]
    stock = stock_yoloe(bundled.CHECKPOINT)
    stock.load_prompt_embeddings(shapes.save_prompt_embeddings("shapes.npz"))
    assert isinstance(shapes, ultralytics.YOLOE)
    assert_same_detections(result, stock.predict(PICTURE)[0])


@pytest.mark.slow
def test_val_scores_fresh_images_through_the_cache(shapes, passes):
    metrics = shapes.val(data=str(write_dataset("data", 40, seed=7)), project=Path.cwd(), **QUIET)
    assert min(metrics.box.map50, metrics.seg.map50) >= 0.9
    shapes.set_classes(NAMES)
    assert passes == [list(NAMES)]


def test_one_pass_over_unseen_names_only(shapes, passes):
    shapes.set_classes(TWO)
    shapes.set_classes(["green circle", *TWO, "red square"])
    CachedYOLOE("shapes").set_classes(["red square", "red circle"])
    assert passes == [TWO, ["green circle", "red square"]]


def test_threads_encode_a_name_once(shapes, passes):
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(shapes.get_text_pe, [TWO] * 8)
    assert all(torch.equal(first, other) for other in others)
    assert passes == [TWO]


@pytest.mark.parametrize("convert", [tuple, np.array, iter])
def test_any_ordered_collection_of_names_works(shapes, convert):
    shapes.set_classes(convert(TWO))
    assert found(shapes.predict(PICTURE)[0]) == sorted(TWO)


def test_given_embeddings_are_copied_and_their_names_may_repeat(shapes):
    embeddings = shapes.get_text_pe(TWO).numpy().astype(np.float64)
    shapes.set_classes(["thing", "thing"], embeddings)
    embeddings[:] = 0
    assert found(shapes.predict(PICTURE)[0]) == ["thing", "thing"]


def test_the_current_names_get_their_text_embeddings_back(shapes):
    shapes.set_classes(TWO, shapes.get_text_pe(TWO[::-1]))
    shapes.set_classes(TWO)
    assert torch.equal(shapes.model.pe, shapes.get_text_pe(TWO))


def test_classes_that_another_wrapper_set_first_reach_the_predictor(shapes):
    shapes.set_classes(TWO)
    shapes.predict(PICTURE)
    CachedYOLOE(shapes).set_classes(["green triangle"])
    shapes.set_classes(["green triangle"])
    assert found(shapes.predict(PICTURE)[0]) == ["green triangle"]
    predictor = shapes.predictor
    shapes.set_classes(["green triangle"])
    assert shapes.predictor is predictor


def test_prompts_of_former_weights_are_not_saved_under_the_new_fingerprint(shapes):
    shapes.set_classes(TWO)
    shapes.load("shapes").save_prompt_embeddings("same.npz")
    shapes.load_state_dict({name: w + 0.1 * ("reprta" in name) for name, w in shapes.state_dict().items()})
    with pytest.raises(ValueError, match="weights have changed"):
        shapes.save_prompt_embeddings("new.npz")
    shapes.set_classes(TWO)
    shapes.save_prompt_embeddings("new.npz")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        (["bus"], TypeError, r"write \['bus'\]"),
        ([None], TypeError, "NoneType"),
        ([{"bus", "car"}], TypeError, "in order"),
        ([[1, 2]], TypeError, "Class 0 is 1"),
        ([[]], ValueError, "empty"),
        ([["bus", ""]], ValueError, "Class 1 has a blank"),
        ([["bus", " \u00a0"]], ValueError, "Class 1 has a blank"),
        ([["bus", "car", "bus"]], ValueError, "Duplicate class names: 'bus'"),
        ([["bus\0"]], ValueError, "NUL"),
        ([["x" * 10_001]], ValueError, "limit is 10,000"),
        ([["n01440764", "bus"]], ValueError, "tench"),
        ([map(str, range(10**12))], ValueError, "100,000"),
        ([["bus"], torch.full((1, 1, 512), torch.nan)], ValueError, "NaN"),
        ([["bus"], torch.zeros(1, 2, 512)], ValueError, r"\(1, 1, 512\)"),
        ([["bus"], [0.5]], TypeError, "not list"),
    ],
)
def test_bad_classes_change_nothing(shapes, arguments, error, cause):
    shapes.set_classes(TWO)
    embeddings, keys = shapes.model.pe, shapes.cache.keys()
    with pytest.raises(error, match=cause):
        shapes.set_classes(*arguments)
    assert (list(shapes.names.values()), shapes.cache.keys()) == (TWO, keys)
    assert shapes.model.pe is embeddings


@pytest.mark.parametrize(
    ("names", "cause"), [(["word " * 80], "too long"), (["bus", "Bus"], "never be detected")]
)
def test_doubtful_names_warn_also_when_cached(names, cause):
    for _ in range(2):
        with pytest.warns(UserWarning, match=cause):
            CachedYOLOE("shapes").set_classes(names)


def test_a_list_beyond_the_budget_warns_and_works():
    model = CachedYOLOE("shapes", budget=Budget(hot=3000, disk=3000))
    with pytest.warns(UserWarning, match="budget"):
        model.set_classes(TWO)
    assert found(model.predict(PICTURE)[0]) == sorted(TWO)


def test_missing_and_foreign_models_are_refused():
    with pytest.raises(FileNotFoundError, match=r"best\.pt does not exist"):
        CachedYOLOE("best.pt")
    with pytest.raises(FileNotFoundError, match=r"yoloe-11s-seg\.pt is not on this machine.*put it in"):
        CachedYOLOE()
    with pytest.raises(ValueError, match="not a YOLOE"):
        CachedYOLOE(ultralytics.YOLO("yolo11n.yaml"))


@pytest.mark.slow
def test_copies_and_saved_checkpoints_stand_alone(shapes):
    shapes.set_classes(TWO)
    shapes.save("saved.pt")
    assert b"cache" not in Path("saved.pt").read_bytes().replace(str(bundled.FOLDER).encode(), b"")
    wrapped = CachedYOLOE(stock_yoloe("saved.pt"))
    for twin in (copy.deepcopy(shapes), pickle.loads(pickle.dumps(shapes)), wrapped):
        assert found(twin.predict(PICTURE)[0]) == sorted(TWO)
        twin.set_classes(["green triangle"])
        assert found(twin.predict(PICTURE)[0]) == ["green triangle"]
    assert found(shapes.predict(PICTURE)[0]) == sorted(TWO)


def assert_fixed(file, cause):
    model = CachedYOLOE(file)
    model.set_classes(list(model.names.values()))
    with pytest.raises(ValueError, match=cause):
        model.set_classes(["green triangle"])
    assert_same_detections(
        model.predict(PICTURE, conf=0.01)[0], stock_yoloe(file).predict(PICTURE, conf=0.01)[0]
    )


@pytest.mark.slow
def test_get_vocab_uses_the_cache_and_makes_a_prompt_free_model(shapes, passes):
    shapes.get_text_pe(TWO)
    vocabulary = shapes.get_vocab(TWO)
    assert passes == [TWO]
    shapes.save("fused.pt")
    assert_fixed("fused.pt", "fused")
    proposer = CachedYOLOE("shapes")
    proposer.get_vocab(TWO[:1])
    proposer.set_vocab(vocabulary, TWO)
    proposer.save("prompt-free.pt")
    assert_fixed("prompt-free.pt", "prompt-free")


@pytest.mark.slow
@pytest.mark.parametrize("trainer", [None, YOLOEPESegTrainer])
def test_training_uses_the_cache_and_renews_the_identity(shapes, passes, trainer):
    shapes.set_classes(TWO)
    before = shapes.save_prompt_embeddings("before.npz")
    data = write_dataset("data", 8, seed=3, names=TWO)
    shapes.train(data=str(data), trainer=trainer, epochs=1, batch=4, project=Path.cwd(), amp=False, **QUIET)
    assert passes == [TWO]
    assert shapes.cache.stats.hits >= 2
    with pytest.raises(ValueError, match="was made with"):
        shapes.load_prompt_embeddings(before)
    if trainer:
        assert_fixed(shapes.trainer.best, "fused")


@pytest.mark.slow
def test_an_export_has_the_classes_built_in(shapes):
    shapes.set_classes(TWO)
    exported = CachedYOLOE(shapes.export(format="torchscript"), task="segment")
    assert Path(exported.model).resolve().parent == Path.cwd()
    assert found(exported.predict(PICTURE)[0]) == sorted(TWO)
    with pytest.raises(ValueError, match="takes no prompts"):
        exported.set_classes(["green triangle"])


@pytest.mark.slow
@pytest.mark.parametrize("is_named_by_path", [False, True])
def test_a_published_model_is_exported_where_stock_puts_it(is_named_by_path):
    weights_folder().mkdir()
    file = shutil.copy(bundled.CHECKPOINT, weights_folder() / "yoloe-11s-seg.pt")
    exported = CachedYOLOE(CachedYOLOE(file if is_named_by_path else file.name)).export(format="torchscript")
    folder = weights_folder() if is_named_by_path else Path()
    assert Path(exported) == folder / "yoloe-11s-seg.torchscript" and Path(exported).is_file()
