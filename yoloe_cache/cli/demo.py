"""`demo`: the toy model, cold, warm and from an NPZ file, each in a process of its own."""

import json
import shlex
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import click

from cache_core.console import ModelCommand, print_result
from cache_core.installs import needing_full_install
from yoloe_cache import bundled

CLASSES = "red circle,blue square,green triangle"


@click.command(cls=ModelCommand)
@click.option(
    "--save-dir",
    default="runs/demo",
    show_default=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="Where the picture goes.",
)
def demo(save_dir: Path) -> None:
    """Find shapes with the bundled toy model. Downloads nothing, and uses a temporary cache."""
    with needing_full_install("The demo"):
        if not find_spec("ultralytics"):  # Importing it here would take seconds.
            raise ModuleNotFoundError(name="ultralytics")
    print_result(f"Asking the toy 'shapes' model for: {CLASSES.replace(',', ', ')}\n")
    with tempfile.TemporaryDirectory() as folder:
        model, saved = ("--model", bundled.MODEL_NAME, "--cache", folder), str(Path(folder, "shapes.npz"))
        detect = ("detect", str(bundled.PICTURE), "--json", *model)
        _show("Cold", *detect, "--classes", CLASSES)
        _show("Warm, in a new process", *detect, "--classes", CLASSES)
        _run("embed", *model, "--classes", CLASSES, "--output", saved)
        _show("From an NPZ file", *detect, "--embeddings", saved, f"--save-dir={save_dir}")
    print_result(f"Saved {save_dir / 'images' / bundled.PICTURE.name}")
    print_result("The toy's text encoder is tiny. With a real model, the cold run is seconds slower.")


def _show(title: str, *arguments: str) -> None:
    start = time.perf_counter()
    done = _run(*arguments)
    print_result(f"{title} ({time.perf_counter() - start:.1f} s in all)\n  {done.stderr.splitlines()[-1]}")
    found = json.loads(done.stdout)["detections"]
    print_result("  Found " + ", ".join(f"{one['name']} {one['confidence']:.2f}" for one in found) + "\n")


def _run(*arguments: str) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(
        [sys.executable, "-P", "-m", "yoloe_cache.cli", *arguments], capture_output=True, text=True
    )
    if done.returncode:
        raise click.ClickException(f"{shlex.join(arguments)} failed: {done.stderr.strip()}")
    return done
