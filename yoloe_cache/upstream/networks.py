"""Reading a network: its classes, its encoder, and which weights it has."""

import hashlib
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from torch import Tensor, nn
from ultralytics.nn.autobackend import check_class_names
from ultralytics.nn.tasks import YOLOEModel

from yoloe_cache.fingerprint import Fingerprint
from yoloe_cache.upstream import YOLOE, Network

_MASK_PARTS = ("proto", "cv5", "one2one_cv5")


def is_network(model: object) -> bool:
    return isinstance(model, YOLOEModel)


def head_of(network: Network) -> Any:
    return network.model[-1]


def embedding_width(network: Network) -> int:
    return int(head_of(network).embed)


def prompts_of(network: Network) -> Tensor | None:
    """The embeddings that are set on it, as (1, prompts, dimensions)."""
    return getattr(network, "pe", None)


def has_prompts(network: Network) -> bool:
    return prompts_of(network) is not None


def replace_prompts(network: Network, embeddings: Tensor) -> None:
    """Leaves the names as they are."""
    network.pe = embeddings


def export_to_working_folder(network: Network, checkpoint: Path) -> None:
    """Exports land beside the file that a network came from. If it is that one, they no longer do."""
    if getattr(network, "pt_path", None) == str(checkpoint):
        network.pt_path = checkpoint.name


def locate_config(network: Network, config: Path) -> None:
    """Trainers build their network from its YAML file. If that has this name, they find it here."""
    if Path(network.yaml.get("yaml_file", "")).name == config.name:
        network.yaml["yaml_file"] = str(config)


def contrastive_heads(network: Network) -> list[nn.ModuleList]:
    """For each branch, the modules that compare each level's features with the embeddings."""
    return [heads for name in ("cv4", "one2one_cv4") if (heads := getattr(head_of(network), name, None))]


def names_of(network: Network) -> list[str]:
    return list(check_class_names(network.names).values())


def renamed_class(names: list[str]) -> tuple[str, str] | None:
    """Ultralytics swaps ImageNet ids for words, if the list starts with one. This is the first it would."""
    if not names[0].startswith("n0"):
        return None
    pairs = zip(names, check_class_names(names).values(), strict=True)
    return next(((name, word) for name, word in pairs if name != word), None)


def encoder_name(network: Network) -> str:
    return str(getattr(network, "text_model", "mobileclip:blt"))


def stride_of(network: Network) -> int:
    return max(int(network.stride.max()), 32)


def why_classes_are_fixed(network: Network) -> str | None:
    if hasattr(head_of(network), "lrpc"):
        return "it is prompt-free"
    if head_of(network).is_fused:
        return "they are fused into its weights, as fine-tuning and get_vocab do"
    return None


def npz_model_name(model: YOLOE) -> str:
    """What Ultralytics writes into an NPZ file, and expects to find there."""
    return str(model._prompt_embedding_model())


def text_layer_weights(network: Network) -> list[NDArray[Any]]:
    """In the order of `TextLayer`. A fused head has none."""
    return [weight.detach().float().cpu().numpy() for weight in head_of(network).reprta.parameters()]


def fingerprint_of(network: Network) -> Fingerprint:
    everything, detector = hashlib.sha256(), hashlib.sha256()
    for name, tensor in sorted(network.state_dict().items()):
        if not tensor.is_floating_point():  # Batch counters, which change no output.
            continue
        digest = hashlib.sha256(f"{name} {tuple(tensor.shape)}".encode())
        digest.update(tensor.float().cpu().contiguous().numpy().data)
        everything.update(digest.digest())
        if not any(part in _MASK_PARTS for part in name.split(".")[2:3]):
            detector.update(digest.digest())
    return Fingerprint(everything.hexdigest(), detector.hexdigest())
