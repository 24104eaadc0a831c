"""Finding Ultralytics' published files on this machine, and downloading those that aren't here."""

import os
from pathlib import Path

import platformdirs
from filelock import FileLock

from cache_core.files import replacing, user_path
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
    url = f"{upstream.release_url()}/{target.name}"
    remedy = f"Download {url} and put it in {target.parent}"
    if upstream.is_offline():
        raise FileNotFoundError(f"{target.name} is not on this machine, and YOLO_OFFLINE is set. {remedy}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f".{target.name}.lock")):
            if not target.is_file():
                _fetch(url, target)
    except OSError as error:  # The errors of requests are OSErrors.
        cause = error.strerror or type(error).__name__
        raise FileNotFoundError(f"{target.name} could not be downloaded ({cause}). {remedy}") from error
    return target


def _fetch(url: str, target: Path) -> None:
    import requests
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    progress = Progress(*Progress.get_default_columns(), DownloadColumn(), console=Console(stderr=True))
    with requests.get(url, stream=True, timeout=(10, 60)) as response:
        if not response.ok:
            raise OSError(0, f"HTTP {response.status_code}")
        size = int(response.headers.get("Content-Length", 0)) or None
        with progress, replacing(target) as draft, draft.open("wb") as file:
            task = progress.add_task(f"Downloading {target.name}", total=size)
            for chunk in response.iter_content(2**20):
                progress.advance(task, file.write(chunk))
