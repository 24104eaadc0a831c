"""`search`: ask an index for any text, or for things like a picture."""

import json
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cache_core.console import ModelCommand, json_option, one_line, print_result, printable, results_stream
from cache_core.files import user_path
from yoloe_cache.cli.classes import ClassOptions, classes_file_option, embeddings_option, template_option
from yoloe_cache.cli.index import IndexOptions, index_options
from yoloe_cache.cli.options import class_conf_option, conf_option, format_option, save_dir_option
from yoloe_cache.labelling.formats import FORMATS
from yoloe_cache.media.kinds import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from yoloe_cache.media.source_lists import as_list, refuse_address
from yoloe_cache.vocabulary.names import tidy
from yoloe_cache.vocabulary.prompts import Prompts, read_prompts

if TYPE_CHECKING:
    from yoloe_cache.search.ranking import Match
    from yoloe_cache.search.verifying import Recall


@click.command(cls=ModelCommand)
@click.argument("texts", metavar="[TEXT]...", nargs=-1)
@click.option(
    "--like",
    "examples",
    multiple=True,
    metavar="PICTURE[:BOX]",
    help="A crop of the thing, or a photo with left,top,right,bottom around it. Repeat it for more.",
)
@classes_file_option
@embeddings_option
@template_option
@click.option("--top", type=click.IntRange(1), metavar="N", help="How many images to give. [default: 20]")
@click.option("--all", "wants_all", is_flag=True, help="Give every image that matches.")
@conf_option
@class_conf_option
@click.option("--verify", is_flag=True, help="Run the detector on a shortlist, and report what it finds.")
@click.option(
    "--recall",
    "sample",
    type=click.IntRange(1),
    metavar="N",
    help="Instead, run the detector on N indexed images, and say what share of its finds a search has.",
)
@json_option
@click.option("--paths", "as_paths", is_flag=True, help="Print only the files' paths, for `detect -`.")
@save_dir_option
@format_option
@index_options
def search(
    texts: tuple[str, ...],
    examples: tuple[str, ...],
    classes_file: Path | None,
    embeddings: Path | None,
    template: str | None,
    top: int | None,
    wants_all: bool,
    conf: float | None,
    class_conf: tuple[tuple[str, float], ...],
    verify: bool,
    sample: int | None,
    as_json: bool,
    as_paths: bool,
    save_dir: Path | None,
    formats: tuple[str, ...],
    archive: IndexOptions,
) -> None:
    """Find the indexed images that show any of the texts or examples, best first.

    Results are approximate unless you --verify. If a part of the index is damaged, the rest is searched, and
    the exit status is 1.
    """
    if sum(map(bool, [texts or examples, classes_file, embeddings])) != 1:
        raise click.UsageError(
            "Say what to look for, with one of: texts and --like, --classes-file, --embeddings."
        )
    if as_paths and (as_json or sample):
        raise click.UsageError("--paths prints paths alone, so it takes no --json or --recall.")
    if top and wants_all:
        raise click.UsageError("Give --top or --all, not both.")
    if sample and (top or wants_all or save_dir):
        raise click.UsageError("--recall only measures, so it takes no --top, --all or --save-dir.")
    if formats and not save_dir:
        raise click.UsageError("--format needs --save-dir.")
    if files := [text for text in texts if _names_a_file(text)]:
        raise click.UsageError(f"{files[0]} names a picture or a video. To search by a picture, use --like.")
    if not verify and (masked := [name for name in formats if FORMATS[name].needs_masks]):
        raise click.UsageError(f"An index has no masks, so {masked[0]} needs --verify.")
    names = ",".join(text.strip().removesuffix(",") for text in texts) if texts else None
    options = ClassOptions(names, classes_file, template, None)
    wanted: Prompts | Path | None
    if examples:
        wanted = _with_examples(options.read() or {}, examples)
    else:
        wanted = options.given(embeddings) if save_dir else options.read() or embeddings
    index = archive.open()
    assert wanted
    settings: dict[str, Any] = {"class_conf": dict(class_conf)} | ({} if conf is None else {"conf": conf})
    top = None if wants_all else top or 20
    with _failing_on_damage():
        if index.is_empty():  # The search still runs, to check its classes and clear its output folder.
            click.echo("The index is empty. Add photos to it with `yoloe-cache index`.", err=True)
        if sample:
            _print_recall(index.recall(wanted, sample, template=template, **settings), as_json)
            return
        if save_dir:
            from yoloe_cache.cli.report import print_fault
            from yoloe_cache.search.saving import save_search

            settings |= {"template": template, "on_skip": partial(print_fault, as_json=False)}
            matches = save_search(index, wanted, save_dir, formats, top, verify=verify, **settings)
        else:
            matches = index.search(wanted, top, verify=verify, template=template, **settings)
        if as_paths:
            _print_paths(matches)
        else:
            _print_matches(matches, as_json)
        if not matches and not index.is_empty():
            least = index.model.detector(verify).settings().conf if conf is None else conf
            click.echo(f"Nothing matches with a confidence above {least:g}.", err=True)
        elif len(matches) == top:
            click.echo(f"These are the best {top:,}. For more, give --top or --all.", err=True)


