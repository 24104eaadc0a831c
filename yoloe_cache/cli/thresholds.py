"""The options that decide which objects are reported."""

import click

from yoloe_cache.vocabulary.class_files import tidy


def _label_and_conf(text: str) -> tuple[str, float]:
    label, _, number = text.rpartition("=")
    try:
        if tidy(label) and 0 <= float(number) <= 1:
            return tidy(label), float(number)
    except ValueError:
        pass
    raise click.BadParameter(f"{text!r} is not a label and a number from 0 to 1, as in person=0.5.")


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
