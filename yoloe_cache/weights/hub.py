"""OWL checkpoints, which are transformers' folders: on this machine, or by name from Hugging Face."""

import json
import os
import re
from pathlib import Path

from cache_core import make_key
from cache_core.digests import Digests
from cache_core.files import user_path
from cache_core.installs import needing_full_install
from yoloe_cache.families import OWL_V2, OWL_VIT, Family

HUB_NAME = re.compile(r"(\w[\w-]*)/\w[\w-]*(\.\d[\w-]*)*", re.ASCII)
CONFIG = "config.json"
EXPORT_MANIFEST = "detector.json"  # A folder with it is an export, whatever else somebody keeps there.
WEIGHTS = "model*.safetensors", "pytorch_model*.bin"  # transformers takes the first kind that it finds.
SETTINGS = "*.json", "merges.txt"
# A checkpoint has one file of each group. With no vocabulary, transformers would read every word as unknown.
NEEDED = (
    (
        "model.safetensors",
        "pytorch_model.bin",
        "model.safetensors.index.json",
        "pytorch_model.bin.index.json",
    ),
    ("preprocessor_config.json", "processor_config.json"),
    ("tokenizer_config.json",),
    ("tokenizer.json", "vocab.json"),
    ("tokenizer.json", "merges.txt"),
)


def is_hub_name(model: str | os.PathLike[str]) -> bool:
    """Tell "owner/name" from the path of a folder or a file, even a mistyped one."""
    match = isinstance(model, str) and HUB_NAME.fullmatch(model)
    return bool(match and not Path(match[1]).exists())


def why_not_downloaded(model: str | os.PathLike[str]) -> str:
    """Explain a missing path that may have been meant as a name."""
    match = isinstance(model, str) and HUB_NAME.fullmatch(model)
    return f" It is taken for a path, not a Hugging Face name, because {match[1]} is here." if match else ""


def means_owl(model: str | os.PathLike[str]) -> bool:
    folder = user_path(model)
    return is_hub_name(model) or ((folder / CONFIG).is_file() and not (folder / EXPORT_MANIFEST).is_file())


def locate(model: str | os.PathLike[str]) -> Path | None:
    """Return the folder that a user means, downloading it if need be, or None if they mean no such model."""
    if not means_owl(model):
        return None
    return _snapshot(str(model)) if is_hub_name(model) else user_path(model).absolute()


def family_of(folder: Path, name: object = None) -> Family:
    try:
        kind = json.loads((folder / CONFIG).read_bytes())["model_type"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{folder / CONFIG} is damaged, or is not a model's configuration.") from error
    for family in (OWL_VIT, OWL_V2):
        if kind == family.name:
            return family
    raise ValueError(f"{name or folder} is a model of the type {kind!r}, not an OWL-ViT or OWLv2 detector.")


def name_of(folder: Path) -> str:
    """Name a checkpoint. A download's own folder is named after its revision."""
    is_download = folder.match("models--*/snapshots/*")
    return folder.parent.parent.name.rpartition("--")[2] if is_download else folder.name


def files_of(folder: Path) -> list[Path]:
    """Return the files that decide a checkpoint's results."""
    if missing := _missing_file(folder):
        raise FileNotFoundError(f"{folder} is not a whole model: {missing} is missing.")
    return _weights(folder) + _matching(folder, *SETTINGS)


def digest_of(folder: Path, digests: Digests) -> str:
    return make_key(*(f"{file.name} {digests.of_file(file)}" for file in files_of(folder)))


def _weights(folder: Path) -> list[Path]:
    return _matching(folder, WEIGHTS[0]) or _matching(folder, WEIGHTS[1])


def _missing_file(folder: Path) -> str | None:
    """Name a file that a copy or a download left out, as when it was broken off."""
    shards = (re.fullmatch(r"(.*-)\d{5}(-of-(\d{5})\..*)", file.name) for file in _weights(folder))
    shard = next(filter(None, shards), None)
    all_shards = [[f"{shard[1]}{n + 1:05}{shard[2]}"] for n in range(int(shard[3]))] if shard else []
    for group in (WEIGHTS, *NEEDED, *all_shards):
        if not _matching(folder, *group):
            return group[0].replace("*", "")
    return None


def _matching(folder: Path, *patterns: str) -> list[Path]:
    return sorted(file for pattern in patterns for file in folder.glob(pattern) if file.name[0] != ".")


def _snapshot(name: str) -> Path:
    """Use the copy that is here without asking the hub, so that a new revision changes no result."""
    with needing_full_install(f"The model {name} is no folder on this machine. A model from Hugging Face"):
        from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache

    if isinstance(config := try_to_load_from_cache(name, CONFIG), str):
        folder = Path(config).parent
        family_of(folder, name)
        if not _missing_file(folder):
            return folder
    try:
        config = hf_hub_download(name, CONFIG)
    except Exception as error:  # The hub and its HTTP client each have errors of their own.
        raise _not_downloaded(name, error) from error
    family_of(Path(config).parent, name)  # Before gigabytes of some other model.
    for weights in WEIGHTS:
        try:
            folder = Path(snapshot_download(name, allow_patterns=[*SETTINGS, weights]))
        except Exception as error:
            raise _not_downloaded(name, error) from error
        if _matching(folder, weights):
            return folder
    raise _not_downloaded(name, FileNotFoundError("its weights are missing"))


def _not_downloaded(name: str, error: Exception) -> FileNotFoundError:
    cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return FileNotFoundError(
        f"The model {name} is no folder on this machine, and could not be downloaded from Hugging Face "
        f"({cause}). Check its name, or copy its files to a folder and give that."
    )
