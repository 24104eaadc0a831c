"""`detect`: run a class list over images, folders and videos."""

import os
import time
import warnings
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cache_core import Budget
from cache_core.console import ModelCommand, json_option, size_option
from yoloe_cache.cli.classes import ClassOptions, class_options
from yoloe_cache.cli.detector import DetectorOptions, detector_options, lookup_summary
from yoloe_cache.cli.thresholds import ThresholdOptions, threshold_options
from yoloe_cache.labelling.folder import OutputFolder
from yoloe_cache.labelling.formats import FORMATS
from yoloe_cache.labelling.sources import Source, find_sources, lies_under
from yoloe_cache.vocabulary import npz

if TYPE_CHECKING:
    from yoloe_cache.labelling.detections import AnyDetector
    from yoloe_cache.vocabulary.vocabulary import Vocabulary


@click.command(cls=ModelCommand)
@click.argument("given", metavar="SOURCE...", nargs=-1, required=True)
@class_options
@click.option(
    "--embeddings", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="An NPZ file."
)
@detector_options
@threshold_options
@click.option("--track", is_flag=True, help="Follow objects through each video, and give them ids.")
@click.option(
    "--cache-images", is_flag=True, help="Keep images' features, so that a later run skips the network."
)
@size_option("--image-budget", "Disk space for them; the folder remembers it. [default: 8GB]")
@json_option
@click.option("--save-dir", type=click.Path(file_okay=False, path_type=Path), help="Where outputs go.")
@click.option(
    "--format",
    "formats",
    type=click.Choice(list(FORMATS)),
    multiple=True,
    help="Repeatable. [default: images]",
)
def detect(
    given: tuple[str, ...],
    wanted: ClassOptions,
    embeddings: Path | None,
    detector: DetectorOptions,
    cache_images: bool,
    image_budget: int | None,
    save_dir: Path | None,
    formats: tuple[str, ...],
    thresholds: ThresholdOptions,
    track: bool,
    as_json: bool,
) -> None:
    """Find the named classes in images, videos, folders of them, or globs.

    An unreadable file is reported and skipped, and the exit status is then 1.
    """
    # All that can be refused is, before the seconds that torch takes.
    classes, settings = wanted.read(), thresholds.settings(track)
    if embeddings:
        if classes:
            raise click.UsageError("Give classes or --embeddings, not both.")
        npz.load_prompt_embeddings(embeddings)
    if formats and not save_dir:
        raise click.UsageError("--format needs --save-dir.")
    formats = tuple(dict.fromkeys(formats or ["images"])) if save_dir else ()
    folder = OutputFolder(save_dir or Path(), formats, partial(lies_under, given))
    sources = find_sources(given, folder.wrote)
    if track and not any(source.is_video for source in sources):
        raise click.UsageError("--track needs a video.")
    if formats:
        folder.protect(source.path for source in sources)
        folder.protect(filter(None, [wanted.classes_file, embeddings, *(classes.images if classes else ())]))

    start = time.perf_counter()
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # We report a damaged video ourselves.
    # One pass never sees an image twice, so none is kept in memory.
    images = {"cache_images": True, "image_budget": Budget(0, image_budget)} if cache_images else {}
    model = detector.load(track, **images)
    from yoloe_cache.detector import NoClassesError

    for name in formats:
        if FORMATS[name].needs_masks and not model.has_masks:
            raise ValueError(
                f"{detector.model} has no masks, so it can't write {name}. Use a -seg checkpoint."
            )
    try:
        lookup_start = time.perf_counter()
        vocabulary = model.vocabulary(classes or embeddings, wanted.template, wanted.imgsz)
    except NoClassesError as error:
        raise click.UsageError(
            "Say what to look for, with --classes, --classes-file or --embeddings."
        ) from error
    summary = (
        lookup_summary(model.cache, lookup_start)
        if classes or embeddings
        else "The model's own classes were used."
    )
    settings |= {
        "masks": model.has_masks and any(FORMATS[name].uses_masks for name in formats),
        "imgsz": wanted.imgsz,
    }
    counts = _label(model, sources, vocabulary, folder, formats, as_json, settings)
    folder.finish()
    if model.image_cache:
        model.image_cache.flush()
        stats = model.image_cache.stats
        summary += f" Image cache: {stats.hits:,} hits, {stats.misses:,} misses."
    skipped = f" Skipped: {counts['faults']:,}." if counts["faults"] else ""
    click.echo(
        f"{summary} Images: {counts['frames']:,} in {time.perf_counter() - start:.1f} s.{skipped}", err=True
    )
    if counts["faults"]:
        raise click.exceptions.Exit(1)


def _label(
    model: "AnyDetector",
    sources: list[Source],
    vocabulary: "Vocabulary",
    folder: OutputFolder,
    formats: tuple[str, ...],
    as_json: bool,
    settings: dict[str, Any],
) -> Counter[str]:
    from PIL import Image

    from yoloe_cache.cli import report
    from yoloe_cache.labelling.detections import label
    from yoloe_cache.labelling.frames import Fault, count_frames, read_frames
    from yoloe_cache.labelling.job import write
    from yoloe_cache.labelling.writers.base import Dataset
    from yoloe_cache.settings import TooManyObjectsWarning

    Image.MAX_IMAGE_PIXELS = None  # We have a limit of our own, with a clearer message.
    warnings.simplefilter("ignore", TooManyObjectsWarning)  # The report names the file.
    counts, dataset = Counter[str](), Dataset(vocabulary.names)
    writers = [FORMATS[name].writer_class()(folder, dataset) for name in formats]
    outcomes = label(model, read_frames(sources, model.read), vocabulary, settings)
    with report.progress_bar() as bar, closing(write(outcomes, writers)) as results:
        task = bar.add_task("", total=None if bar.disable else sum(map(count_frames, sources)))
        for result in results:
            if isinstance(result, Fault):
                report.print_fault(result, as_json)
                counts["faults"] += 1
            else:
                report.print_frame(result, as_json)
                if model.image_cache and not counts["stills"]:
                    model.image_cache.warn_unless_it_holds(sum(not source.is_video for source in sources))
                counts.update(frames=1, stills=result.number is None)
            bar.advance(task)
    return counts
