"""The options that say what to look for."""

from dataclasses import dataclass
from pathlib import Path

import click

from cache_core.console import option_group
from yoloe_cache.vocabulary import npz
from yoloe_cache.vocabulary.names import tidy
from yoloe_cache.vocabulary.prompts import Classes, read_prompts


@dataclass(frozen=True)
class ClassOptions:
    classes: str | None
    classes_file: Path | None
    template: str | None
    imgsz: int | None

    def given(self, embeddings: Path | None) -> Classes | Path | None:
        """Return the names, or else the class file or the NPZ file, which is not yet read."""
        if embeddings and (self.classes_file or self.classes is not None):
            raise click.UsageError("Give classes or --embeddings, not both.")
        if self.classes_file and self.classes is None:
            return self.classes_file
        return self.read() or embeddings

    def read_unless(self, embeddings: Path | None) -> Classes | None:
        """Read the classes, unless an NPZ file takes their place. A damaged one is refused at once."""
        self.given(embeddings)
        if embeddings:
            npz.load_prompt_embeddings(embeddings)
        return self.read()

    def read(self) -> Classes | None:
        if self.classes_file and self.classes is not None:
            raise click.UsageError("Give --classes or --classes-file, not both.")
        if self.classes_file:
            from yoloe_cache.vocabulary.class_files import read_classes  # Its parsers are slow to import.

            return read_classes(self.classes_file)
        if self.classes is None:
            if self.template is not None:
                raise click.UsageError("--template needs --classes or --classes-file.")
            return None
        names = [tidy(name) for name in self.classes.strip().removesuffix(",").split(",")]
        read_prompts(names, self.template)
        return Classes({name: [name] for name in names}, list(range(len(names))))


def warn_of_npz_losses(ids: list[int], thresholds: dict[str, float]) -> None:
    if ids != list(range(len(ids))):
        click.echo("Warning: An NPZ holds no ids, so its classes are numbered from 0 without gaps.", err=True)
    if thresholds:
        click.echo("Warning: An NPZ holds no thresholds. Give them to detect with --class-conf.", err=True)


classes_file_option = click.option(
    "--classes-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A name a line, a CSV table, labels with prompts in YAML, or another tool's file (YOLO, COCO...).",
)
embeddings_option = click.option(
    "--embeddings", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="An NPZ file."
)
template_option = click.option("--template", help='Wraps each text. [default: "a photo of a {}" for OWL]')
class_options = option_group(
    "wanted",
    ClassOptions,
    click.option("--classes", metavar="NAMES", help='Names between commas: "person,fire truck".'),
    classes_file_option,
    template_option,
    click.option(
        "--imgsz", type=click.IntRange(32, 8192), help="The network's input size. [default: the model's]"
    ),
)
