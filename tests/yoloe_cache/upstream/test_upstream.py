"""What `yoloe_cache.upstream` assumes of Ultralytics. The other tests exercise the rest of it."""

import ast
import inspect
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from ultralytics import utils
from ultralytics.models.yolo.yoloe import YOLOESegTrainerFromScratch, YOLOEVPTrainer

from tests.support.processes import run_python
from tests.support.seeded import CHECKPOINTS, stock_yoloe, write_encoder
from yoloe_cache import weights
from yoloe_cache.upstream import assets, hooks


def test_our_get_text_pe_has_stocks_arguments():
    def arguments(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert arguments(hooks._get_text_pe) == arguments(hooks._stock_get_text_pe)
    assert arguments(hooks._generate_text_embeddings) == arguments(hooks._stock_generate_text_embeddings)


@pytest.mark.parametrize("kind", [YOLOESegTrainerFromScratch, YOLOEVPTrainer])
def test_trainers_dont_reuse_another_encoders_vectors(shapes, tmp_path, kind):
    trainer = kind.__new__(kind)
    trainer.model, trainer.device = shapes.model, "cpu"
    for vectors in torch.rand(2, 1, 512):
        with hooks.embedding_with(lambda network, names, vectors=vectors: vectors.numpy()):
            assert torch.equal(trainer.generate_text_embeddings(["bus"], 80, tmp_path)["bus"], vectors[0])


def test_the_hook_leaves_other_threads_to_stock(checkpoint):
    write_encoder("mobileclip_blt.ts")
    stock = stock_yoloe(checkpoint)
    expected = stock.get_text_pe(["bus"])
    with (
        hooks.embedding_with(lambda network, names: torch.ones(1, 512).numpy()),
        ThreadPoolExecutor(1) as pool,
    ):
        assert torch.equal(stock.model.get_text_pe(["bus"], without_reprta=True), torch.ones(1, 1, 512))
        assert torch.equal(pool.submit(stock.get_text_pe, ["bus"]).result(), expected)


def test_published_files_and_their_address():
    assert all(map(assets.is_published_checkpoint, CHECKPOINTS))
    assert assets.release_url().startswith("https://github.com/ultralytics/assets/releases/download/v8.")


def test_we_read_ultralytics_settings_as_it_does(monkeypatch):
    assert weights.ultralytics_weights_folder() == Path(utils.SETTINGS["weights_dir"]).absolute()
    monkeypatch.setenv("YOLO_CONFIG_DIR", "config")
    utils.SettingsManager(utils.get_user_config_dir() / "settings.json").update(weights_dir="/elsewhere")
    assert weights.ultralytics_weights_folder() == Path("/elsewhere")
    for value in ("1", "True ", "on", "false", "0", ""):
        monkeypatch.setenv("YOLO_OFFLINE", value)
        assert weights.is_offline() == utils.env_bool("YOLO_OFFLINE")


@pytest.mark.slow
def test_importing_leaves_threads_alone_and_turns_installs_off():
    environment = {k: v for k, v in os.environ.items() if k not in ("OMP_NUM_THREADS", "YOLO_AUTOINSTALL")}
    code = """
        import os, torch
        from yoloe_cache import CachedYOLOE
        from ultralytics.utils import checks
        print(torch.get_num_threads(), os.environ.get("OMP_NUM_THREADS"), checks.AUTOINSTALL)
    """
    threads = run_python("import torch; print(torch.get_num_threads())", env=environment).strip()
    assert run_python(code, env=environment).split()[-3:] == [threads, "None", "False"]


def test_outside_upstream_only_documented_names_are_imported():
    documented = {
        "ultralytics.engine.results.Results",
        "ultralytics.models.yolo.detect.DetectionPredictor",
        "ultralytics.models.yolo.segment.SegmentationPredictor",
    }
    package, imported = Path(weights.__file__).parents[1], set()
    for file in set(package.rglob("*.py")) - set(package.glob("upstream/*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported |= {prefix + alias.name for alias in node.names}
    assert {name for name in imported if name.partition(".")[0] == "ultralytics"} == documented
