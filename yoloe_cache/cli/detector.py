"""The options that choose a detector and its classes, and loading what they name."""

import logging
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import click

from cache_core import Budget
from cache_core.console import cache_option, option_group, size_option
from yoloe_cache import bundled
from yoloe_cache.names import check_distinct, checked_names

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

    def load(self) -> "CachedYOLOE":
        from yoloe_cache import upstream
        from yoloe_cache.model import CachedYOLOE

        upstream.LOGGER.handlers = [logging.StreamHandler(sys.stderr)]  # Its own writes to stdout.
        upstream.LOGGER.setLevel(logging.WARNING)
        if self.model == bundled.MODEL_NAME:
            click.echo("'shapes' is a toy: it knows only coloured circles, squares and triangles.", err=True)
        budget = Budget(self.hot_budget, self.disk_budget)
        try:
            return CachedYOLOE(self.model, encoder=self.encoder, cache=self.cache, budget=budget)
        except (ValueError, OSError):
            raise
        except Exception as error:  # Unpickling a damaged or foreign checkpoint can raise anything.
            raise ValueError(f"Can't load the model {self.model}: {error}") from error


detector_options = option_group("detector", DetectorOptions, *_OPTIONS)


def _split_classes(_context: click.Context, _option: click.Parameter, text: str | None) -> list[str] | None:
    if text is None:
        return None
    names = checked_names([name.strip() for name in text.strip().removesuffix(",").split(",")])
    check_distinct(names)
    return names


classes_option = click.option(
    "--classes", metavar="NAMES", callback=_split_classes, help='Names between commas: "person,fire truck".'
)


def timed_prompts(model: "CachedYOLOE", set_prompts: Callable[[], None]) -> str:
    """Set the model's prompts, and describe what that took."""
    start = time.perf_counter()
    set_prompts()
    milliseconds, stats = 1000 * (time.perf_counter() - start), model.cache.stats
    return f"Class embeddings: {stats.hits:,} hits, {stats.misses:,} misses, {milliseconds:,.0f} ms."
