"""`teach`: fit classes to labelled pictures, and save them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cache_core.console import ModelCommand, help_section, print_result, printable
from yoloe_cache.cli import scoring
from yoloe_cache.cli.classes import ClassOptions, class_options, embeddings_option, warn_of_npz_losses
from yoloe_cache.cli.options import overlap_option, tile_option
from yoloe_cache.messages import quoted
from yoloe_cache.vocabulary import npz

if TYPE_CHECKING:
    from yoloe_cache.teaching.taught import Lesson


@click.command(cls=ModelCommand)
@scoring.dataset_argument
@click.option("--split", metavar="NAME", help="train, val, test or all. [default: train, or else all]")
@help_section("What to teach")
@class_options
@embeddings_option
@tile_option
@overlap_option
@help_section("Outputs")
@click.option(
    "--output", "-o", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The NPZ to write."
)
@scoring.json_option
@help_section("Model, cache and speed")
@scoring.setup_options
def teach(
    dataset: Path,
    wanted: ClassOptions,
    embeddings: Path | None,
    output: Path,
    as_json: bool,
    setup: scoring.Setup,
    **options: Any,
) -> None:
    """Fit the classes to labelled pictures, and save them to an NPZ file.

    DATASET is a --save-dir with corrections, a YOLO data.yaml, a COCO file, or a YOLO, COCO or VOC folder.
    """
    from yoloe_cache.teaching import teacher

    classes = wanted.read_unless(embeddings) or embeddings
    npz.check_destination(output)
    with setup.opened("teach", dataset) as detector:
        taught = teacher.teach(detector, dataset, classes, **scoring.given_settings(options, wanted))
    detector.save_prompt_embeddings(output, taught)
    fields = {label: _fields(lesson) for label, lesson in taught.lessons.items()}
    print_result(json.dumps({"classes": fields}) if as_json else str(taught))
    warn_of_npz_losses(taught.ids.tolist(), taught.thresholds)
    scoring.warn_of_few_boxes({label: got for label, got in taught.lessons.items() if got.objects})
    _say_what_is_unknown(taught.lessons)
    click.echo(f"Saved {len(taught.labels):,} classes to {printable(str(output))}", err=True)


def _fields(lesson: "Lesson") -> dict[str, Any]:
    return lesson._asdict() | {"before": lesson.before._asdict(), "after": lesson.after._asdict()}


def _say_what_is_unknown(lessons: Mapping[str, "Lesson"]) -> None:
    if unscored := [label for label, lesson in lessons.items() if lesson.after.f1 is None]:
        names = printable(quoted(unscored))
        click.echo(f"Too few pictures are finished to score {names}. Finish more of them.", err=True)
    if new_finds := sum(lesson.new_finds for lesson in lessons.values()):
        click.echo(f"New finds that nobody has judged: {new_finds:,}. Judge those next.", err=True)
