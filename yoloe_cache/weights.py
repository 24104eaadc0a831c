"""Finding Ultralytics' published files on this machine, and downloading those that aren't here."""

import json
import os
import re
from pathlib import Path

import platformdirs
from filelock import FileLock

from cache_core.files import user_path
from yoloe_cache import bundled

FOLDER_VARIABLE = "YOLOE_CACHE_WEIGHTS"
ENCODER_FILES = {"mobileclip": "mobileclip_blt.ts", "mobileclip2": "mobileclip2_b.ts"}


def is_offline() -> bool:
    return os.environ.get("YOLO_OFFLINE", "").strip().lower() in ("1", "true", "yes", "on", "y", "t")


def ultralytics_weights_folder() -> Path:
    """Its `weights_dir` setting, read from its file because importing it takes seconds."""
    if given := os.environ.get("YOLO_CONFIG_DIR"):
        folder = user_path(given) / "Ultralytics"
    else:
        folder = Path(platformdirs.user_config_dir("Ultralytics", appauthor=False, roaming=True))
    try:
        return Path(json.loads((folder / "settings.json").read_bytes())["weights_dir"]).absolute()
    except (OSError, ValueError, KeyError, TypeError):
        return Path("weights").absolute()


def weights_folder() -> Path:
    """Where downloads and converted encoders go. Not in a cache folder, which stays small enough to copy."""
    folder = os.environ.get(FOLDER_VARIABLE) or Path(platformdirs.user_data_dir("yoloe-cache"), "weights")
    return user_path(folder).absolute()


def find(file: str | Path, *also_in: Path) -> Path | None:
    """Ultralytics' own places come first, so that we use the very file that it would."""
    folders = (Path.cwd(), ultralytics_weights_folder(), *also_in, weights_folder())
    return next((folder / file for folder in folders if (folder / file).is_file()), None)


def locate_checkpoint(model: str | os.PathLike[str]) -> Path | None:
    """The .pt file that a user means, downloaded if need be. None for what Ultralytics resolves itself."""
    name = os.fspath(model).strip()
    if name == bundled.MODEL_NAME:
        return bundled.CHECKPOINT
    if "://" in name:
        return None
    is_bare_name = re.fullmatch(r"yoloe[\w-]*", name) and not name.endswith("_model")
    path = user_path(f"{name}.pt" if is_bare_name else name)
    if path.suffix.lower() != ".pt":
        return None
    found = find(path)
    if found is None:
        from yoloe_cache.upstream import assets

        if not assets.is_published_checkpoint(path.name):
            raise FileNotFoundError(f"The model {path} does not exist.")
        found = download(path.absolute() if path.parent.parts else weights_folder() / path)
    if "'" in str(found):  # Ultralytics drops apostrophes, and then asks GitHub for what is left.
        found = path
        if "'" in str(path) or not path.is_file():
            raise ValueError(
                f"Ultralytics can't load {path} from a path with an apostrophe. Move or rename it."
            )
    return found


def download(target: Path) -> Path:
    """Fetch the published file of that name, unless another process has meanwhile."""
    from yoloe_cache.downloads import fetch  # Most runs need neither requests nor rich.
    from yoloe_cache.upstream import assets

    url = f"{assets.release_url()}/{target.name}"
    remedy = f"Download {url} and put it in {target.parent}"
    if is_offline():
        raise FileNotFoundError(f"{target.name} is not on this machine, and YOLO_OFFLINE is set. {remedy}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f".{target.name}.lock")):
            if not target.is_file():
                fetch(url, target)
    except OSError as error:  # The errors of requests are OSErrors.
        cause = error.strerror or type(error).__name__
        raise FileNotFoundError(f"{target.name} could not be downloaded ({cause}). {remedy}") from error
    return target