def _names_a_file(text: str) -> bool:
    return any(
        Path(name).suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES
        for name in (text, text.rpartition(":")[0])
    )


def _with_examples(texts: Mapping[str, list[Any]], examples: tuple[str, ...]) -> dict[str, list[Any]]:
    """Add each example to the classes, under a label made of its file's name."""
    classes = dict(texts)
    for typed in dict.fromkeys(examples):
        image, box = _picture_and_box(typed)
        label = tidy(f"like {printable(image.stem)}")
        classes[label] = [*classes.get(label, []), {"image": image, "boxes": box}]
    read_prompts(classes)
    return classes


def _picture_and_box(typed: str) -> tuple[Path, list[float] | None]:
    """Split off the box. A name may hold a colon too, so a file of the whole name comes first."""
    name, _, numbers = typed.rpartition(":")
    refuse_address(typed, "--like")
    if os.path.exists(whole := user_path(typed)):  # noqa: PTH110 (pathlib's raises for a long name)
        return whole, None
    if not name or not os.path.exists(image := user_path(name)):  # noqa: PTH110
        raise click.BadParameter(
            f"{name if ',' in numbers and name else typed} does not exist.", param_hint="--like"
        )
    try:
        left, top, right, bottom = map(float, numbers.strip("[]() ").split(","))
    except ValueError:
        problem = f"a box is four numbers of pixels, left,top,right,bottom, not {numbers!r}."
        raise click.BadParameter(problem, param_hint="--like") from None
    return image, [left, top, right, bottom]


@contextmanager
def _failing_on_damage() -> Iterator[None]:
    """Report a damaged index as an error, but only once the results from the rest of it are out."""
    from yoloe_cache.search.folder import DamagedIndexWarning

    damage, show = list[object](), warnings.showwarning
    with warnings.catch_warnings(action="always", category=DamagedIndexWarning):
        warnings.showwarning = lambda message, kind, *rest: (
            damage.append(message) if kind is DamagedIndexWarning else show(message, kind, *rest)
        )
        yield
    for message in damage:
        click.echo(printable(f"Error: {one_line(message)}"), err=True)
    if damage:
        raise click.exceptions.Exit(1)


def _print_matches(matches: list["Match"], as_json: bool) -> None:
    from yoloe_cache.cli import report
    from yoloe_cache.labelling.labelled import record_of
    from yoloe_cache.media.sources import Source

    for match in matches:
        record = record_of(Source(match.path, "", ""), match.frame, match.seconds, match.detections)
        report.print_frame(record, as_json, prefix=f"{match.score:.2f}  ")


def _print_paths(matches: list["Match"]) -> None:
    """Print each file once, as the bytes of its name. A terminal gets them spelt out instead."""
    paths = list(dict.fromkeys(match.path for match in matches))
    if (stream := results_stream()).isatty():
        for path in paths:
            print_result(printable(path))
    else:
        click.echo(as_list(paths), stream, nl=False)


def _print_recall(recall: "Recall", as_json: bool) -> None:
    sampled, detected, found, shortlisted = recall
    if as_json:
        print_result(json.dumps(recall._asdict()))
    elif not detected:
        print_result(f"detect finds nothing in {sampled:,} images. Try more images, or something commoner.")
    else:
        print_result(
            f"detect finds something in {detected:,} of {sampled:,} images. Of those, search finds {found:,} "
            f"({found / detected:.1%}), and with --verify {shortlisted:,} ({shortlisted / detected:.1%})."
        )
