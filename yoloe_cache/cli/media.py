"""The options that choose files, and a video's frames."""

import re

import click

from cache_core.console import option_group
from yoloe_cache.media.kinds import Clip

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
