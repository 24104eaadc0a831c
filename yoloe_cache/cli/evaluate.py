"""`evaluate`: score classes on labelled pictures."""

import json
import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cache_core import Budget
from cache_core.console import ModelCommand, help_section, print_result, printable, size_option
from yoloe_cache.cli.classes import ClassOptions, class_options, embeddings_option
from yoloe_cache.cli.detector import DetectorOptions, detector_options
from yoloe_cache.cli.options import class_conf_option, overlap_option, tile_option
from yoloe_cache.messages import quoted

if TYPE_CHECKING:
    from yoloe_cache.teaching.scores import Scores

COLUMNS = {
    "AP": "ap",
    "AP50": "ap50",
    "Precision": "precision",
    "Recall": "recall",
    "F1": "f1",
    "Best conf": "best_threshold",
    "Best F1": "best_f1",
    "Proposed": "proposed",
}
FEW_PROPOSED = 0.8


@click.command(cls=ModelCommand)
@click.argument("dataset", type=click.Path(exists=True, path_type=Path))
@click.option("--split", metavar="NAME", help="train, val, test or all. [default: val, or else all]")
@help_section("What to look for")
@class_options
@embeddings_option
@help_section("Outputs")
@click.option("--json", "as_json", is_flag=True, help="Print the scores as one JSON object.")
@click.option(
    "--curves",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw precision-recall curves in this .png, .svg or .pdf file.",
)
@click.option(
    "--mistakes",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write a review page of the mistakes in this folder.",
)
@help_section("Which objects count")
@click.option("--conf", type=click.FloatRange(0, 1), help="For precision, recall and F1. [default: 0.25]")
@class_conf_option
@click.option(
    "--iou", type=click.FloatRange(0, 1), help="Of two boxes that overlap by more, one goes. [default: 0.7]"
)
@click.option("--max-det", type=click.IntRange(1), help="Most objects in an image or tile. [default: 300]")
@tile_option
@overlap_option
@help_section("Model, cache and speed")
@detector_options
@click.option(
    "--cache-images/--no-cache-images",
    default=True,
    help="Keep images' features, so that another try skips the network. [default: yes]",
)
@size_option("--image-budget", "Disk space for them; the folder remembers it. [default: 8GB]")
def evaluate(
    dataset: Path,
    wanted: ClassOptions,
    embeddings: Path | None,
    detector: DetectorOptions,
    cache_images: bool,
    image_budget: int | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Score the classes on labelled pictures.

    DATASET is a --save-dir with corrections, a YOLO data.yaml, a COCO file or a Pascal VOC folder.
    """
    from yoloe_cache.cli.report import progress_bar
    from yoloe_cache.detection.detector import Detector, NoClassesError
    from yoloe_cache.teaching import evaluation

    classes, start = wanted.read_unless(embeddings) or embeddings, time.perf_counter()
    options |= {"template": wanted.template, "imgsz": wanted.imgsz, "class_conf": dict(options["class_conf"])}
    options = {name: value for name, value in options.items() if value is not None}
    lazy = detector.lazy(cache_images=cache_images, image_budget=Budget(0, image_budget))
    lazy.prepare()
    opened = Detector(**vars(lazy))
    try:
        with progress_bar() as progress:
            scores = evaluation.evaluate(
                opened, dataset, classes, cache_images=cache_images, progress=progress, **options
            )
    except NoClassesError as error:
        raise click.UsageError(
            "Say what to look for, with --classes, --classes-file or --embeddings."
        ) from error
    print_result(json.dumps(scores.to_dict()) if as_json else _table(scores))
    click.echo(_summary(scores, options.get("mistakes"), time.perf_counter() - start), err=True)


def _table(scores: "Scores") -> str:
    def row(name: str, objects: int, values: dict[str, float]) -> list[str]:
        numbers = (values.get(key, math.nan) for key in COLUMNS.values())
        return [printable(name), f"{objects:,}", *("-" if math.isnan(n) else f"{n:.3f}" for n in numbers)]

    rows = [
        ["Class", "Objects", *COLUMNS],
        *(row(name, one.objects, vars(one)) for name, one in scores.items()),
    ]
    if len(scores) > 1:
        rows.append(row("(mean)", sum(one.objects for one in scores.values()), scores.mean))
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows)


def _summary(scores: "Scores", mistakes: Path | None, seconds: float) -> str:
    lines = [f"Pictures: {scores.pictures:,} in {seconds:.1f} s."]
    if scores.partly_judged:
        lines.append(f"In {scores.partly_judged:,} only the judged boxes count, so recall may be too high.")
    if boxless := [name for name, one in scores.items() if one.proposed < FEW_PROPOSED]:
        lines.append(
            f"The network has no box for many of {quoted(boxless)}, which no prompt can mend. "
            "Try another --imgsz, or --tile."
        )
    if mistakes:
        lines.append(f"The mistakes are in {printable(str(mistakes / 'index.html'))}.")
    return "\n".join(lines)
