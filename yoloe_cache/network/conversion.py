"""Converting a checkpoint to ONNX graphs, and trusting them only after a check."""

from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from cache_core.stores.locations import MEMORY
from yoloe_cache import bundled
from yoloe_cache.media.pictures import Picture
from yoloe_cache.network import package
from yoloe_cache.network.backbone import Backbone, sigmoid
from yoloe_cache.network.checkpoint import Checkpoint
from yoloe_cache.network.errors import ConversionError
from yoloe_cache.network.graph_backbone import GraphBackbone
from yoloe_cache.network.torch_backbone import TorchBackbone
from yoloe_cache.runtimes.precision import full_precision
from yoloe_cache.upstream.networks import fingerprint_of
from yoloe_cache.upstream.tracing import traced
from yoloe_cache.vocabulary.vocabulary import Vocabulary

# In strides. They differ, so that a size which the trace took for a constant fails the check.
TRACED_SHAPE, CHECKED_SHAPE = (2, 3), (7, 5)
TOLERANCES = {"scores": 1e-3, "boxes": 0.25, "mask logits": 0.01}  # Boxes in pixels; logits by their spread.


def convert(checkpoint: Checkpoint, name: str, without_nms: bool, location: str = MEMORY) -> dict[str, bytes]:
    """Return the files of a `Package` that gives the checkpoint's results.

    The check leaves their optimised graphs in the cache at `location`.
    """
    with full_precision():
        original = checkpoint.backbone("cpu", without_nms)
        try:
            files = _graphs(original, checkpoint.stride)
            files[package.HEAD] = package.head_file(
                original.projections, checkpoint.text_layer, checkpoint.classes
            )
            files[package.MANIFEST] = _manifest(checkpoint, name, original, files).to_bytes()
            converted = GraphBackbone(package.Package.of_files(files), "onnx", location)
            expected, actual = (_probe(network, checkpoint.stride) for network in (original, converted))
            errors = {part: float(np.abs(actual[part] - expected[part]).max()) for part in expected}
        except Exception as error:  # The exporter and the runtime each have many of their own.
            raise ConversionError(str(error).strip().partition("\n")[0] or type(error).__name__) from error
    for part, difference in errors.items():
        if not difference <= TOLERANCES[part]:
            raise ConversionError(f"its {part} differ from the original's by {difference:.2g}")
    return files


def _manifest(
    checkpoint: Checkpoint, name: str, backbone: Backbone, files: Mapping[str, bytes]
) -> package.Manifest:
    classes = checkpoint.classes
    return package.Manifest(
        fingerprint=fingerprint_of(checkpoint.network),
        identity=backbone.identity,
        model=name,
        encoder=checkpoint.encoder,
        imgsz=checkpoint.imgsz,
        stride=checkpoint.stride,
        levels=len(backbone.projections),
        without_nms=backbone.without_nms,
        precision="float32",
        prompt_names=list(classes.prompt_names) if classes else [],
        merged=bool(classes and classes.merged),
        files=package.file_digests(files),
        family=checkpoint.family,
    )


class _FeaturesGraph(nn.Module):
    def __init__(self, backbone: TorchBackbone) -> None:
        super().__init__()
        self.pyramid, self.branches = backbone.pyramid, backbone.branches

    def forward(self, image: Tensor) -> list[Tensor]:
        pyramid = self.pyramid(image)
        for_masks = pyramid if self.branches.has_masks else []
        return [self.branches.boxes(pyramid), *self.branches.levels(pyramid), *for_masks]


class _MasksGraph(nn.Module):
    def __init__(self, backbone: TorchBackbone) -> None:
        super().__init__()
        self.branches = backbone.branches

    def forward(self, *pyramid: Tensor) -> Any:
        return self.branches.masks(pyramid)


@torch.no_grad()
def _graphs(backbone: TorchBackbone, stride: int) -> dict[str, bytes]:
    image, levels = torch.zeros(1, 3, *(stride * n for n in TRACED_SHAPE)), range(len(backbone.projections))
    maps = {f"pyramid{n}": {2: f"height{n}", 3: f"width{n}"} for n in levels if backbone.has_masks}
    outputs = {"boxes": {1: "anchors"}, **{f"features{n}": {1: f"anchors{n}"} for n in levels}, **maps}
    inputs = {"image": {2: "height", 3: "width"}}
    graphs = {package.FEATURES_GRAPH: traced(_FeaturesGraph(backbone), [image], inputs, outputs)}
    if backbone.has_masks:
        outputs = {"coefficients": {1: "anchors"}, "prototypes": {1: "rows", 2: "columns"}}
        graphs[package.MASKS_GRAPH] = traced(_MasksGraph(backbone), backbone.pyramid(image), maps, outputs)
    return graphs


def _probe(backbone: Backbone, stride: int) -> dict[str, Any]:
    height, width = (stride * n for n in CHECKED_SHAPE)
    (features,) = backbone.features(cv2.resize(Picture(bundled.PICTURE).pixels, (width, height))[None])
    embeddings = np.random.default_rng(0).standard_normal((16, backbone.projections[0].bias.size), np.float32)
    pairs = zip(features.levels, backbone.classifiers(Vocabulary(["probe"] * 16, embeddings)), strict=True)
    logits = np.concatenate([backbone.linear(level, *classifier) for level, classifier in pairs])
    # Centred, since random prompts score near 0, where the sigmoid would hide any error.
    results = {"scores": sigmoid(logits - np.median(logits)), "boxes": features.boxes}
    if masks := backbone.with_masks(features).masks:
        planes = masks.prototypes @ masks.coefficients[::16].T
        results["mask logits"] = planes / (planes.std() + 1e-6)
    return results
