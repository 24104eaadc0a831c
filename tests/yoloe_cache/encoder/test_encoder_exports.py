"""An export's encoder shares the original's cached vectors, and can't put others in their place."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.processes import run_python
from tests.support.seeded import NAMES, write_encoder
from yoloe_cache import bundled, weights
from yoloe_cache.encoder import exported
from yoloe_cache.encoder.vectors import TextVectors

DEFAULT, FILE = "mobileclip:blt", Path("mobileclip_blt.ts")
LACKS_PALLET = "doesn't have 'pallet', .*--with-encoder.*NPZ"


@pytest.fixture(autouse=True)
def no_download(monkeypatch):
    monkeypatch.delattr(weights, "download")


@pytest.fixture
def encoders(built_once):
    def build(folder):
        for seed in 0, 1:
            write_encoder(folder / f"{seed}.ts", seed=seed)

    folder = built_once("two-encoders", build)
    return folder / "0.ts", folder / "1.ts"


def export(with_weights, encoder=None, default=DEFAULT):
    TextVectors(encoder, None, None).export_encoder(default, Path("out"), with_weights)


def original(names, encoder=None, cache=None):
    return TextVectors(encoder, cache, None).of(names, DEFAULT, 512, "cpu")


def from_export(names):
    vectors = TextVectors(None, None, None)
    vectors.use_export(Path("out"))
    return vectors.of(names, DEFAULT, 512, "onnx")


@pytest.mark.slow
def test_with_weights_it_needs_nothing_else_and_fills_the_originals_entries(encoders, passes):
    names = [*NAMES, "y " * 76]
    export(True, encoders[0])
    shutil.rmtree(weights.weights_folder())
    code = """
        import pathlib, sys, warnings
        sys.modules.update(dict.fromkeys(["torch", "ultralytics", "open_clip", "onnx"]))
        from yoloe_cache.encoder.vectors import TextVectors
        vectors = TextVectors(None, None, None)
        vectors.use_export(pathlib.Path("out"))
        with warnings.catch_warnings(record=True) as caught:
            vectors.of(sys.argv[1:], "mobileclip:blt", 512, "onnx")
        print(caught[0].message)
    """
    assert "too long" in run_python(code, *names)
    passes.clear()
    with pytest.warns(UserWarning, match="too long"):
        shared = original(names, encoders[0])
        assert passes == []
        np.testing.assert_allclose(shared, original(names, encoders[0], "memory://"), atol=1e-5)


@pytest.mark.parametrize("name", [exported.RECORD, *exported.FILES])
@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:-2])])
def test_a_damaged_file_is_refused(name, damage):
    export(True, bundled.ENCODER)
    damage(Path("out", name))
    with pytest.raises(ValueError, match=f"{Path(name).name} is missing, damaged or edited"):
        from_export(NAMES)


def test_other_weights_are_refused_even_after_opening(encoders):
    export(True, encoders[0])
    vectors = TextVectors(None, None, None)
    vectors.use_export(Path("out"))
    shutil.copy(bundled.ENCODER, Path("out", exported.WEIGHTS))
    with pytest.raises(ValueError, match="edited"):
        vectors.of(NAMES, DEFAULT, 512, "onnx")
    assert vectors.cache.keys() == []


@pytest.mark.parametrize(
    ("edit", "cause"),
    [({"digest": "0" * 64}, "edited"), ({"files": {}}, "edited"), ({"format": 2}, "Upgrade")],
)
def test_an_edited_record_is_refused(edit, cause):
    export(True, bundled.ENCODER)
    record = Path("out", exported.RECORD)
    record.write_text(json.dumps(json.loads(record.read_text()) | edit))
    with pytest.raises(ValueError, match=cause):
        from_export(NAMES)


def test_without_weights_cached_names_work_whatever_else_the_cache_has_seen(encoders):
    shutil.copy(encoders[0], FILE)
    export(False)
    expected = original(NAMES)
    shutil.copy(encoders[1], FILE)
    original([*NAMES, "pallet"])
    shutil.rmtree(weights.weights_folder())
    np.testing.assert_array_equal(from_export(NAMES), expected)
    with pytest.raises(FileNotFoundError, match=LACKS_PALLET):
        from_export([*NAMES, "pallet"])


def test_without_weights_the_same_encoder_is_used_if_it_is_here(encoders, monkeypatch):
    export(False, encoders[0])
    shutil.copy(encoders[0], FILE)
    from_file = from_export(["bus"])
    FILE.unlink()
    vectors = np.concatenate([from_file, from_export(["van"])])  # The second is from the converted copy.
    np.testing.assert_allclose(vectors, original(["bus", "van"], encoders[0], "memory://"), atol=1e-5)
    monkeypatch.setitem(sys.modules, "open_clip", None)
    assert len(from_export(["bus"])) == 1
    with pytest.raises(FileNotFoundError, match=LACKS_PALLET):
        from_export(["pallet"])


@pytest.mark.parametrize("default", [DEFAULT, "unheard:of"])
def test_exporting_needs_no_encoder(encoders, default):
    export(False, default=default)
    with pytest.raises(FileNotFoundError, match=LACKS_PALLET):
        from_export(["pallet"])
    shutil.copy(encoders[0], FILE)
    np.testing.assert_allclose(from_export(NAMES), original(NAMES, cache="memory://"), atol=1e-5)


def test_an_encoder_that_does_not_convert_cannot_be_exported():
    with pytest.warns(UserWarning, match="as it is"), pytest.raises(ValueError, match="only on torch"):
        export(True, write_encoder("other.ts", causal=False))
    assert not Path("out").exists()
