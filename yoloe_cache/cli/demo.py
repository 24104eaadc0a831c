"""`demo`: one picture, cold, warm and from an NPZ file, each in a process of its own."""

import json
import shlex
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import click

from cache_core.console import ModelCommand, print_result, printable
from cache_core.installs import needing_full_install
from yoloe_cache import bundled
from yoloe_cache.cli.detector import CHECKPOINT_HELP

SHAPES = "red circle,blue square,green triangle"
IN_THE_PHOTO, ALSO_IN_THE_PHOTO = "bus,man,shoe", "wheel,balcony,sunglasses"


@click.command(cls=ModelCommand)
@click.option("--model", default=bundled.MODEL_NAME, show_default=True, help=CHECKPOINT_HELP)
@click.option(
    "--save-dir",
    default="runs/demo",
    show_default=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="Where the picture goes.",
)
def demo(model: str, save_dir: Path) -> None:
    """Show a temporary cache at work: on shapes with the bundled toy, or on a photo with a real model."""
    with needing_full_install("The demo"):
        ultralytics = find_spec("ultralytics")  # Importing it here would take seconds.
        if not ultralytics or not ultralytics.origin:
            raise ModuleNotFoundError(name="ultralytics")
    is_toy, photo = model == bundled.MODEL_NAME, Path(ultralytics.origin).with_name("assets") / "bus.jpg"
    picture, classes = (bundled.PICTURE, SHAPES) if is_toy else (photo, IN_THE_PHOTO)
    if not is_toy:
        from yoloe_cache.network.identity import ModelIdentity

        ModelIdentity(model, cache="memory://")  # It downloads the model here, where its progress shows.
    who = "the toy 'shapes' model" if is_toy else printable(model)
    print_result(f"Asking {who} for: {classes.replace(',', ', ')}\n")
    with tempfile.TemporaryDirectory() as folder:
        options, saved = (f"--model={model}", "--cache", folder), str(Path(folder, "classes.npz"))
        detect = ("detect", str(picture), "--json", *options, *([] if is_toy else ["--cache-images"]))
        _show("Cold", *detect, "--classes", classes)
        _show("Warm, in a new process", *detect, "--classes", classes)
        if not is_toy:
            _show("Other classes, on the photo's cached features", *detect, "--classes", ALSO_IN_THE_PHOTO)
            classes += f",{ALSO_IN_THE_PHOTO}"
        _run("embed", *options, "--classes", classes, "--output", saved)
        _show("From an NPZ file", *detect, "--embeddings", saved, f"--save-dir={save_dir}")
    print_result(f"Saved {save_dir / 'images' / picture.name}")
    if is_toy:
        print_result("This model is a toy. For a real photo, add --model google/owlvit-base-patch32.")


def _show(title: str, *arguments: str) -> None:
    start = time.perf_counter()
    done = _run(*arguments)
    print_result(f"{title} ({time.perf_counter() - start:.1f} s in all)\n  {done.stderr.splitlines()[-1]}")
    found = json.loads(done.stdout)["detections"]
    print_result(
        "  Found "
        + ", ".join(f"{detection['name']} {detection['confidence']:.2f}" for detection in found)
        + "\n"
    )


def _run(*arguments: str) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(
        [sys.executable, "-P", "-m", "yoloe_cache.cli", *arguments], capture_output=True, text=True
    )
    if done.returncode:
        raise click.ClickException(f"{shlex.join(arguments)} failed: {done.stderr.strip()}")
    return done
