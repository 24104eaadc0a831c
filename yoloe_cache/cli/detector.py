"""The options that choose a detector, and loading what they name."""

import logging
import os
import sys
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from cache_core import Budget, Cache
from cache_core.console import cache_option, option_group, size_option
from yoloe_cache import bundled
from yoloe_cache.network.errors import NeedsUltralyticsError

if TYPE_CHECKING:
    from yoloe_cache.labelling.labelled import AnyDetector

_MODEL = click.option(
    "--model",
    default="yoloe-11s-seg.pt",
    show_default=True,
    help="A YOLOE checkpoint or an exported folder. Published ones are downloaded; 'shapes' is the toy.",
)
RUNTIME_OPTIONS = (
    click.option(
        "--runtime",
        type=click.Choice(["auto", "torch", "onnx", "openvino"]),
        default="auto",
        help="What runs the network. [default: torch on a GPU, and otherwise onnx]",
    ),
    click.option("--device", help="cpu, 0, cuda:1, mps... [default: a GPU if there is one]"),
    click.option("--no-nms", is_flag=True, help="Use YOLOE-26's branch that needs no NMS."),
    click.option("--encoder", help="A TorchScript file, an open_clip folder, or open_clip's MODEL:TAG."),
    cache_option,
    size_option("--hot-budget", "Memory for embeddings. [default: 64MB]"),
    size_option("--disk-budget", "Disk space for embeddings; the folder remembers it. [default: 512MB]"),
)


@dataclass(frozen=True)
class DetectorOptions:
    model: str
    runtime: str
    device: str | None
    no_nms: bool
    encoder: str | None
    cache: str | None
    hot_budget: int | None
    disk_budget: int | None

    def prepare(self) -> dict[str, Any]:
        """Call this before loading a model. It returns the arguments that every kind of model takes."""
        os.environ.setdefault("YOLO_VERBOSE", "false")  # Its first import on a machine prints a banner.
        if self.model == bundled.MODEL_NAME:
            click.echo("'shapes' is a toy: it knows only coloured circles, squares and triangles.", err=True)
        return {
            "encoder": self.encoder,
            "cache": self.cache,
            "budget": Budget(self.hot_budget, self.disk_budget),
        }

    def load(self, track: bool = False, **options: Any) -> "AnyDetector":
        from yoloe_cache.detection.detector import Detector
        from yoloe_cache.network.package import is_export

        options |= self.prepare()
        nms, reason = False if self.no_nms else None, "--track needs torch and a checkpoint."
        if not track:
            try:
                return Detector(self.model, self.runtime, device=self.device, nms=nms, **options)
            except NeedsUltralyticsError as error:
                reason = f"{error.cause} Leave --runtime out."
        if self.runtime not in ("auto", "torch") or is_export(self.model):
            raise ValueError(reason)
        return self._in_ultralytics(track, nms, options)

    def _in_ultralytics(self, track: bool, nms: bool | None, options: dict[str, Any]) -> "AnyDetector":
        from yoloe_cache import CachedYOLOE, upstream
        from yoloe_cache.adapter.frames import UltralyticsDetector

        upstream.LOGGER.handlers = [logging.StreamHandler(sys.stderr)]
        upstream.LOGGER.setLevel(logging.WARNING)
        try:
            model = CachedYOLOE(self.model, **options)
        except (ValueError, OSError):
            raise
        except Exception as error:  # Unpickling a damaged or foreign checkpoint can raise anything.
            raise ValueError(f"Can't load the model {self.model}: {error}") from error
        return UltralyticsDetector(model, track, self.device, nms)


detector_options = option_group("detector", DetectorOptions, _MODEL, *RUNTIME_OPTIONS)


def lookup_summary(cache: Cache[Any], start: float) -> str:
    """What finding the class embeddings took, since that `perf_counter`."""
    milliseconds, stats = 1000 * (time.perf_counter() - start), cache.stats
    return f"Class embeddings: {stats.hits:,} hits, {stats.misses:,} misses, {milliseconds:,.0f} ms."
