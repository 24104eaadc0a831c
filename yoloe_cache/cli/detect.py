"""`detect`: run a class list over images."""

import json
import time
from collections import Counter
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import Progress

from cache_core.console import json_option, printable
from cache_core.files import replacing
from yoloe_cache import npz
from yoloe_cache.cli.detector import DetectorOptions, classes_option, detector_options, timed_prompts

IMAGE_SUFFIXES = {".avif", ".bmp", ".jp2", ".jpeg", ".jpg", ".mpo", ".png", ".tif", ".tiff", ".webp"}
WRITABLE_SUFFIXES = IMAGE_SUFFIXES - {".mpo"}


@click.command()
@click.argument(
    "sources", metavar="SOURCE...", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path)
)
@classes_option
@click.option(
    "--embeddings", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="An NPZ file."
)
@detector_options
@click.option(
    "--conf", type=click.FloatRange(0, 1), default=0.25, show_default=True, help="Least confidence."
)
@click.option(
    "--imgsz", type=click.IntRange(32, 8192), help="The network's input size. [default: the model's]"
)
@click.option("--device", help="cpu, 0, cuda:1, mps... [default: a GPU if there is one]")
@json_option
@click.option(
    "--save-dir", type=click.Path(file_okay=False, path_type=Path), help="Save annotated images here."
)
def detect(
    sources: tuple[Path, ...],
    classes: list[str] | None,
    embeddings: Path | None,
    detector: DetectorOptions,
    as_json: bool,
    save_dir: Path | None,
    **settings: Any,
) -> None:
    """Find the named classes in images, or in folders of them."""
    if classes and embeddings:
        raise click.UsageError("Give --classes or --embeddings, not both.")
    if embeddings:
        npz.load_prompt_embeddings(embeddings)  # A bad file is refused before the seconds that torch takes.
    files = _images(sources)
    targets = _targets(files, save_dir) if save_dir else {}
    start = time.perf_counter()
    model = detector.load()
    from yoloe_cache import upstream

    if classes:
        summary = timed_prompts(model, lambda: model.set_classes(classes))
    elif embeddings:
        summary = timed_prompts(model, lambda: model.load_prompt_embeddings(embeddings))
    elif not upstream.has_classes(model):
        raise click.UsageError("Say what to look for, with --classes or --embeddings.")
    else:
        summary = "The model's own classes were used."
    settings = {name: value for name, value in settings.items() if value is not None}
    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as bar:
        for file in bar.track(files, description="Detecting"):
            image = upstream.imread(file)
            if image is None:
                raise ValueError(f"{file} is damaged or is not an image.")
            (result,) = model.predict(image, verbose=False, **settings)
            click.echo(_describe(file, result, as_json))
            if file in targets:
                targets[file].parent.mkdir(parents=True, exist_ok=True)
                with replacing(targets[file]) as draft:
                    result.save(str(draft))
    click.echo(f"{summary} Images: {len(files):,} in {time.perf_counter() - start:.1f} s.", err=True)


def _images(sources: tuple[Path, ...]) -> list[Path]:
    files = []
    for source in sources:
        inside = source.iterdir() if source.is_dir() else ()
        images = sorted(filter(_is_image, inside))
        if source.is_dir() and not images:
            raise ValueError(f"There are no images in {source}.")
        files += images or [source]
    return list(dict.fromkeys(files))


def _is_image(file: Path) -> bool:
    # Hidden files include the "._a.jpg" that macOS leaves beside "a.jpg".
    return file.suffix.lower() in IMAGE_SUFFIXES and not file.name.startswith(".") and not file.is_dir()


def _targets(files: list[Path], save_dir: Path) -> dict[Path, Path]:
    # OpenCV reads by content, but writes by suffix.
    targets = {
        file: save_dir / (file.name if file.suffix.lower() in WRITABLE_SUFFIXES else f"{file.name}.jpg")
        for file in files
    }
    if len({target.resolve() for target in targets.values()} - {file.resolve() for file in files}) < len(
        files
    ):
        raise ValueError(f"Saving to {save_dir} would write over an input, or two images to one name.")
    return targets


def _describe(file: Path, result: Any, as_json: bool) -> str:
    detections = [
        {"name": result.names[int(index)], "class": int(index), "confidence": confidence, "box": box}
        for *box, confidence, index in result.boxes.data.tolist()
    ]
    if as_json:
        return json.dumps({"source": str(file), "detections": detections})
    counts = Counter(detection["name"] for detection in detections)
    return printable(f"{file}: {', '.join(f'{n} {name}' for name, n in counts.items()) or 'nothing found'}")
