"""`detect`: run a class list over images, folders and videos."""

import re
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cache_core import Budget
from cache_core.console import ModelCommand, help_section, json_option, size_option
from yoloe_cache.cli.classes import ClassOptions, class_options, embeddings_option
from yoloe_cache.cli.detector import DetectorOptions, detector_options, lookup_summary
from yoloe_cache.cli.options import (
    exclude_option,
    format_option,
    media_options,
    ray_option,
    save_dir_option,
    selection_options,
)
from yoloe_cache.media.kinds import Clip

if TYPE_CHECKING:
    from yoloe_cache.labelling.run import Report


@click.command(cls=ModelCommand)
@click.argument("given", metavar="SOURCE...", nargs=-1, required=True)
@help_section("What to look for")
@class_options
@embeddings_option
@help_section("Outputs")
@json_option
@save_dir_option
@format_option
@click.option("--split", type=float, metavar="SHARE", help="Set this share aside for validation: 0.2.")
@click.option(
    "--root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Name outputs by their path from here. [default: the folder that all sources share]",
)
@click.option("--resume", is_flag=True, help="Do only what is new or changed.")
@click.option(
    "--overwrite-edits", is_flag=True, help="Replace these sources' corrections with the model's labels."
)
@click.option("--only-reviewed", is_flag=True, help="Export only the pictures that a person finished.")
@selection_options
@help_section("Sources and videos")
@exclude_option
@media_options
@click.option("--track", is_flag=True, help="Give objects ids through each video. --conf defaults to 0.1.")
@help_section("Model, cache and speed")
@detector_options
@click.option(
    "--cache-images", is_flag=True, help="Keep images' features, so that a later run skips the network."
)
@size_option("--image-budget", "Disk space for them; the folder remembers it. [default: 8GB]")
@ray_option
def detect(
    given: tuple[str, ...],
    wanted: ClassOptions,
    embeddings: Path | None,
    detector: DetectorOptions,
    clip: Clip,
    cache_images: bool,
    image_budget: int | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Find the named classes in images, videos, folders of them, or globs.

    A .txt file, or - for standard input, lists a source a line. An unreadable file or folder is reported and
    skipped, and the exit status is then 1.
    """
    from yoloe_cache.cli.report import print_fault, print_frame, progress_bar
    from yoloe_cache.detection.detector import NoClassesError
    from yoloe_cache.labelling.run import ArgumentError, label

    classes, start = wanted.given(embeddings), time.perf_counter()
    # One pass never sees an image twice, so none is kept in memory.
    images = {"cache_images": True, "image_budget": Budget(0, image_budget)} if cache_images else {}
    options |= vars(clip) | {"template": wanted.template, "imgsz": wanted.imgsz}
    options["class_conf"] = dict(options["class_conf"])
    options["on_frame"] = partial(print_frame, as_json=as_json)
    options["on_skip"] = partial(print_fault, as_json=as_json)
    try:
        with progress_bar() as progress:
            report = label(
                detector.lazy(options["save_dir"], **images), given, classes, progress=progress, **options
            )
    except NoClassesError as error:
        raise click.UsageError(
            "Say what to look for, with --classes, --classes-file or --embeddings."
        ) from error
    except ArgumentError as error:
        flags = {option.name: option.opts[0] for option in click.get_current_context().command.params}
        raise click.UsageError(re.sub(r"`(\w+)`", lambda name: flags[name[1]], str(error))) from error
    click.echo(
        _summary(report, classes is not None, options["only_reviewed"], time.perf_counter() - start), err=True
    )
    if report.skipped:
        raise click.exceptions.Exit(1)


def _summary(report: "Report", has_classes: bool, only_reviewed: bool, seconds: float) -> str:
    parts = []
    if lookups := report.class_lookups:
        parts.append(lookup_summary(*lookups) if has_classes else "The model's own classes were used.")
    if report.image_lookups:
        parts.append("Image cache: {:,} hits, {:,} misses.".format(*report.image_lookups))
    parts.append(f"Images: {report.frames:,} in {seconds:.1f} s.")
    counts = {"Skipped": len(report.skipped), "Already done": report.already_done}
    counts |= {"Removed": report.removed, "Corrected by hand": report.corrected}
    parts += [f"{title}: {count:,}." for title, count in counts.items() if count]
    if report.corrected or only_reviewed:
        parts.append(f"Reviewed: {report.reviewed:,}. Not reviewed: {report.unreviewed:,}.")
    return " ".join(parts)
