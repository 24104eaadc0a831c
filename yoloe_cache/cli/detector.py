"""The options that choose a detector, and loading what they name."""

import logging
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from cache_core import Budget
from cache_core.console import cache_option, option_group, size_option
from yoloe_cache import bundled

if TYPE_CHECKING:
    from yoloe_cache.model import CachedYOLOE

_OPTIONS = (
    click.option(
        "--model",
        default="yoloe-11s-seg.pt",
        show_default=True,
        help="A YOLOE checkpoint; published ones are downloaded. 'shapes' is the bundled toy.",
    ),
    click.option("--encoder", help="A TorchScript file, an open_clip folder, or open_clip's MODEL:TAG."),
    cache_option,
    size_option("--hot-budget", "Memory for embeddings. [default: 64MB]"),
    size_option("--disk-budget", "Disk space for embeddings; the folder remembers it. [default: 512MB]"),
)


@dataclass(frozen=True)
class DetectorOptions:
    model: str
    encoder: str | None
    cache: str | None
    hot_budget: int | None
    disk_budget: int | None

    def load(self, **options: Any) -> "CachedYOLOE":
        os.environ.setdefault("YOLO_VERBOSE", "false")  # Its first import on a machine prints a banner.
        from yoloe_cache import upstream
        from yoloe_cache.model import CachedYOLOE

        upstream.LOGGER.handlers = [logging.StreamHandler(sys.stderr)]
        upstream.LOGGER.setLevel(logging.WARNING)
        if self.model == bundled.MODEL_NAME:
            click.echo("'shapes' is a toy: it knows only coloured circles, squares and triangles.", err=True)
        budget = Budget(self.hot_budget, self.disk_budget)
        try:
            return CachedYOLOE(self.model, encoder=self.encoder, cache=self.cache, budget=budget, **options)
        except (ValueError, OSError):
            raise
        except Exception as error:  # Unpickling a damaged or foreign checkpoint can raise anything.
            raise ValueError(f"Can't load the model {self.model}: {error}") from error


detector_options = option_group("detector", DetectorOptions, *_OPTIONS)


def timed_prompts(model: "CachedYOLOE", set_prompts: Callable[[], None]) -> str:
    """Set the model's prompts, and describe what that took."""
    start = time.perf_counter()
    set_prompts()
    milliseconds, stats = 1000 * (time.perf_counter() - start), model.cache.stats
    return f"Class embeddings: {stats.hits:,} hits, {stats.misses:,} misses, {milliseconds:,.0f} ms."
