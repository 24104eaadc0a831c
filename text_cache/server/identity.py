"""What a local model's whole answers depend on. Unlike its KV, they also follow its chat template."""

import glob
import json
import re
from pathlib import Path

from cache_core import make_key
from cache_core.digests import Digests


def model_identity(name: str, digests: Digests, *settings: object) -> str:
    """Hash the files of a model that has been loaded, with the settings that change its answers."""
    return make_key(repr(settings), *map(digests.of_file, _files_of(name)))


def shards_of(model: Path) -> list[Path]:
    """List a GGUF file, with the others if it is one of several shards."""
    return sorted(model.parent.glob(re.sub(r"-\d{5}(?=-of-\d{5}\.gguf$)", "-?????", glob.escape(model.name))))


def _files_of(name: str) -> list[Path]:
    if Path(name).is_file():
        return shards_of(Path(name))
    folder = Path(name)
    if not folder.is_dir():
        from huggingface_hub import try_to_load_from_cache

        found = (try_to_load_from_cache(name, file) for file in ("config.json", "adapter_config.json"))
        folder = Path(next(path for path in found if isinstance(path, str))).parent
    paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
    files = sorted(path for path in paths if path.is_file())
    if (adapter := folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file():
        files += _files_of(json.loads(adapter.read_bytes())["base_model_name_or_path"])
    return files
