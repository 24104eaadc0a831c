"""A .pt file, loaded with torch."""

from pathlib import Path

import numpy as np
import torch

from yoloe_cache.media.letterbox import input_size
from yoloe_cache.network.errors import NeedsUltralyticsError
from yoloe_cache.network.torch_backbone import TorchBackbone
from yoloe_cache.upstream import YOLOE, Network, ThreadPoolGuard, networks
from yoloe_cache.upstream.split import inference_copy
from yoloe_cache.vocabulary.text_layer import TextLayer
from yoloe_cache.vocabulary.vocabulary import Vocabulary

DEFAULT_IMGSZ = 640
MERGED_FLAG = "merges_equal_names"  # A plain attribute of the network, so that a checkpoint loads without us.


class Checkpoint:
    def __init__(self, file: Path) -> None:
        self._guard = ThreadPoolGuard()
        try:
            model = YOLOE(file)
        except OSError:
            raise
        except Exception as error:  # Unpickling a damaged or foreign file can raise anything.
            raise ValueError(f"Can't load the model {file}: {error}") from error
        self.network: Network = model.model
        if not networks.is_network(self.network):
            raise ValueError(f"{file} is a {type(self.network).__name__}, not a YOLOE model.")
        if reason := networks.why_classes_are_fixed(self.network):
            raise NeedsUltralyticsError(f"The classes of {file} can't change: {reason}.")
        self.encoder = networks.encoder_name(self.network)
        self.stride = networks.stride_of(self.network)
        self.imgsz = input_size(model.overrides.get("imgsz") or DEFAULT_IMGSZ, self.stride)
        self.text_layer = TextLayer(networks.text_layer_weights(self.network))
        self.classes = classes_of(self.network) if networks.has_prompts(self.network) else None

    def backbone(self, device: str | int | None, without_nms: bool) -> TorchBackbone:
        return TorchBackbone(inference_copy(self.network, device, without_nms))


def classes_of(network: Network) -> Vocabulary:
    """Return the classes set on a network. With no embeddings, as in Ultralytics, they match nothing."""
    names = networks.names_of(network)
    if (embeddings := networks.prompts_of(network)) is None:
        embeddings = torch.zeros(1, len(names), networks.embedding_width(network))
    rows = np.array(embeddings[0].detach().float().cpu().numpy())
    return Vocabulary(names, rows, getattr(network, MERGED_FLAG, False))
