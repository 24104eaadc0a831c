"""Score the `shapes` model on scenes it has not seen: `python -m training.score_shapes`."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import click

from training.shapes import HELD_OUT, NAMES, write_dataset
from yoloe_cache import CachedYOLOE

REQUIRED_MAP50 = 0.9


def score(names: Sequence[str], count: int, seed: int) -> tuple[float, float]:
    """Box and mask mAP50 on `count` new scenes that hold only `names`."""
    with tempfile.TemporaryDirectory() as folder:
        data = write_dataset(Path(folder, "data"), count, seed, names)
        model = CachedYOLOE("shapes", cache="memory://")
        metrics = model.val(data=str(data), project=folder, plots=False, verbose=False)
    return float(metrics.box.map50), float(metrics.seg.map50)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--count", type=click.IntRange(1), default=200, help="Scenes for each score.")
@click.option("--seed", default=1, help="Seed for the scenes. Training uses 0.")
def main(count: int, seed: int) -> None:
    trained, held_out = score(NAMES, count, seed), score(HELD_OUT, count, seed)
    for title, (box, mask) in (("Trained names", trained), ("Held-out pairs", held_out)):
        click.echo(f"{title:<14}  box mAP50 {box:.3f}  mask mAP50 {mask:.3f}")
    if min(trained) < REQUIRED_MAP50:
        raise click.ClickException(f"The trained names must score at least {REQUIRED_MAP50}.")


if __name__ == "__main__":
    main()
