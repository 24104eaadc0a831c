"""Entries follow the encoder's content: not its name, its place or the checkpoint."""

import hashlib
import http.server
import os
import shutil
import threading
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.support.processes import run_python
from tests.support.seeded import NAMES, write_checkpoint, write_encoder
from yoloe_cache import CachedYOLOE, weights
from yoloe_cache.upstream import assets
from yoloe_cache.weights import weights_folder

FILE = "mobileclip_blt.ts"


def embed(checkpoint, names=NAMES, **options):
    return CachedYOLOE(checkpoint, **options).get_text_pe(names)


@pytest.fixture
def release(tmp_path, monkeypatch):
    """A folder that stands in for Ultralytics' release, served on loopback."""
    folder = tmp_path / "release"
    folder.mkdir()
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(assets, "release_url", lambda: f"http://127.0.0.1:{server.server_port}")
        monkeypatch.delenv("YOLO_OFFLINE")
        yield folder
        server.shutdown()


@pytest.mark.slow
def test_entries_serve_every_checkpoint_of_an_encoder(checkpoint, passes):
    write_encoder(FILE)
    other = write_checkpoint("yoloe-v8n.pt", seed=1, calibrated=False)
    assert not torch.allclose(embed(checkpoint), embed(other))
    assert passes == [NAMES]
    assert torch.equal(embed(other), embed(other, cache="memory://"))


@pytest.mark.slow
def test_a_copied_cache_works_with_no_encoder_and_no_open_clip(checkpoint):
    file = write_encoder(FILE)
    torch.save(embed(checkpoint, cache="here"), "expected.pt")
    shutil.copytree("here", "there")
    shutil.rmtree(weights_folder())
    file.unlink()
    code = f"""
        import sys, torch, yoloe_cache
        torch.set_num_threads({torch.get_num_threads()})  # The last bit of a product depends on it.
        model = yoloe_cache.CachedYOLOE(sys.argv[1], cache="there")
        model.set_classes(sys.argv[2:])
        assert torch.equal(model.model.pe, torch.load("expected.pt"))
        assert not {{"open_clip", "ftfy", "clip", "ultralytics.nn.text_model"}} & set(sys.modules)
    """
    run_python(code, checkpoint, *NAMES)
    with pytest.raises(
        FileNotFoundError, match=f"doesn't have 'pallet'.*{FILE}.*put it in {weights_folder()}"
    ):
        embed(checkpoint, ["bus", "pallet"], cache="there")


def test_the_converted_copy_stands_in_for_a_deleted_file(checkpoint):
    file = write_encoder(FILE)
    embed(checkpoint)
    expected = embed(checkpoint, ["pallet"], cache="memory://")
    file.unlink()
    assert torch.equal(embed(checkpoint, ["pallet"]), expected)


@pytest.mark.slow
def test_other_weights_under_the_same_name_never_get_the_entries(checkpoint):
    file = write_encoder(FILE)
    model, before = CachedYOLOE(checkpoint), file.stat()
    first, digests = model.get_text_pe(NAMES), [hashlib.sha256(file.read_bytes()).hexdigest()]
    write_encoder(FILE, seed=1)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    digests.append(hashlib.sha256(file.read_bytes()).hexdigest())
    assert not torch.allclose(model.get_text_pe(NAMES), first)
    assert torch.equal(model.get_text_pe(NAMES), embed(checkpoint, cache="memory://"))
    file.unlink()
    with pytest.raises(ValueError, match=", ".join(sorted(digests))):
        embed(checkpoint)


def test_neither_an_explicit_nor_a_damaged_encoder_is_recorded(checkpoint):
    embed(checkpoint, encoder=write_encoder(f"elsewhere/{FILE}"))
    Path(FILE).write_text("cut short")
    with pytest.raises(ValueError, match="damaged"):
        embed(checkpoint)
    Path(FILE).unlink()
    with pytest.raises(FileNotFoundError, match="YOLO_OFFLINE"):
        embed(checkpoint)


@pytest.mark.slow
def test_the_file_is_looked_for_where_ultralytics_looks_first(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "ultralytics_weights_folder", lambda: tmp_path / "ultralytics")
    for seed, folder in enumerate([weights_folder(), checkpoint.parent, tmp_path / "ultralytics", tmp_path]):
        file = write_encoder(folder / FILE, seed=seed)
        assert torch.equal(embed(checkpoint), embed(checkpoint, encoder=file, cache="memory://"))


def test_missing_files_are_downloaded_once(checkpoint, release, capsys):
    write_encoder(release / FILE)
    shutil.copy(checkpoint, release / "yoloe-11s-seg.pt")
    first = CachedYOLOE().get_text_pe(NAMES)
    assert f"Downloading {FILE}" in capsys.readouterr().err
    shutil.rmtree(release)
    assert torch.equal(CachedYOLOE("yoloe-11s-seg", cache="memory://").get_text_pe(NAMES), first)
    assert not list(Path().glob("*.ts"))


def test_a_download_that_differs_from_the_record_decides(checkpoint, release):
    file = write_encoder(FILE)
    embed(checkpoint)
    file.unlink()
    shutil.rmtree(weights_folder())
    expected = embed(
        checkpoint, ["bus", "new"], encoder=write_encoder(release / FILE, seed=1), cache="memory://"
    )
    assert torch.equal(embed(checkpoint, ["bus", "new"]), expected)


def test_a_failed_download_says_what_to_do_and_leaves_no_file(checkpoint, release):
    with pytest.raises(FileNotFoundError, match=f"HTTP 404.*put it in {weights_folder()}"):
        embed(checkpoint)
    assert [file for file in weights_folder().iterdir() if file.suffix != ".lock"] == []
