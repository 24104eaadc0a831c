"""`teach`: fit classes to labelled pictures, and save them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cache_core import Budget
from cache_core.console import ModelCommand, help_section, print_result, printable, size_option
from yoloe_cache.cli.classes import ClassOptions, class_options, embeddings_option, warn_of_npz_losses
from yoloe_cache.cli.detector import DetectorOptions, detector_options
from yoloe_cache.cli.evaluate import FEW_PROPOSED
from yoloe_cache.cli.options import overlap_option, tile_option
from yoloe_cache.messages import quoted
from yoloe_cache.vocabulary import npz

if TYPE_CHECKING:
    from yoloe_cache.teaching.taught import Lesson

MEASURES = ("precision", "recall", "f1")


@click.command(cls=ModelCommand)
@click.argument("dataset", type=click.Path(exists=True, path_type=Path))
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
@click.option("--json", "as_json", is_flag=True, help="Print the scores as one JSON object.")
@help_section("Model, cache and speed")
@detector_options
@click.option(
    "--cache-images/--no-cache-images",
    default=True,
    help="Keep images' features, so that another try skips the network. [default: yes]",
)
@size_option("--image-budget", "Disk space for them; the folder remembers it. [default: 8GB]")
def teach(
    dataset: Path,
    wanted: ClassOptions,
    embeddings: Path | None,
    output: Path,
    as_json: bool,
    detector: DetectorOptions,
    cache_images: bool,
    image_budget: int | None,
    **options: Any,
) -> None:
    """Fit the classes to labelled pictures, and save them to an NPZ file.

    DATASET is a --save-dir with corrections, a YOLO data.yaml, a COCO file or a Pascal VOC folder.
    """
    from yoloe_cache.detection.detector import Detector, NoClassesError
    from yoloe_cache.teaching import teacher

    classes = wanted.read_unless(embeddings) or embeddings
    npz.check_destination(output)
    options |= {"template": wanted.template, "imgsz": wanted.imgsz}
    lazy = detector.lazy(cache_images=cache_images, image_budget=Budget(0, image_budget))
    lazy.prepare()
    opened = Detector(**vars(lazy))
    try:
        taught = teacher.teach(
            opened, dataset, classes, **{k: v for k, v in options.items() if v is not None}
        )
    except NoClassesError as error:
        raise click.UsageError(
            "Say what to teach, with --classes, --classes-file or --embeddings."
        ) from error
    opened.save_prompt_embeddings(output, taught)
    fields = {label: _fields(lesson) for label, lesson in taught.lessons.items()}
    print_result(json.dumps({"classes": fields}) if as_json else _table(taught.lessons))
    warn_of_npz_losses(taught.ids.tolist(), taught.thresholds)
    if boxless := [label for label, lesson in taught.lessons.items() if lesson.proposed < FEW_PROPOSED]:
        message = (
            f"The network has no box for many of {printable(quoted(boxless))}, and boxes can't be taught."
        )
        click.echo(f"{message} Try another --imgsz, or --tile.", err=True)
    click.echo(f"Saved {len(taught.labels):,} classes to {printable(str(output))}", err=True)


def _fields(lesson: "Lesson") -> dict[str, Any]:
    before, after = ({name: getattr(one, name) for name in MEASURES} for one in (lesson.before, lesson.after))
    return lesson._asdict() | {"objects": lesson.before.objects, "before": before, "after": after}


def _table(lessons: Mapping[str, "Lesson"]) -> str:
    rows = [["Class", "Objects", "Precision", "Recall", "F1", "Proposed", "Kept"]]
    for label, (method, before, after, proposed) in lessons.items():
        changes = (f"{getattr(before, name):.2f} -> {getattr(after, name):.2f}" for name in MEASURES)
        rows.append([printable(label), f"{before.objects:,}", *changes, f"{proposed:.2f}", method])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows)
