"""`embed` and `inspect`: writing NPZ files and looking into them."""

import json
import time
from collections import Counter
from pathlib import Path

import click

from cache_core.console import ModelCommand, json_option, print_result, printable
from yoloe_cache.cli.classes import ClassOptions, class_options, warn_of_npz_losses
from yoloe_cache.cli.detector import DetectorOptions, detector_options, lookup_summary
from yoloe_cache.messages import quoted
from yoloe_cache.vocabulary import npz


@click.command(cls=ModelCommand)
@class_options
@click.option(
    "--output", "-o", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The NPZ to write."
)
@click.option(
    "--extend",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="An NPZ whose classes come first, unchanged.",
)
@detector_options
def embed(wanted: ClassOptions, output: Path, extend: Path | None, detector: DetectorOptions) -> None:
    """Save class embeddings to an NPZ file, which Ultralytics can load too."""
    classes = wanted.read()
    if classes is None:
        raise click.UsageError("Give the names with --classes or --classes-file.")
    warn_of_npz_losses(classes.ids, classes.thresholds)
    npz.check_destination(output)
    if extend:
        npz.load_prompt_embeddings(extend)
    model, start = detector.lazy().open(), time.perf_counter()
    vocabulary = model.vocabulary(classes, wanted.template, wanted.imgsz)
    if extend:
        vocabulary = model.vocabulary(extend).plus(vocabulary)
    summary = lookup_summary(model.cache.stats.hits, model.cache.stats.misses, time.perf_counter() - start)
    model.save_prompt_embeddings(output, vocabulary)
    print_result(f"Saved {len(vocabulary.labels):,} classes to {output}")
    click.echo(summary, err=True)
    if vocabulary.merged:
        several = [label for label, rows in Counter(vocabulary.prompt_names).items() if rows > 1]
        click.echo(
            f"Warning: The file has several rows for {printable(quoted(several))}. yoloe-cache reads a "
            "label's rows as one class, but stock Ultralytics will number them apart.",
            err=True,
        )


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
        fields["classes"] = saved.labels
        if saved.taught_from:
            fields["taught_from"] = saved.taught_from
        print_result(json.dumps(fields))
        return
    print_result(f"Model:       {printable(saved.model)}")
    print_result(f"Fingerprint: {printable(fingerprint or 'none, so only the name of the model is checked')}")
    print_result(f"Embeddings:  float32 {shape}")
    for record in saved.taught_from:
        print_result(f"Taught from: {printable(json.dumps(record, ensure_ascii=False))}")
    prompts = Counter(saved.names if saved.merged else ())
    for number, label in enumerate(saved.labels):
        note = f"  ({prompts[label]:,} prompts)" if prompts[label] > 1 else ""
        print_result(f"{number:>6}  {printable(label)}{note}")
