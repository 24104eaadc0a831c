"""The files that Ultralytics publishes."""

import inspect

from ultralytics.utils import downloads


def release_url() -> str:
    release = inspect.signature(downloads.attempt_download_asset).parameters["release"].default
    return f"https://github.com/{downloads.GITHUB_ASSETS_REPO}/releases/download/{release}"


def is_published_checkpoint(name: str) -> bool:
    return name.startswith("yoloe") and name in downloads.GITHUB_ASSETS_NAMES
