"""Finding Ultralytics' published files on this machine, and downloading those that aren't here."""

import glob
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs

from cache_core.files import user_path
from yoloe_cache import bundled
from yoloe_cache.weights.file_kinds import is_web_page, is_whole

if TYPE_CHECKING:
    from filelock import BaseFileLock

FOLDER_VARIABLE = "YOLOE_CACHE_WEIGHTS"
ENCODER_FILES = {"mobileclip": "mobileclip_blt.ts", "mobileclip2": "mobileclip2_b.ts"}


def is_offline() -> bool:
    return os.environ.get("YOLO_OFFLINE", "").strip().lower() in ("1", "true", "yes", "on", "y", "t")


def ultralytics_weights_folder() -> Path:
    """Read Ultralytics' `weights_dir` setting from its file, because importing it takes seconds."""
    if given := os.environ.get("YOLO_CONFIG_DIR"):
        folder = user_path(given) / "Ultralytics"
    else:
        folder = Path(platformdirs.user_config_dir("Ultralytics", appauthor=False, roaming=True))
    try:
        return Path(json.loads((folder / "settings.json").read_bytes())["weights_dir"]).absolute()
    except (OSError, ValueError, KeyError, TypeError):
        return Path("weights").absolute()


def weights_folder() -> Path:
    """Return the folder of downloads and converted encoders. It is outside the cache, which stays small."""
    folder = os.environ.get(FOLDER_VARIABLE) or Path(platformdirs.user_data_dir("yoloe-cache"), "weights")
    return user_path(folder).absolute()


def find(file: str | Path, *also_in: Path) -> Path | None:
    """Ultralytics' own places come first, so that we use the very file that it would."""
    folders = (Path.cwd(), ultralytics_weights_folder(), *also_in, weights_folder())
    paths = (folder / file for folder in folders)
    found = next((path for path in paths if path.is_file() and not _is_failed_download(path)), None)
    if found:
        _delete_parts(weights_folder() / found.name)
    return found


def is_out_of_sight(checkpoint: Path, name: str | os.PathLike[str]) -> bool:
    """Tell whether a checkpoint lies in a folder of ours, which the user didn't name."""
    is_in_ours = checkpoint == bundled.CHECKPOINT or checkpoint.parent == weights_folder()
    return is_in_ours and not Path(name).parent.parts


def locate_checkpoint(model: str | os.PathLike[str]) -> Path | None:
    """Return the .pt file that a user means, downloading it if need be, or None if Ultralytics must."""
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
    return found


def download(target: Path) -> Path:
    """Fetch the published file of that name, unless another process has meanwhile."""
    from yoloe_cache.upstream import assets
    from yoloe_cache.weights.downloads import fetch  # Most runs need neither httpx2 nor rich.

    url = f"{assets.release_url()}/{target.name}"
    remedy = f"Download {url} and put it in {target.parent}"
    if is_offline():
        state = f"{target} is damaged" if target.is_file() else f"{target.name} is not on this machine"
        raise FileNotFoundError(f"{state}, and YOLO_OFFLINE is set. {remedy}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _lock(target):
            if not is_whole(target):
                fetch(url, target)
    except OSError as error:
        cause = error.strerror or type(error).__name__
        raise FileNotFoundError(f"{target.name} could not be downloaded ({cause}). {remedy}") from error
    return target


def _lock(target: Path) -> "BaseFileLock":
    from filelock import FileLock

    return FileLock(target.with_name(f".{target.name}.lock"))


def _is_failed_download(file: Path) -> bool:
    """Outside our folder only a web page counts as one, since any other file may be the user's own."""
    is_encoder = file.name in ENCODER_FILES.values()
    if not (is_encoder or file.match("yoloe*.pt")) or is_whole(file):
        return False
    with file.open("rb") as stream:
        if file.parent != weights_folder() and not is_web_page(stream.read(1024)):
            return False
    if is_encoder:
        return True
    from yoloe_cache.upstream import assets

    return assets.is_published_checkpoint(file.name)


def _delete_parts(target: Path) -> None:
    """Delete what a broken download left of a file that has come by another way, unless it still runs."""
    with suppress(OSError):  # A lock that is held raises one too.
        for part in target.parent.glob(f".{glob.escape(target.name)}.*.part"):
            with _lock(target).acquire(blocking=False):
                part.unlink()
