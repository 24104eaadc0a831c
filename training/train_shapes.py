"""Train the `shapes` model on the CPU and write its files: `python -m training.train_shapes`.

First a narrow YOLOE-v8 and a tiny text tower learn together from drawn scenes. Then the visual-prompt
encoder alone learns to turn a box into the text embedding of what is inside it.
"""

import copy
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click
import cv2
import numpy as np
import torch
import torch.nn.functional as F
import ultralytics
import yaml
from numpy.typing import NDArray
from open_clip.tokenizer import SimpleTokenizer
from open_clip.transformer import TextTransformer
from torch import Tensor
from ultralytics.cfg import get_cfg
from ultralytics.data.augment import LoadVisualPrompt
from ultralytics.nn.tasks import YOLOESegModel, yaml_model_load
from ultralytics.utils.ops import xyxy2xywh

from training.shapes import NAMES, Scene, Shape, draw_scene, fill_polygon, sample_scene
from yoloe_cache.encoder.tower import TextTower

IMGSZ = 160
BATCH = 8
TEXT_HEADS = 2
# Width and height of what `predict` makes of 4:3, 16:9, upright and square pictures.
CANVASES = ((IMGSZ, 128), (IMGSZ, 96), (128, IMGSZ), (IMGSZ, IMGSZ))
TEMPLATES = ("{}", "{}", "{}", "{}", "a {}", "a photo of a {}")
NONSENSE_PROMPTS = 3


def model_config() -> dict[str, Any]:
    stock = yaml_model_load("yoloe-v8n-seg.yaml")
    config = {"nc": stock["nc"], "depth_multiple": 0.33, "width_multiple": 0.125, "text_model": "shapes:toy"}
    return config | {"backbone": stock["backbone"], "head": stock["head"]}


def build_detector() -> YOLOESegModel:
    return YOLOESegModel(copy.deepcopy(model_config()) | {"yaml_file": "shapes-seg.yaml"}, verbose=False)


def use_channels_last(detector: YOLOESegModel) -> None:
    """Keep gradients in that layout too: batch norm's backward pass is slow on a mix of layouts."""

    def hook(_module: torch.nn.Module, _inputs: object, output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))

    for module in detector.to(memory_format=torch.channels_last).modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.register_forward_hook(hook)


def photograph(rng: np.random.Generator, width: int, height: int) -> Scene:
    """A scene as the network meets it: drawn larger, perhaps noisy and compressed, then letterboxed."""
    inner = np.array([width, height]) - rng.integers(0, 33, 2) * (rng.random(2) < 0.5)
    drawn = (inner * rng.uniform(1, 2)).astype(int)
    scene = draw_scene(rng, NAMES, *drawn.tolist())
    image: NDArray[Any] = scene.image
    if rng.random() < 0.4:
        _, jpeg = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(35, 96))])
        image = np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))
    image = cv2.resize(image, inner.tolist())
    if rng.random() < 0.2:
        image = (image + rng.integers(-12, 13, image.shape, dtype=np.int16)).clip(0, 255)
    left, top = corner = (np.array([width, height]) - inner) // 2
    canvas = np.full((height, width, 3), 114, np.uint8)
    canvas[top : top + inner[1], left : left + inner[0]] = image
    moved = (Shape(s.name, (s.polygon * inner / drawn + corner).astype(np.float32)) for s in scene.objects)
    return Scene(canvas, tuple(moved))


def draw_batch(rng: np.random.Generator) -> tuple[list[Scene], Tensor]:
    width, height = CANVASES[rng.integers(len(CANVASES))]
    scenes = [photograph(rng, width, height) for _ in range(BATCH)]
    rgb = np.stack([cv2.cvtColor(scene.image, cv2.COLOR_BGR2RGB) for scene in scenes])
    return scenes, torch.from_numpy(rgb).permute(0, 3, 1, 2) / 255


def labels_for(scenes: list[Scene], names: list[str]) -> dict[str, Tensor]:
    """Targets for Ultralytics' loss. A shape that nobody asked for counts as background."""
    height, width = scenes[0].image.shape[:2]
    masks = np.zeros((len(scenes), height, width), np.uint8)
    rows = []
    for index, scene in enumerate(scenes):
        for number, shape in enumerate((s for s in scene.objects if s.name in names), start=1):
            fill_polygon(masks[index], shape.polygon + np.float32(0.5), [number], smooth=False)
            rows.append((index, names.index(shape.name), *shape.box))
    table = torch.tensor(rows).view(-1, 6)
    return {
        "batch_idx": table[:, 0],
        "cls": table[:, 1],
        "bboxes": xyxy2xywh(table[:, 2:]) / torch.tensor([width, height, width, height]),
        # Masks are predicted in cells of 4 pixels. The half-pixel shift above puts pixel 2 at the centre.
        "masks": torch.from_numpy(masks[:, 2::4, 2::4]),
    }


def encode(tower: TextTransformer, tokens: Tensor) -> Tensor:
    return F.normalize(tower(tokens), dim=-1)[None]


def optimise(groups: Iterable[dict[str, Any]], steps: int, next_loss: Callable[[], Tensor]) -> None:
    optimiser = torch.optim.AdamW(groups, weight_decay=0.02, fused=True)
    peaks = [group["lr"] for group in optimiser.param_groups]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, peaks, total_steps=steps, pct_start=0.1)
    parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
    start, losses = time.perf_counter(), []
    for step in range(1, steps + 1):
        loss = next_loss()
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 10.0)
        optimiser.step()
        schedule.step()
        losses.append(loss.item())
        if step % 100 == 0 or step == steps:
            seconds = time.perf_counter() - start
            click.echo(f"step {step}/{steps}  loss {np.mean(losses[-100:]):.3f}  {seconds:.0f} s")


