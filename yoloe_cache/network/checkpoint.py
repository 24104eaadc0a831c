"""A checkpoint of either family, loaded with torch."""

from abc import ABC, abstractmethod
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch

from yoloe_cache import bundled, families
from yoloe_cache.media.letterbox import input_size
from yoloe_cache.media.pictures import Picture
from yoloe_cache.network.errors import NeedsUltralyticsError
from yoloe_cache.network.graph_backbone import graph_input
from yoloe_cache.network.resizing import RESIZINGS
from yoloe_cache.network.torch_backbone import TorchBackbone
from yoloe_cache.upstream import YOLOE, Network, ThreadPoolGuard, networks, split
from yoloe_cache.vocabulary.text_layer import TextLayer
from yoloe_cache.vocabulary.vocabulary import Vocabulary
from yoloe_cache.weights import hub

DEFAULT_IMGSZ = 640
MERGED_FLAG = "merges_equal_names"  # A plain attribute of the network, so that a checkpoint loads without us.
INPUT_TOLERANCE = 1e-3  # The mean difference between our input and that of a checkpoint's processor.


class Checkpoint(ABC):
    family: families.Family
    network: Network
    encoder: str  # The name of the text encoder that it was trained with.
    stride: int
    imgsz: list[int]
    text_layer = TextLayer([])
    classes: Vocabulary | None = None  # Those that were saved with it.

    def __init__(self, path: Path) -> None:
        self._guard = ThreadPoolGuard()
        self._load(path)

    @abstractmethod
    def _load(self, path: Path) -> None: ...

    @abstractmethod
    def backbone(self, device: str | int | None, without_nms: bool) -> TorchBackbone: ...


class YoloeCheckpoint(Checkpoint):
    """A .pt file."""

    family = families.YOLOE

    def _load(self, path: Path) -> None:
        try:
            model = YOLOE(path)
        except OSError:
            raise
        except Exception as error:  # Unpickling a damaged or foreign file can raise anything.
            raise ValueError(f"Can't load the model {path}: {error}") from error
        self.network = model.model
        if not networks.is_network(self.network):
            raise ValueError(f"{path} is a {type(self.network).__name__}, not a YOLOE model.")
        if reason := networks.why_classes_are_fixed(self.network):
            raise NeedsUltralyticsError(f"The classes of {path} can't change: {reason}.")
        self.encoder = networks.encoder_name(self.network)
        self.stride = networks.stride_of(self.network)
        self.imgsz = input_size(model.overrides.get("imgsz") or DEFAULT_IMGSZ, self.stride)
        self.text_layer = TextLayer(networks.text_layer_weights(self.network))
        self.classes = classes_of(self.network) if networks.has_prompts(self.network) else None

    def backbone(self, device: str | int | None, without_nms: bool) -> TorchBackbone:
        return yoloe_backbone(split.inference_copy(self.network, device, without_nms))


class OwlCheckpoint(Checkpoint):
    """A folder of transformers' OWL-ViT or OWLv2."""

    encoder = families.OWL_ENCODER

    def _load(self, path: Path) -> None:
        from yoloe_cache.upstream import owl  # transformers takes seconds to import.

        self.family = hub.family_of(path)
        try:
            self.network, processor = owl.load(path)
        except Exception as error:  # transformers, safetensors and torch each have errors of their own.
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(f"Can't load the model {path}: {cause}") from error
        images, vision = processor.image_processor, self.network.config.vision_config
        self.stride, self.imgsz = vision.patch_size, [vision.image_size] * 2
        probe = Picture(bundled.PICTURE).pixels
        theirs = images(probe[..., ::-1].copy(), return_tensors="pt").pixel_values
        ours = torch.from_numpy(graph_input(RESIZINGS[self.family.resizing].fit(probe, self.imgsz, 1)))
        ours = owl.Patches(self.network).normalized(ours)
        if ours.shape != theirs.shape or (ours - theirs).abs().mean() > INPUT_TOLERANCE:
            raise ValueError(f"{path} has a processor that resizes pictures otherwise than its family's.")

    def backbone(self, device: str | int | None, without_nms: bool) -> TorchBackbone:
        from yoloe_cache.upstream import owl

        chosen = split.chosen_device(device)
        network = self.network if chosen.type == "cpu" else deepcopy(self.network).to(chosen)
        return TorchBackbone(network, owl.Patches(network), owl.Heads(network))


def yoloe_backbone(fused: Network, compile_mode: bool | str = False) -> TorchBackbone:
    pyramid = split.Pyramid(fused)
    return TorchBackbone(
        fused, pyramid.compiled(compile_mode) if compile_mode else pyramid, split.Branches(fused)
    )


def classes_of(network: Network) -> Vocabulary:
    """Return the classes set on a network. With no embeddings, as in Ultralytics, they match nothing."""
    names = networks.names_of(network)
    if (embeddings := networks.prompts_of(network)) is None:
        embeddings = torch.zeros(1, len(names), networks.embedding_width(network))
    rows = np.array(embeddings[0].detach().float().cpu().numpy())
    return Vocabulary(names, rows, getattr(network, MERGED_FLAG, False))
