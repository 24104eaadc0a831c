"""The options that decide which objects are reported."""

from dataclasses import dataclass
from typing import Any

import click

from cache_core.console import option_group
from yoloe_cache.vocabulary.class_files import tidy


def _label_and_conf(text: str) -> tuple[str, float]:
    label, _, number = text.rpartition("=")
    try:
        if tidy(label) and 0 <= float(number) <= 1:
            return tidy(label), float(number)
    except ValueError:
        pass
    raise click.BadParameter(f"{text!r} is not a label and a number from 0 to 1, as in person=0.5.")


@dataclass(frozen=True)
class ThresholdOptions:
    conf: float | None
    class_conf: tuple[tuple[str, float], ...]
    iou: float
    max_det: int | None
    tile: int | None
    overlap: float | None

    def settings(self, track: bool = False) -> dict[str, Any]:
        """As `Detector.detect` takes them."""
        if self.overlap and not self.tile:
            raise click.UsageError("--overlap needs --tile.")
        if self.tile and track:
            raise click.UsageError("--track can't be combined with --tile.")
        conf = (0.1 if track else 0.25) if self.conf is None else self.conf
        chosen = vars(self) | {"conf": conf, "class_conf": dict(self.class_conf) or None}
        return {name: value for name, value in chosen.items() if value is not None}


class_conf_option = click.option(
    "--class-conf",
    type=_label_and_conf,
    metavar="LABEL=CONF",
    multiple=True,
    help="The same for one class. Repeatable.",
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
threshold_options = option_group(
    "thresholds",
    ThresholdOptions,
    click.option(
        "--conf", type=click.FloatRange(0, 1), help="Least confidence. [default: 0.25; 0.1 to track]"
    ),
    class_conf_option,
    click.option(
        "--iou",
        type=click.FloatRange(0, 1),
        default=0.7,
        show_default=True,
        help="Of two boxes that overlap by more, the weaker goes.",
    ),
    click.option(
        "--max-det", type=click.IntRange(1), help="Most objects in an image. [default: 300, in each tile]"
    ),
    tile_option,
    overlap_option,
)