def train_text_prompts(
    detector: YOLOESegModel, tower: TextTransformer, rng: np.random.Generator, steps: int
) -> None:
    tokenizer = SimpleTokenizer()
    head = detector.model[-1]
    detector.args = get_cfg(overrides={"cls": 1.5})  # Telling names apart is slower to learn than boxes.

    def next_loss() -> Tensor:
        scenes, images = draw_batch(rng)
        # Mostly long lists: a shape left off the list teaches nothing about boxes or masks.
        count = rng.integers(1 if rng.random() < 0.1 else len(NAMES) - 3, len(NAMES) + 1)
        names = rng.permutation(NAMES)[:count].tolist()
        # Random words match nothing, so that a name the model doesn't know finds nothing.
        words = rng.integers(tokenizer.sot_token_id, size=(NONSENSE_PROMPTS, 2)).tolist()
        nonsense = [tokenizer.decode(tokens[: rng.integers(1, 3)]) for tokens in words]
        prompts = [rng.choice(TEMPLATES).format(name) for name in names + nonsense]
        text = encode(tower, tokenizer(prompts))
        outputs = detector.predict(images, tpe=text)
        # The criterion fixes its class count when it is built, and the count changes with each batch.
        loss: Tensor = detector.init_criterion()(outputs, labels_for(scenes, names))[0]
        return loss.sum() / BATCH

    # Every score depends on the same few text vectors, so they get a gentler rate.
    text_side = [*tower.parameters(), *head.reprta.parameters()]
    image_side = [value for name, value in detector.named_parameters() if ".reprta." not in name]
    detector.train()
    optimise([{"params": image_side, "lr": 4e-3}, {"params": text_side, "lr": 1e-3}], steps, next_loss)


def train_visual_prompts(
    detector: YOLOESegModel, tower: TextTransformer, rng: np.random.Generator, steps: int
) -> None:
    head = detector.model[-1]
    detector.eval().requires_grad_(False)
    head.savpe.train().requires_grad_(True)
    with torch.no_grad():
        targets = head.get_tpe(encode(tower, SimpleTokenizer()(list(NAMES))))[0]

    def next_loss() -> Tensor:
        scenes, images = draw_batch(rng)
        masks, classes = [], []
        for scene in scenes:
            shapes = [scene.objects[index] for index in rng.permutation(len(scene.objects))[[0, -1]]]
            boxes = np.array([shape.box for shape in shapes])
            # People draw boxes loosely.
            boxes += np.tile(boxes[:, 2:] - boxes[:, :2], 2) * rng.normal(0, 0.06, boxes.shape)
            masks.append(LoadVisualPrompt().get_visuals([0, 1], images.shape[2:], bboxes=boxes))
            classes.append([NAMES.index(shape.name) for shape in shapes])
        vectors = head.savpe(neck_features(detector, images), torch.stack(masks).float())
        errors: Tensor = vectors - targets[torch.tensor(classes)]
        return errors.square().sum(-1).mean()

    optimise([{"params": list(head.savpe.parameters()), "lr": 4e-3}], steps, next_loss)


def neck_features(detector: YOLOESegModel, images: Tensor) -> list[Tensor]:
    """The head's inputs. `get_visual_pe` runs in inference mode, so nothing can be trained through it."""
    outputs = {-1: images}  # A layer names its sources by index, and -1 is the latest.
    for layer in detector.model[:-1]:
        source = outputs[layer.f] if isinstance(layer.f, int) else [outputs[i] for i in layer.f]
        outputs[-1] = outputs[layer.i] = layer(source)
    return [outputs[index] for index in detector.model[-1].f]


def save(detector: YOLOESegModel, tower: TextTransformer, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # A fresh model carries nothing from training. Its class names stay as placeholders, because
    # `set_classes` does nothing when it is given the names that a model already has.
    clean = build_detector()
    clean.load_state_dict(detector.state_dict())
    clean.task = "segment"
    clean.args = {"task": "segment", "imgsz": IMGSZ}
    checkpoint = {
        "model": clean.eval().half().requires_grad_(False),
        "train_args": clean.args,
        "epoch": -1,
        "version": ultralytics.__version__,
        "license": "AGPL-3.0",
    }
    torch.save(checkpoint, folder / "shapes-seg.pt")
    config = yaml.safe_dump(model_config(), sort_keys=False, default_flow_style=None)
    (folder / "shapes-seg.yaml").write_text(
        f"# Derived from Ultralytics' yoloe-v8-seg.yaml (AGPL-3.0).\n{config}"
    )
    weights = {name: weight.half().numpy() for name, weight in tower.state_dict().items()}
    TextTower(weights, heads=TEXT_HEADS, activation="gelu").save(folder / "shapes-text.safetensors")
    cv2.imwrite(str(folder / "shapes.jpg"), sample_scene().image)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default="assets", help="Folder.")
@click.option("--steps", type=click.IntRange(20), default=3000, help="Steps with text prompts.")
@click.option("--visual-steps", type=click.IntRange(20), default=1000, help="Steps with visual prompts.")
@click.option("--threads", type=click.IntRange(1), default=1, help="CPU threads.")
@click.option("--seed", default=0, help="Seed for the weights and the scenes.")
def main(out: Path, steps: int, visual_steps: int, threads: int, seed: int) -> None:
    torch.set_num_threads(threads)
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    detector = build_detector()
    use_channels_last(detector)
    # CLIP's 49,408 tokens make up nearly all of the tower, so its width sets the file's size.
    tower = TextTransformer(width=16, heads=TEXT_HEADS, layers=2, output_dim=512)
    train_text_prompts(detector, tower, rng, steps)
    train_visual_prompts(detector, tower, rng, visual_steps)
    save(detector, tower, out)


if __name__ == "__main__":
    main()
