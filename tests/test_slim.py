"""The slim install is the full one less torch. `.ci/ship` tries a real one; here imports are blocked."""

import json
import re
import tomllib

import pytest

from tests.support.processes import ROOT, run_python
from yoloe_cache.bundled import PICTURE
from yoloe_cache.export.writing import export

FULL, SLIM = (tomllib.loads((ROOT / folder / "pyproject.toml").read_text()) for folder in (".", "slim"))
LEFT_OUT = {
    "av",
    "huggingface-hub",
    "imagecodecs",
    "lap",
    "matplotlib",
    "onnx",
    "open-clip-torch",
    "torch",
    "torchvision",
    "transformers",
    "ultralytics",
}
REMEDY = "Install yoloe-cache itself"
OUTPUTS = {
    "images": "images",
    "yolo": "yolo",
    "yolo-seg": "yolo-seg",
    "coco": "coco.json",
    "csv": "detections.csv",
    "html": "index.html",
}


def run_slim(code, *arguments):
    modules = [name.removesuffix("-torch").replace("-", "_") for name in LEFT_OUT]
    return run_python(f"import sys; sys.modules.update(dict.fromkeys({modules}))\n{code}", *arguments)


def run_commands(*commands):
    """Each one's exit status and output. A command is a package and its arguments."""
    code = """
import importlib, json
from click.testing import CliRunner
for package, *arguments in json.loads(sys.argv[1]):
    main = importlib.import_module(f"{package}.cli").main
    done = CliRunner().invoke(main, arguments, catch_exceptions=False)
    print(json.dumps([done.exit_code, done.output]))
"""
    return [json.loads(line) for line in run_slim(code, json.dumps(commands)).splitlines()]


def test_dependencies_are_the_full_installs_less_those_for_torch():
    kept = [one for one in FULL["project"]["dependencies"] if re.match(r"[\w-]+", one)[0] not in LEFT_OUT]
    expected = [one.replace("opencv-python", "opencv-python-headless") for one in kept]
    assert SLIM["project"]["dependencies"] == expected
    video = [one for one in FULL["project"]["dependencies"] if one.startswith("av>")]
    tiff = [one for one in FULL["project"]["dependencies"] if one.startswith("imagecodecs>")]
    plots = [one for one in FULL["project"]["dependencies"] if one.startswith("matplotlib>")]
    extras = FULL["project"]["optional-dependencies"] | {"plots": plots, "tiff": tiff, "video": video}
    assert SLIM["project"]["optional-dependencies"] == {
        name: extras[name] for name in extras.keys() - {"semantic", "test", "dev"}
    }


def test_it_builds_the_same_packages():
    for field in ("version", "license", "requires-python", "scripts"):
        assert SLIM["project"][field] == FULL["project"][field]
    assert SLIM["build-system"] == FULL["build-system"]
    full, slim = (project["tool"]["hatch"]["build"]["targets"]["wheel"] for project in (FULL, SLIM))
    included = {name: name for name in full["packages"]} | full["force-include"]
    assert slim["force-include"] == {f"../{source}": target for source, target in included.items()}


@pytest.mark.slow
def test_an_export_detects_in_every_format_from_new_names_or_an_npz(converting_once, tmp_path):
    export("shapes", "exported", with_encoder=True, cache=tmp_path / "elsewhere")
    export("shapes", "bare", cache=tmp_path / "elsewhere")
    detect = ["yoloe_cache", "detect", str(PICTURE), "--model", "exported"]
    *results, (failure, refusal) = run_commands(
        [*detect, "--classes", "red circle", "--save-dir", "out", *(f"--format={name}" for name in OUTPUTS)],
        ["yoloe_cache", "embed", "--model", "exported", "--classes", "blue square", "--output", "a.npz"],
        [*detect, "--embeddings", "a.npz"],
        ["text_cache", "cache", "stats"],
        [*detect[:-1], "bare", "--classes", "purple square"],
    )
    expected = ["1 red circle", "Saved 1", "1 blue square", "embeddings"]
    for (status, output), text in zip(results, expected, strict=True):
        assert status == 0 and text in output, output
    assert failure == 1 and "--with-encoder" in refusal
    assert all((tmp_path / "out" / place).exists() for place in OUTPUTS.values())


@pytest.mark.slow
def test_what_it_cannot_do_says_which_install_can():
    for status, output in run_commands(
        ["yoloe_cache", "detect", str(PICTURE), "--model", "shapes", "--classes", "circle"],
        ["yoloe_cache", "export", "--model", "shapes", "--output", "exported"],
        ["text_cache", "demo"],
        ["text_cache", "generate", "Hello"],
    ):
        assert status == 1 and REMEDY in output.splitlines()[-1], output
    code = """
import text_cache, yoloe_cache
for package, name in (text_cache, "CachedLM"), (yoloe_cache, "CachedYOLOE"):
    try:
        getattr(package, name)
    except ImportError as error:
        print(error)
"""
    assert run_slim(code).count(REMEDY) == 2


def test_cached_llama_names_its_extra():
    code = """
sys.modules["llama_cpp"] = None
try:
    from text_cache import CachedLlama
except ImportError as error:
    print(error)
"""
    assert 'Install the "llama" extra' in run_slim(code)


@pytest.mark.parametrize("name", [FULL["project"]["name"], SLIM["project"]["name"]])
def test_the_version_is_found_under_either_name(name, monkeypatch):
    from importlib import metadata

    from click.testing import CliRunner

    from text_cache.cli import main as text_main
    from yoloe_cache.cli import main

    def version(asked):
        if asked != name:
            raise metadata.PackageNotFoundError(asked)
        return "7.8.9"

    monkeypatch.setattr(metadata, "version", version)
    for program in (main, text_main):
        assert CliRunner().invoke(program, ["--version"]).output.endswith(", version 7.8.9\n")
