"""`index`: keep each photo's likeliest objects, for `search`."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from cache_core.console import ModelCommand, option_group
from yoloe_cache.cli.classes import ClassOptions, class_options, embeddings_option
from yoloe_cache.cli.detector import RUNTIME_OPTIONS, DetectorOptions
from yoloe_cache.cli.options import exclude_option, media_options, overlap_option, ray_option, tile_option
from yoloe_cache.media.kinds import Clip

if TYPE_CHECKING:
    from yoloe_cache.search.index import PhotoIndex


@dataclass(frozen=True)
class IndexOptions(DetectorOptions):
    folder: Path

    def open(self) -> "PhotoIndex":
        from yoloe_cache.search.index import PhotoIndex

        (detector := self.lazy()).prepare()
        names = "runtime", "encoder", "cache", "device", "nms", "budget"
        return PhotoIndex(self.folder, self.model or None, **{name: vars(detector)[name] for name in names})


index_options = option_group(
    "archive",
    IndexOptions,
    click.option(
        "--index", "folder", type=click.Path(path_type=Path), metavar="DIR", required=True, help="Its folder."
    ),
    click.option(
        "--model",
        default="",
        help="A checkpoint or an exported folder, as for detect. [default: the index's, or yoloe-11s-seg.pt]",
    ),
    *RUNTIME_OPTIONS,
)


@click.command(cls=ModelCommand)
@click.argument("given", metavar="SOURCE...", nargs=-1, required=True)
@index_options
@class_options
@embeddings_option
@click.option(
    "--objects",
    type=click.IntRange(1),
    help="How many to keep of an image or tile. [default: the index's, or 80 for YOLOE and 192 for OWL]",
)
@tile_option
@overlap_option
@exclude_option
@media_options
@ray_option
def index(
    given: tuple[str, ...],
    archive: IndexOptions,
    wanted: ClassOptions,
    embeddings: Path | None,
    exclude: tuple[str, ...],
    clip: Clip,
    ray: str | None,
    **chosen: float | None,
) -> None:
    """Index images and videos, so that `search` can find any text in them.

    It takes the sources that `detect` takes. Run it again to follow new, changed, moved and deleted files:
    the index remembers the model, the classes and the settings, except --start, --end, --exclude and --ray.
    Classes are optional, and make sure that objects of those kinds are kept.
    """
    from yoloe_cache.cli import report

    if chosen["overlap"] and not chosen["tile"]:
        raise click.UsageError("--overlap needs --tile.")
    is_default = click.get_current_context().get_parameter_source("stride") is ParameterSource.DEFAULT
    chosen |= vars(clip) | {"imgsz": wanted.imgsz, "stride": None if is_default else clip.stride}
    settings = {name: value for name, value in chosen.items() if value is not None}
    classes, start = wanted.read_unless(embeddings) or embeddings, time.perf_counter()
    with report.progress_bar() as progress:
        update = archive.open().update(
            given, classes, template=wanted.template, exclude=exclude, ray=ray, progress=progress, **settings
        )
    for path, cause in update.skipped.items():
        report.print_fault(path, cause, as_json=False)
    counts = vars(update) | {"indexed": 0, "skipped": len(update.skipped)}
    others = (f"{title.capitalize()}: {count:,}." for title, count in counts.items() if count)
    click.echo(
        " ".join([f"Indexed: {update.indexed:,} in {time.perf_counter() - start:.1f} s.", *others]), err=True
    )
    if update.skipped:
        raise click.exceptions.Exit(1)
