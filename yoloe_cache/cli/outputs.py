"""The options that say what a job writes, and where."""

from dataclasses import dataclass
from pathlib import Path

import click

from cache_core.console import option_group
from yoloe_cache.labelling.formats import FORMATS


@dataclass(frozen=True)
class OutputOptions:
    save_dir: Path | None
    chosen_formats: tuple[str, ...]
    split: float | None
    root: Path | None
    resume: bool
    overwrite_edits: bool = False

    def __post_init__(self) -> None:
        for flag, value in {
            "--format": self.chosen_formats,
            "--split": self.split,
            "--resume": self.resume,
            "--overwrite-edits": self.overwrite_edits,
        }.items():
            if value and not self.save_dir:
                raise click.UsageError(f"{flag} needs --save-dir.")
        if self.split is not None and not 0 < self.split < 1:
            raise click.UsageError(f"--split is a share between 0 and 1, as in 0.2, not {self.split:g}.")

    @property
    def formats(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.chosen_formats or ["images"])) if self.save_dir else ()


save_dir_option = click.option(
    "--save-dir", type=click.Path(file_okay=False, path_type=Path), help="Where outputs go."
)
format_option = click.option(
    "--format",
    "chosen_formats",
    type=click.Choice(list(FORMATS)),
    multiple=True,
    help="Repeatable. [default: images]",
)
output_options = option_group(
    "outputs",
    OutputOptions,
    save_dir_option,
    format_option,
    click.option("--split", type=float, metavar="SHARE", help="Set this share aside for validation: 0.2."),
    click.option(
        "--root",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        help="Name outputs by their path from here. [default: the folder that all sources share]",
    ),
    click.option("--resume", is_flag=True, help="Do only what is new or changed."),
    click.option(
        "--overwrite-edits", is_flag=True, help="Replace these sources' corrections with the model's labels."
    ),
)
