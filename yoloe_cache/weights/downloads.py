"""Downloading a large file over a connection that may break."""

import glob
import re
import time
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import requests
import urllib3
from requests.adapters import HTTPAdapter
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from cache_core import make_key
from yoloe_cache.weights.file_kinds import KINDS, is_web_page

MAX_RETRIES = 4  # In a row: a transfer that gets further than before starts the count again.
BACKOFF_SECONDS = 1.0
TIMEOUT_SECONDS = (10, 60)  # To connect, and between bytes.
BROKEN = "the connection keeps breaking"


def fetch(url: str, target: Path) -> None:
    """Download to `target`, which appears only once it is whole and of the kind that its name says.

    What arrived before a failure or a kill stays in a hidden file, and the next call goes on from there.
    The caller keeps other processes out.
    """
    with Progress(*Progress.get_default_columns(), DownloadColumn(), console=Console(stderr=True)) as bar:
        download = _Download(url, target, bar)
        furthest, stalls = download.received, 0
        while not download.advance():
            stalls = 0 if download.received > furthest else stalls + 1
            furthest = max(furthest, download.received)
            if stalls > MAX_RETRIES:
                raise OSError(0, download.fault)
            time.sleep(BACKOFF_SECONDS * stalls)


class _Download:
    def __init__(self, url: str, target: Path, bar: Progress) -> None:
        self._url, self._target, self._bar = url, target, bar
        self._task = bar.add_task(f"Downloading {target.name}", total=None)
        self._part = next(target.parent.glob(f".{glob.escape(target.name)}.*.part"), self._part_for(None))
        self._kind = KINDS[target.suffix.lower()]
        self._server_answered = False
        self.fault = BROKEN  # Why the latest request fell short.

    @property
    def received(self) -> int:
        return self._part.stat().st_size if self._part.is_file() else 0

    def advance(self) -> bool:
        """Make one request for what is missing, and return whether the target is now in place."""
        self.fault = BROKEN
        try:
            if not self._receive():
                return False
        except urllib3.exceptions.HTTPError:
            return False
        if not self._kind.is_intact(self._part):
            self.fault = "it keeps arriving damaged"
            self._part.unlink()
            return False
        self._part.replace(self._target)
        return True

    def _receive(self) -> bool:
        """Return whether all that the server has to send is here."""
        offset = 0 if self._part == self._part_for(None) else self.received
        with requests.Session() as session, self._request(session, offset) as response:
            self._server_answered = True
            if offset and response.status_code == requests.codes.range_not_satisfiable:
                self._part.unlink()
                return False
            if response.status_code not in (requests.codes.ok, requests.codes.partial_content):
                raise OSError(0, f"HTTP {response.status_code}")
            start, size = _extent(response)
            # `iter_content` would lose the last bytes before a break.
            chunks = response.raw.stream(2**16, decode_content=_is_compressed(response))
            first = next(chunks, b"")
            if not start and not (first and self._kind.signature.startswith(first[:4])):
                self.fault = _stranger(first, self._kind.name)  # What arrived earlier is kept.
                return False
            part = self._part_for(_version(response, size))
            continues = (start, part) == (offset, self._part)
            if not (start and continues):
                self._part.unlink(missing_ok=True)
                self._part = part
            if start and not continues:  # The tail of another file, or not the tail that we asked for.
                return False
            self._append(chain([first], chunks), size)
        return size in (None, self.received)

    def _request(self, session: requests.Session, offset: int) -> requests.Response:
        retry = urllib3.Retry(
            total=MAX_RETRIES,
            # If the server was never reached, the machine is offline or its certificates are wrong.
            connect=None if self._server_answered else 0,
            other=None if self._server_answered else 0,
            status_forcelist=(408, 429, 500, 502, 503, 504),
            backoff_factor=BACKOFF_SECONDS,
            raise_on_status=False,
            respect_retry_after_header=False,  # It may ask for hours.
        )
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=retry))
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={offset}-"} if offset else {})
        return session.get(self._url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS)

    def _append(self, chunks: Iterable[bytes], size: int | None) -> None:
        self._bar.update(self._task, completed=self.received, total=size)
        with self._part.open("ab") as file:
            for chunk in chunks:
                self._bar.advance(self._task, file.write(chunk))

    def _part_for(self, version: str | None) -> Path:
        """The name says which version the bytes are of, so that no kill can part the two."""
        return self._target.with_name(f".{self._target.name}.{version or 'unversioned'}.part")


def _stranger(start: bytes, expected: str) -> str:
    sent = "a web page" if is_web_page(start) else "something else" if start else "nothing"
    return f"{sent} arrives instead of {expected}, perhaps from a proxy or a network's sign-in"


def _is_compressed(response: requests.Response) -> bool:
    return response.headers.get("Content-Encoding", "identity") != "identity"


def _extent(response: requests.Response) -> tuple[int, int | None]:
    """Where in the file the body starts, and the whole file's size if the server tells it."""
    if response.status_code == requests.codes.partial_content:
        stated = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", response.headers.get("Content-Range", ""))
        if stated is None:
            raise OSError(0, "the server sent a piece without saying which")
        start, size = int(stated[1]), stated[2]
    else:
        start, size = 0, response.headers.get("Content-Length", "")
    return start, int(size) if size.isdecimal() and not _is_compressed(response) else None


def _version(response: requests.Response, size: int | None) -> str | None:
    """Equal only for the same bytes. Comparing it ourselves is safe even if a server ignores If-Range."""
    tag, modified = response.headers.get("ETag", ""), response.headers.get("Last-Modified", "")
    if size is None or not (tag or modified) or tag.startswith("W/"):
        return None
    return make_key(tag, modified, str(size))[:16]
