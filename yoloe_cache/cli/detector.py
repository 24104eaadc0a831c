"""The options that choose a detector."""

import logging
import os
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from cache_core import Budget
from cache_core.console import cache_option, option_group, size_option
from yoloe_cache import bundled
from yoloe_cache.labelling.detectors import AnyDetector, LazyDetector

CHECKPOINT_HELP = (
    "A YOLOE checkpoint, or an OWL-ViT or OWLv2 such as google/owlvit-base-patch32. Published ones are "
    "downloaded; 'shapes' is the toy."
)
_MODEL = click.option(
    "--model",
    help=f"{CHECKPOINT_HELP} A folder from `export` works too. [default: the one that the folder "
    f"was labelled with, or else {LazyDetector.model}]",
)
RUNTIME_OPTIONS = (
    click.option(
        "--runtime",
        type=click.Choice(["auto", "torch", "onnx", "openvino"]),
        default="auto",
        help="What runs the network. [default: torch on a GPU, and otherwise onnx]",
    ),
    click.option("--device", help="cpu, 0, cuda:1, mps... [default: a GPU, if the job repays starting it]"),
    click.option("--no-nms", is_flag=True, help="Use YOLOE-26's branch that needs no NMS."),
    click.option("--encoder", help="A TorchScript file, an open_clip folder, or open_clip's MODEL:TAG."),
    cache_option,
    size_option("--hot-budget", "Memory for embeddings. [default: 64MB]"),
    size_option("--disk-budget", "Disk space for embeddings; the folder remembers it. [default: 512MB]"),
)


@dataclass(frozen=True)
class DetectorOptions:
    model: str | None
    runtime: str
    device: str | None
    no_nms: bool
    encoder: str | None
    cache: str | None
    hot_budget: int | None
    disk_budget: int | None

    def lazy(self, folder: Path | None = None, **others: Any) -> "CommandDetector":
        """Without --model, take the one that `folder` was labelled with, if it is an output folder."""
        model = self.model or (folder and _model_of(folder)) or LazyDetector.model
        budget, nms = Budget(self.hot_budget, self.disk_budget), False if self.no_nms else None
        first = model, self.runtime, self.encoder, self.cache
        return CommandDetector(*first, device=self.device, nms=nms, budget=budget, **others)


def _model_of(folder: Path) -> str | None:
    from yoloe_cache.labelling.project import latest_setup

    setup = latest_setup(folder)
    return (setup.model or setup.provenance.get("model")) if setup else None


class CommandDetector(LazyDetector):
    """Opens a detector and sets process-wide options, which a command may do and a library may not."""

    def prepare(self) -> None:
        from PIL import Image

        from yoloe_cache.detection.settings import TooManyObjectsWarning

        Image.MAX_IMAGE_PIXELS = None  # We have a limit of our own, with a clearer message.
        warnings.simplefilter("ignore", TooManyObjectsWarning)  # Our own warning names the file.
        os.environ.setdefault("YOLO_VERBOSE", "false")  # Its first import on a machine prints a banner.
        if self.model == bundled.MODEL_NAME:
            click.echo("'shapes' is a toy: it knows only coloured circles, squares and triangles.", err=True)

    def open(self, track: bool = False) -> AnyDetector:
        self.prepare()
        return super().open(track)

    def _open_in_ultralytics(self, track: bool) -> AnyDetector:
        from yoloe_cache import upstream

        upstream.LOGGER.handlers = [logging.StreamHandler(sys.stderr)]
        upstream.LOGGER.setLevel(logging.WARNING)
        return super()._open_in_ultralytics(track)


detector_options = option_group("detector", DetectorOptions, _MODEL, *RUNTIME_OPTIONS)


def lookup_summary(hits: int, misses: int, seconds: float) -> str:
    return f"Class embeddings: {hits:,} hits, {misses:,} misses, {1000 * seconds:,.0f} ms."
