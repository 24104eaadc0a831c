"""Locating a detector's weights, and identifying them by content."""

import hashlib
from pathlib import Path

from cache_core.files import user_path
from yoloe_cache import bundled, upstream, weights
from yoloe_cache.npz import Fingerprint


def locate_checkpoint(model: str | Path) -> Path | None:
    """The .pt file that a user means, downloaded if need be. None for what Ultralytics resolves itself."""
    name = str(model).strip()
    if name == bundled.MODEL_NAME:
        return bundled.CHECKPOINT
    if "://" in name:
        return None
    path = user_path(f"{name}.pt" if upstream.is_published_checkpoint(f"{name}.pt") else name)
    if path.suffix.lower() != ".pt":
        return None
    found = weights.find(path)
    if found is None:
        if not upstream.is_published_checkpoint(path.name):
            raise FileNotFoundError(f"The model {path} does not exist.")
        found = weights.download(path.absolute() if path.parent.parts else weights.weights_folder() / path)
    if "'" in str(found):  # Ultralytics drops apostrophes, and then asks GitHub for what is left.
        found = path
        if "'" in str(path) or not path.is_file():
            raise ValueError(
                f"Ultralytics can't load {path} from a path with an apostrophe. Move or rename it."
            )
    return found


def fingerprint_of(network: upstream.Network) -> Fingerprint:
    everything, detector = hashlib.sha256(), hashlib.sha256()
    for name, tensor in sorted(network.state_dict().items()):
        if not tensor.is_floating_point():  # Batch counters, which change no output.
            continue
        digest = hashlib.sha256(f"{name} {tuple(tensor.shape)}".encode())
        digest.update(tensor.float().cpu().contiguous().numpy().data)
        everything.update(digest.digest())
        if not upstream.is_mask_weight(name):
            detector.update(digest.digest())
    return Fingerprint(everything.hexdigest(), detector.hexdigest())
