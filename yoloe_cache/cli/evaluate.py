"""`evaluate`: score classes on labelled pictures."""

import json
import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cache_core.console import ModelCommand, help_section, print_result, printable
from yoloe_cache.cli import scoring
from yoloe_cache.cli.classes import ClassOptions, class_options, embeddings_option
from yoloe_cache.cli.options import (
    selection_options,
)
from yoloe_cache.messages import aligned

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


@click.command(cls=ModelCommand)
@scoring.dataset_argument
@click.option("--split", metavar="NAME", help="train, val, test or all. [default: val, or else all]")
@help_section("What to look for")
@class_options
@embeddings_option
@help_section("Outputs")
@scoring.json_option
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
@selection_options
@help_section("Model, cache and speed")
@scoring.setup_options
def evaluate(
    dataset: Path,
    wanted: ClassOptions,
    embeddings: Path | None,
    setup: scoring.Setup,
    as_json: bool,
    **options: Any,
) -> None:
    """Score the classes on labelled pictures.

    DATASET is a --save-dir with corrections, a YOLO data.yaml, a COCO file or a Pascal VOC folder.
    """
    from yoloe_cache.cli.report import progress_bar
    from yoloe_cache.teaching import evaluation

    classes, start = wanted.read_unless(embeddings) or embeddings, time.perf_counter()
    options["class_conf"], options["cache_images"] = dict(options["class_conf"]), setup.cache_images
    settings = scoring.given_settings(options, wanted)
    with setup.opened("look for", dataset) as detector, progress_bar() as progress:
        scores = evaluation.evaluate(detector, dataset, classes, progress=progress, **settings)
    print_result(json.dumps(scores.to_dict()) if as_json else _table(scores))
    click.echo(_summary(scores, options["mistakes"], time.perf_counter() - start), err=True)
    scoring.warn_of_few_boxes(scores)


def _table(scores: "Scores") -> str:
    def row(name: str, objects: int, values: dict[str, float]) -> list[str]:
        numbers = (values.get(key, math.nan) for key in COLUMNS.values())
        return [printable(name), f"{objects:,}", *("-" if math.isnan(n) else f"{n:.3f}" for n in numbers)]

    rows = [
        ["Class", "Objects", *COLUMNS],
        *(row(name, score.objects, vars(score)) for name, score in scores.items()),
    ]
    if len(scores) > 1:
        rows.append(row("(mean)", sum(score.objects for score in scores.values()), scores.mean))
    return aligned(rows)


def _summary(scores: "Scores", mistakes: Path | None, seconds: float) -> str:
    lines = [f"Pictures: {scores.pictures:,} in {seconds:.1f} s."]
    if scores.partly_judged:
        lines.append(f"In {scores.partly_judged:,} only the judged boxes count, so recall may be too high.")
    if mistakes:
        lines.append(f"The mistakes are in {printable(str(mistakes / 'index.html'))}.")
    return "\n".join(lines)
