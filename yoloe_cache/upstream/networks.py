"""Reading a network: its classes, its encoder, and which weights it has."""

import hashlib
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from torch import Tensor, nn
from ultralytics.nn.autobackend import check_class_names
from ultralytics.nn.tasks import YOLOEModel

from cache_core.digests import Digests
from yoloe_cache.fingerprint import USUAL_ENCODER, Fingerprint
from yoloe_cache.upstream import YOLOE, Network

_MASK_PARTS = ("proto", "cv5", "one2one_cv5")


def is_network(model: object) -> bool:
    return isinstance(model, YOLOEModel)


def head_of(network: Network) -> Any:
    return network.model[-1]


def embedding_width(network: Network) -> int:
    return int(head_of(network).embed)


def prompts_of(network: Network) -> Tensor | None:
    """Return the embeddings that are set on the network, as (1, prompts, dimensions)."""
    return getattr(network, "pe", None)


def has_prompts(network: Network) -> bool:
    return prompts_of(network) is not None


def replace_prompts(network: Network, embeddings: Tensor) -> None:
    """Set the network's embeddings, and leave its names as they are."""
    network.pe = embeddings


def export_to_working_folder(network: Network, checkpoint: Path) -> None:
    """Send exports to the working folder if they would land beside this checkpoint."""
    if getattr(network, "pt_path", None) == str(checkpoint):
        network.pt_path = checkpoint.name


def locate_config(network: Network, config: Path) -> None:
    """Tell trainers where the network's YAML file is, if it has the name of `config`."""
    if Path(network.yaml.get("yaml_file", "")).name == config.name:
        network.yaml["yaml_file"] = str(config)


def contrastive_heads(network: Network) -> list[nn.ModuleList]:
    """Return each branch's modules that compare a level's features with the embeddings."""
    return [heads for name in ("cv4", "one2one_cv4") if (heads := getattr(head_of(network), name, None))]


def names_of(network: Network) -> list[str]:
    return list(check_class_names(network.names).values())


def renamed_class(names: list[str]) -> tuple[str, str] | None:
    """Return the first ImageNet id that Ultralytics would swap for a word, with that word."""
    if not names[0].startswith("n0"):
        return None
    pairs = zip(names, check_class_names(names).values(), strict=True)
    return next(((name, word) for name, word in pairs if name != word), None)


def encoder_name(network: Network) -> str:
    return str(getattr(network, "text_model", USUAL_ENCODER))


def stride_of(network: Network) -> int:
    return max(int(network.stride.max()), 32)


def why_classes_are_fixed(network: Network) -> str | None:
    if hasattr(head_of(network), "lrpc"):
        return "it is prompt-free"
    if head_of(network).is_fused:
        return "they are fused into its weights, as fine-tuning and get_vocab do"
    return None


def npz_model_name(model: YOLOE) -> str:
    """Return the name that Ultralytics writes into an NPZ file, and expects to find there."""
    return str(model._prompt_embedding_model())


def text_layer_weights(network: Network) -> list[NDArray[Any]]:
    """Return the weights that `TextLayer` takes, in its order. A fused head has none."""
    return [weight.detach().float().cpu().numpy() for weight in head_of(network).reprta.parameters()]


def remembered_fingerprint(network: Network, digests: Digests, state_of_file: str) -> Fingerprint:
    """Return the fingerprint of a freshly loaded network, hashing it once for each state of its file."""
    text = digests.remember("checkpoint", state_of_file, lambda: " ".join(fingerprint_of(network)))
    return Fingerprint(*text.split())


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
