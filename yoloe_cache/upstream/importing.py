"""Importing Ultralytics without a look at the network, and having it take any file's path as it is."""

import os
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

OFFLINE_VARIABLE = "YOLO_OFFLINE"


def import_without_probing() -> None:
    """Import Ultralytics, which would look up two public hosts to learn whether it is online.

    Afterwards it takes itself to be online unless the user says otherwise, so their own models work as ever.
    """
    if "ultralytics" in sys.modules:
        return
    users_value = os.environ.get(OFFLINE_VARIABLE)
    os.environ[OFFLINE_VARIABLE] = "true"
    try:
        from ultralytics import utils
    finally:
        if users_value is None:
            del os.environ[OFFLINE_VARIABLE]
        else:
            os.environ[OFFLINE_VARIABLE] = users_value
    utils.ONLINE = utils.checks.ONLINE = not utils.env_bool(OFFLINE_VARIABLE)


def take_paths_literally() -> None:
    """Keep Ultralytics from tidying the path of a file that exists, as if it were an address.

    It drops apostrophes, and then loads another file or asks GitHub for one. It also cuts at a question mark.
    """
    from ultralytics.utils import checks, downloads

    downloads.attempt_download_asset = _sparing(downloads.attempt_download_asset, "'")
    checks.clean_url = _sparing(checks.clean_url, "?%")


def _sparing(tidy: Callable[..., str], characters: str) -> Callable[..., str]:
    @wraps(tidy)
    def spared(file: Any, *args: Any, **kwargs: Any) -> str:
        path = str(file)
        if set(characters) & set(path) and os.path.isfile(path):  # noqa: PTH113 (pathlib's may raise)
            return path
        return tidy(file, *args, **kwargs)

    return spared
