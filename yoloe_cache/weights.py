"""Finding Ultralytics' published files on this machine, and downloading those that aren't here."""

import os
from pathlib import Path

import platformdirs
from filelock import FileLock

from cache_core.files import user_path
from yoloe_cache import upstream

FOLDER_VARIABLE = "YOLOE_CACHE_WEIGHTS"


def weights_folder() -> Path:
    """Where downloads and converted encoders go. Not in a cache folder, which stays small enough to copy."""
    folder = os.environ.get(FOLDER_VARIABLE) or Path(platformdirs.user_data_dir("yoloe-cache"), "weights")
    return user_path(folder).absolute()


def find(file: str | Path, *also_in: Path) -> Path | None:
    """Ultralytics' own places come first, so that we use the very file that it would."""
    folders = (Path.cwd(), upstream.weights_dir(), *also_in, weights_folder())
    return next((folder / file for folder in folders if (folder / file).is_file()), None)


def download(target: Path) -> Path:
    """Fetch the published file of that name, unless another process has meanwhile."""
    from yoloe_cache.downloads import fetch  # Most runs need neither requests nor rich.

    url = f"{upstream.release_url()}/{target.name}"
    remedy = f"Download {url} and put it in {target.parent}"
    if upstream.is_offline():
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
