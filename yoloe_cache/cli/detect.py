"""`detect`: run a class list over images, folders and videos."""

from pathlib import Path

import click

from cache_core import Budget
from cache_core.console import ModelCommand, json_option, size_option
from yoloe_cache.cli.classes import ClassOptions, class_options, embeddings_option
from yoloe_cache.cli.detector import DetectorOptions, detector_options
from yoloe_cache.cli.media import exclude_option, media_options, ray_option
from yoloe_cache.cli.outputs import OutputOptions, output_options
from yoloe_cache.cli.request import Request
from yoloe_cache.cli.run import Run
from yoloe_cache.cli.thresholds import ThresholdOptions, threshold_options
from yoloe_cache.media.kinds import Clip


@click.command(cls=ModelCommand)
@click.argument("given", metavar="SOURCE...", nargs=-1, required=True)
@exclude_option
@class_options
@embeddings_option
@detector_options
@threshold_options
@media_options
@click.option("--track", is_flag=True, help="Follow objects through each video, and give them ids.")
@click.option(
    "--cache-images", is_flag=True, help="Keep images' features, so that a later run skips the network."
)
@size_option("--image-budget", "Disk space for them; the folder remembers it. [default: 8GB]")
@json_option
@output_options
@ray_option
def detect(
    given: tuple[str, ...],
    exclude: tuple[str, ...],
    wanted: ClassOptions,
    embeddings: Path | None,
    detector: DetectorOptions,
    thresholds: ThresholdOptions,
    clip: Clip,
    track: bool,
    cache_images: bool,
    image_budget: int | None,
    as_json: bool,
    outputs: OutputOptions,
    ray: str | None,
) -> None:
    """Find the named classes in images, videos, folders of them, or globs.

    A .txt file, or - for standard input, lists a source a line. An unreadable file or folder is reported and
    skipped, and the exit status is then 1.
    """
    classes, settings = wanted.read_unless(embeddings), thresholds.settings(track) | {"imgsz": wanted.imgsz}
    # One pass never sees an image twice, so none is kept in memory.
    budget = Budget(0, image_budget) if cache_images else None
    request = Request(detector, classes, embeddings, wanted.template, settings, clip, track, budget)
    run = Run(request, outputs, ray, as_json)
    run.label(
        given, exclude, filter(None, [wanted.classes_file, embeddings, *(classes.images if classes else ())])
    )
    click.echo(run.summary(), err=True)
    if run.counts["Skipped"]:
        raise click.exceptions.Exit(1)
