"""What `evaluate` and `teach` share: opening the detector, and printing scores."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cache_core import Budget
from cache_core.console import option_group, printable, size_option
from yoloe_cache.cli.classes import ClassOptions
from yoloe_cache.cli.detector import DetectorOptions, detector_options
from yoloe_cache.messages import quoted

if TYPE_CHECKING:
    from yoloe_cache.detection.detector import Detector

FEW_PROPOSED = 0.8


@dataclass(frozen=True)
class Setup:
    detector: DetectorOptions
    cache_images: bool
    image_budget: int | None

    @contextmanager
    def opened(self, purpose: str, dataset: Path) -> Iterator["Detector"]:
        from yoloe_cache.detection.detector import Detector, NoClassesError

        lazy = self.detector.lazy(
            dataset, cache_images=self.cache_images, image_budget=Budget(0, self.image_budget)
        )
        lazy.prepare()
        try:
            yield Detector(**vars(lazy))
        except NoClassesError as error:
            message = f"Say what to {purpose}, with --classes, --classes-file or --embeddings."
            raise click.UsageError(message) from error


setup_options = option_group(
    "setup",
    Setup,
    detector_options,
    click.option(
        "--cache-images/--no-cache-images",
        default=True,
        help="Keep images' features, so that another try skips the network. [default: yes]",
    ),
    size_option("--image-budget", "Disk space for them; the folder remembers it. [default: 8GB]"),
)
dataset_argument = click.argument("dataset", type=click.Path(exists=True, path_type=Path))
json_option = click.option("--json", "as_json", is_flag=True, help="Print the scores as one JSON object.")


def given_settings(options: dict[str, Any], wanted: ClassOptions) -> dict[str, Any]:
    settings = options | {"template": wanted.template, "imgsz": wanted.imgsz}
    return {name: value for name, value in settings.items() if value is not None}


def warn_of_few_boxes(classes: Mapping[str, Any]) -> None:
    if boxless := [name for name, outcome in classes.items() if outcome.proposed < FEW_PROPOSED]:
        message = (
            f"The network has no box for many of {printable(quoted(boxless))}, which no prompt can mend."
        )
        click.echo(f"{message} Try another --imgsz, or --tile.", err=True)
