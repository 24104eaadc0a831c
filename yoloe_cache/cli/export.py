"""`export`: a folder that detects without torch, and whose classes can still change."""

import os
from typing import Any

import click

from cache_core.console import ModelCommand, cache_option, print_result, printable
from cache_core.files import user_path
from yoloe_cache.cli.detector import CHECKPOINT_HELP


@click.command(cls=ModelCommand)
@click.option("--model", default="yoloe-11s-seg.pt", show_default=True, help=CHECKPOINT_HELP)
@click.option("--output", "-o", required=True, type=click.Path(file_okay=False), help="The folder to write.")
@click.option("--with-encoder", is_flag=True, help="Include the text encoder, so that new names work there.")
@click.option(
    "--int8",
    "int8_photos",
    metavar="PHOTOS",
    multiple=True,
    help="Make it faster and approximate, calibrated on a folder or a quoted glob. Repeatable.",
)
@click.option("--no-nms", "without_nms", is_flag=True, help="Use YOLOE-26's branch that needs no NMS.")
@click.option("--imgsz", type=click.IntRange(32, 8192), help="Its default input size. [default: the model's]")
@click.option("--encoder", help="A TorchScript file, an open_clip folder, or open_clip's MODEL:TAG.")
@cache_option
def export(model: str, output: str, **options: Any) -> None:
    """Write a folder that detects without torch, and takes its classes with each call.

    \b
      yoloe-cache export --output exported --with-encoder
      yoloe-cache detect yard.jpg --model exported --classes "person,forklift"
    """
    from yoloe_cache.export.writing import export as write_export

    os.environ.setdefault("YOLO_VERBOSE", "false")  # Its first import on a machine prints a banner.
    write_export(model, output, **options)
    size = sum(file.stat().st_size for file in user_path(output).rglob("*") if file.is_file())
    print_result(f"Exported {printable(model)} to {printable(output)} ({size / 1e6:,.1f} MB)")
    if not options["with_encoder"]:
        click.echo("It has no text encoder: give it an NPZ file, or names that are already cached.", err=True)
