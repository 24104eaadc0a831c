"""`embed` and `inspect`: writing NPZ files and looking into them."""

import json
from pathlib import Path

import click

from cache_core.console import ModelCommand, json_option, print_result, printable
from yoloe_cache import npz
from yoloe_cache.cli.classes import ClassOptions, class_options
from yoloe_cache.cli.detector import DetectorOptions, detector_options, timed_prompts


@click.command(cls=ModelCommand)
@class_options
@click.option(
    "--output", "-o", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The NPZ to write."
)
@detector_options
def embed(wanted: ClassOptions, output: Path, detector: DetectorOptions) -> None:
    """Save class embeddings to an NPZ file, which Ultralytics can load too."""
    classes = wanted.read()
    if classes is None:
        raise click.UsageError("Give the names with --classes or --classes-file.")
    if classes.ids != list(range(len(classes.ids))):
        click.echo("Warning: An NPZ holds no ids, so its classes are numbered from 0 without gaps.", err=True)
    npz.check_destination(output)
    model = detector.load()
    summary = timed_prompts(model, lambda: wanted.apply(classes, model))
    model.save_prompt_embeddings(output)
    print_result(f"Saved {len(model.names):,} classes to {output}")
    click.echo(summary, err=True)


@click.command(cls=ModelCommand)
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@json_option
def inspect(file: Path, as_json: bool) -> None:
    """Show the classes in an NPZ file, and the model that it is for."""
    saved = npz.load_prompt_embeddings(file)
    fingerprint = saved.fingerprint.weights if saved.fingerprint else None
    shape = saved.embeddings.shape
    if as_json:
        fields = {"model": saved.model, "fingerprint": fingerprint, "shape": shape, "names": saved.names}
        print_result(json.dumps(fields))
        return
    print_result(f"Model:       {printable(saved.model)}")
    print_result(f"Fingerprint: {printable(fingerprint or 'none, so only the name of the model is checked')}")
    print_result(f"Embeddings:  float32 {shape}")
    print_result("\n".join(f"{index:>6}  {printable(name)}" for index, name in enumerate(saved.names)))
