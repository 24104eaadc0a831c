"""NPZ files: interchangeable with stock, tied to the weights, and refused whole when damaged."""

import io
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.processes import run_python
from tests.support.seeded import stock_yoloe
from yoloe_cache import CachedYOLOE, bundled, load_prompt_embeddings
from yoloe_cache.vocabulary import npz

NAMES = ["red circle", '人, "quoted"', "red circle"]
GOOD = {"embeddings": np.ones((1, 2, 512), np.float32), "names": ["a", "b"], "model": "shapes"}


@pytest.fixture
def saved(shapes):
    shapes.set_classes(NAMES, shapes.get_text_pe(["red circle", "blue square", "red circle"]))
    return shapes.save_prompt_embeddings("new folder/UP.NPZ")


def test_files_go_to_stock_and_back(shapes, saved):
    assert list(saved.parent.iterdir()) == [Path("new folder/UP.NPZ")]
    stock = stock_yoloe(bundled.CHECKPOINT)
    stock.load_prompt_embeddings(saved)
    ours = CachedYOLOE("shapes")
    ours.load_prompt_embeddings(stock.save_prompt_embeddings("stock.npz"))
    assert list(ours.names.values()) == NAMES
    assert torch.equal(ours.model.pe, shapes.model.pe)


def test_reading_needs_only_numpy(saved):
    code = """
        import sys
        before = set(sys.modules)
        from yoloe_cache import load_prompt_embeddings
        saved = load_prompt_embeddings(sys.argv[1])
        imported = {name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names
        print(len(saved.names), saved.embeddings.shape, saved.model, sorted(imported))
    """
    assert run_python(code, saved) == "3 (1, 3, 512) shapes ['numpy', 'yoloe_cache']\n"


def test_renamed_weights_are_accepted_unless_the_file_is_stocks(saved):
    renamed = CachedYOLOE(shutil.copy(bundled.CHECKPOINT, "renamed.pt"))
    renamed.load_prompt_embeddings(saved)
    assert list(renamed.names.values()) == NAMES
    np.savez("stock.npz", **GOOD)
    with pytest.raises(ValueError, match="made with 'shapes'"):
        renamed.load_prompt_embeddings("stock.npz")


@pytest.mark.slow
@pytest.mark.parametrize("part", ["reprta", "proto"])
def test_other_weights_of_the_same_name_are_refused(saved, part):
    other = stock_yoloe(bundled.CHECKPOINT)
    next(getattr(other.model.model[-1], part).parameters()).data += 0.1
    other.save("shapes-seg.pt")
    for model in (CachedYOLOE("shapes-seg.pt"), CachedYOLOE("shapes").load("shapes-seg.pt")):
        with pytest.raises(ValueError, match="other weights of the same name"):
            model.load_prompt_embeddings(saved)


def test_fusing_and_casting_keep_the_identity(saved):
    model = CachedYOLOE("shapes").fuse().half()
    model.load_prompt_embeddings(saved)
    again = load_prompt_embeddings(model.save_prompt_embeddings("again.npz"))
    assert again.fingerprint == load_prompt_embeddings(saved).fingerprint


def test_a_reader_never_sees_half_a_file(shapes, saved):
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [shapes.save_prompt_embeddings(saved) for _ in range(100)])
        while not writing.done():
            assert load_prompt_embeddings(saved).names == NAMES
        writing.result()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"extra": 1}, "exactly the arrays"),
        ({"names": np.array(["a", None])}, "allow_pickle"),
        ({"names": [1, 2]}, "list of strings"),
        ({"names": ["a"]}, r"shape \(1, 1, dimensions\)"),
        ({"names": ["a"] * 100_001}, "100,000"),
        ({"model": ["shapes"]}, "one string"),
        ({"embeddings": np.ones((1, 2, 512))}, "float64"),
        ({"embeddings": np.full((1, 2, 512), np.nan, np.float32)}, "NaN"),
        ({"embeddings": np.ones((1, 2, 64), np.float32)}, r"\(1, 2, 512\)"),
    ],
)
def test_a_foreign_file_changes_nothing(shapes, saved, change, cause):
    np.savez("foreign.npz", **GOOD | change)
    with pytest.raises(ValueError, match=cause):
        shapes.load_prompt_embeddings("foreign.npz")
    assert list(shapes.names.values()) == NAMES


@pytest.mark.slow
def test_any_damage_is_an_error_or_harmless(saved):
    good, data = load_prompt_embeddings(saved), saved.read_bytes()
    flips = [data[:at] + bytes([data[at] ^ 0x20]) + data[at + 1 :] for at in range(0, len(data), 7)]
    for damaged in [*flips, *(data[:end] for end in range(0, len(data), 41))]:
        saved.write_bytes(damaged)
        try:
            read = load_prompt_embeddings(saved)
        except ValueError as error:
            assert str(saved) in str(error)
        else:
            assert (read.names, read.embeddings.tobytes()) == (good.names, good.embeddings.tobytes())


def test_sizes_are_refused_before_unpacking(shapes, saved, monkeypatch):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**14,)})
    with zipfile.ZipFile("boastful.npz", "w") as archive:
        for name in npz.ARRAYS:
            archive.writestr(f"{name}.npy", header.getvalue())
    with pytest.raises(ValueError, match="boastful"):
        load_prompt_embeddings("boastful.npz")
    monkeypatch.setattr(npz, "MAX_UNPACKED_BYTES", 5000)
    for use in (load_prompt_embeddings, shapes.save_prompt_embeddings):
        with pytest.raises(ValueError, match="limit of 5,000"):
            use(saved)


def test_a_later_format_is_named(saved):
    with zipfile.ZipFile(saved, "a") as archive:
        archive.comment = b'yoloe-cache {"version": 2}'
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        load_prompt_embeddings(saved)


def test_saving_needs_classes_and_the_suffix(shapes):
    with pytest.raises(ValueError, match="set_classes first"):
        shapes.save_prompt_embeddings("names.npz")
    shapes.set_classes(["a"])
    with pytest.raises(ValueError, match=r"end in \.npz"):
        shapes.save_prompt_embeddings("names.txt")
