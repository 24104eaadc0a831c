"""Precision-recall curves, as a picture."""

from pathlib import Path

from cache_core.files import replacing
from cache_core.installs import needing_extra
from yoloe_cache.teaching.matching import RECALL_STEPS
from yoloe_cache.teaching.scores import Scores

SUFFIXES = (".png", ".svg", ".pdf")
MAX_NAMED = 10  # As many as there are colours. Classes with fewer objects than these are grey.


def check_can_draw(file: Path) -> None:
    if file.suffix.lower() not in SUFFIXES:
        raise ValueError(f"Curves are saved as {', '.join(SUFFIXES)}, not as {file.name!r}.")
    with needing_extra("plots", "Drawing curves"):
        import matplotlib  # noqa: F401


def draw_curves(scores: Scores, file: Path) -> None:
    """Draw each class's curve, with a dot where its `conf` puts it."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), dpi=150, layout="constrained")
    axes = figure.add_subplot(xlabel="Recall", ylabel="Precision", xlim=(0, 1.02), ylim=(0, 1.02))
    axes.set_title(f"{scores.pictures:,} pictures, IoU 0.5. Dots mark the thresholds in use.")
    axes.grid(alpha=0.3)
    names = sorted((name for name in scores if scores[name].objects), key=lambda name: -scores[name].objects)
    for name in names[MAX_NAMED:]:
        axes.plot(RECALL_STEPS, scores[name].curve, color="0.8", linewidth=0.7)
    lines, labels = [], []
    for name in names[:MAX_NAMED]:
        one = scores[name]
        lines += axes.plot(RECALL_STEPS, one.curve)
        labels.append(f"{name[:40]} (AP50 {one.ap50:.2f})")
        axes.plot(one.recall, one.precision, "o", color=lines[-1].get_color(), clip_on=False)
    for text in figure.legend(lines, labels, loc="outside right upper").get_texts():
        text.set_parse_math(False)  # A name may have dollar signs.
    file.parent.mkdir(parents=True, exist_ok=True)
    with replacing(file) as draft:
        figure.savefig(draft, format=file.suffix[1:].lower())
