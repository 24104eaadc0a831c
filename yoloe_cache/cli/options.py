"""The options for sources, thresholds and outputs that several commands share."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from cache_core.console import help_section, option_group
from yoloe_cache.families import OWL_VIT, YOLOE
from yoloe_cache.labelling.formats import FORMATS
from yoloe_cache.media.kinds import Clip
from yoloe_cache.vocabulary.names import tidy

_TIME = re.compile(r"\d{1,9}(:[0-5]?\d){0,2}(\.\d*)?|\.\d+", re.ASCII)


def _seconds(text: str | float) -> float:
    if not _TIME.fullmatch(time := str(text).strip()):
        raise click.BadParameter(f"{text!r} is not a time. Give seconds or h:mm:ss, as in 90.5 or 1:30.5.")
    return sum(float(part) * 60.0**place for place, part in enumerate(reversed(time.split(":"))))


media_options = option_group(
    "clip",
    Clip,
    click.option(
        "--stride", type=click.IntRange(1), default=1, metavar="N", help="Take every Nth frame of a video."
    ),
    click.option(
        "--start", type=_seconds, default="0", metavar="TIME", help="Start videos here: seconds or h:mm:ss."
    ),
    click.option("--end", type=_seconds, metavar="TIME", help="Stop videos here."),
)
exclude_option = click.option(
    "--exclude",
    multiple=True,
    metavar="PATTERN",
    help="Leave out files and folders that match, such as drafts or '*.png'. Repeat it for more.",
)
ray_option = click.option("--ray", metavar="ADDRESS", help="Run on a Ray cluster: HOST:PORT, or auto.")


def _label_and_conf(text: str) -> tuple[str, float]:
    label, _, number = text.rpartition("=")
    try:
        if tidy(label) and 0 <= float(number) <= 1:
            return tidy(label), float(number)
    except ValueError:
        pass
    raise click.BadParameter(f"{text!r} is not a label and a number from 0 to 1, as in person=0.5.")


conf_option = click.option(
    "--conf",
    type=click.FloatRange(0, 1),
    help=f"Least confidence. [default: {YOLOE.conf} for YOLOE, {OWL_VIT.conf} for OWL]",
)
iou_option = click.option(
    "--iou",
    type=click.FloatRange(0, 1),
    help=f"Above this overlap, the weaker box goes. [default: {YOLOE.iou} for YOLOE, {OWL_VIT.iou} for OWL]",
)
class_conf_option = click.option(
    "--class-conf",
    type=_label_and_conf,
    metavar="LABEL=CONF",
    multiple=True,
    help="Least confidence for one class. Repeatable.",
)
max_det_option = click.option(
    "--max-det", type=click.IntRange(1), help="Most objects in an image or tile. [default: 300]"
)
tile_option = click.option(
    "--tile",
    type=click.IntRange(32),
    metavar="SIZE",
    help="Also look at tiles of this size, for small objects.",
)
overlap_option = click.option(
    "--overlap", type=click.FloatRange(0.05, 0.9), help="The share that tiles overlap. [default: 0.2]"
)
save_dir_option = click.option(
    "--save-dir", type=click.Path(file_okay=False, path_type=Path), help="Where outputs go."
)
format_option = click.option(
    "--format",
    "formats",
    type=click.Choice(list(FORMATS)),
    metavar="NAME",
    multiple=True,
    help=f"One of {', '.join(FORMATS)}. Repeatable. [default: images]",
)


def selection_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the section of options that decide which objects are reported."""
    options = conf_option, class_conf_option, iou_option, max_det_option, tile_option, overlap_option
    for option in reversed(options):
        command = option(command)
    return help_section("Which objects count")(command)
