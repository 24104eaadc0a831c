"""Downloading a large file over a connection that may break."""

import glob
import os
import re
import ssl
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from itertools import chain
from pathlib import Path
from urllib.request import getproxies, proxy_bypass

import httpx2
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from cache_core import make_key
from yoloe_cache.weights.file_kinds import KINDS, is_web_page

MAX_RETRIES = 4  # In a row: a transfer that gets further than before starts the count again.
BACKOFF_SECONDS = 1.0
MAX_REDIRECTS = 20
TIMEOUT_SECONDS = (10, 60)  # To connect, and between bytes.
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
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
            time.sleep(BACKOFF_SECONDS * (2**stalls - 1))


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
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            self.fault = f"no connection: {error}"
            if not self._server_answered:  # The machine is offline, or its proxy or certificates are wrong.
                raise OSError(0, self.fault) from error
            return False
        except httpx2.RequestError:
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
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={offset}-"} if offset else {})
        with _get(self._url, headers) as response:
            self._server_answered, status = True, response.status_code
            if offset and status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                self._part.unlink()
                return False
            if status not in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT):
                self.fault = f"HTTP {status}"
                if status in PASSING_STATUSES:
                    return False
                raise OSError(0, self.fault)
            (start, size), chunks = _extent(response), response.iter_bytes()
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

    def _append(self, chunks: Iterable[bytes], size: int | None) -> None:
        self._bar.update(self._task, completed=self.received, total=size)
        with self._part.open("ab") as file:
            for chunk in chunks:
                self._bar.advance(self._task, file.write(chunk))
                file.flush()

    def _part_for(self, version: str | None) -> Path:
        """Name the partial file for the version of its bytes, so that no kill can part the two."""
        return self._target.with_name(f".{self._target.name}.{version or 'unversioned'}.part")


@contextmanager
def _get(url: str, headers: dict[str, str]) -> Iterator[httpx2.Response]:
    """Stream a response. Each host that it is redirected to has its own choice of proxy."""
    connect, silence = TIMEOUT_SECONDS
    for _ in range(MAX_REDIRECTS):
        with (
            httpx2.Client(
                transport=_transport(url), timeout=httpx2.Timeout(silence, connect=connect)
            ) as client,
            client.stream("GET", url, headers=headers) as response,
        ):
            if response.next_request is None:
                yield response
                return
            url = str(response.next_request.url)
    raise OSError(0, "it is redirected again and again")


def _transport(url: str) -> httpx2.HTTPTransport:
    """Use the certificates that pip and curl were given, and set up only the proxy that this URL needs."""
    verify: ssl.SSLContext | bool = True
    if trusted := os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE"):
        if not Path(trusted).exists():
            raise OSError(
                0, f"the certificates in REQUESTS_CA_BUNDLE or CURL_CA_BUNDLE, {trusted}, are missing"
            )
        file, folder = (None, trusted) if Path(trusted).is_dir() else (trusted, None)
        verify = ssl.create_default_context(cafile=file, capath=folder)
    # httpx2 would set up every proxy, and so fail on a SOCKS one in ALL_PROXY even if HTTPS_PROXY wins.
    address, proxies = httpx2.URL(url), getproxies()
    proxy = proxies.get(address.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(address.netloc.decode()):
        return httpx2.HTTPTransport(verify=verify)
    try:
        return httpx2.HTTPTransport(verify=verify, proxy=proxy if "://" in proxy else f"http://{proxy}")
    except (ImportError, ValueError, httpx2.InvalidURL):  # Their texts may quote a password.
        raise OSError(0, "the proxy's address is wrong, or is for SOCKS, which needs socksio") from None


def _stranger(start: bytes, expected: str) -> str:
    sent = "a web page" if is_web_page(start) else "something else" if start else "nothing"
    return f"{sent} arrives instead of {expected}, perhaps from a proxy or a network's sign-in"


def _extent(response: httpx2.Response) -> tuple[int, int | None]:
    """Return where in the file the body starts, and the whole file's size if the server tells it."""
    if response.status_code == HTTPStatus.PARTIAL_CONTENT:
        stated = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", response.headers.get("Content-Range", ""))
        if stated is None:
            raise OSError(0, "the server sent a piece without saying which")
        start, size = int(stated[1]), stated[2]
    else:
        start, size = 0, response.headers.get("Content-Length", "")
    is_compressed = response.headers.get("Content-Encoding", "identity") != "identity"
    return start, int(size) if size.isdecimal() and not is_compressed else None


def _version(response: httpx2.Response, size: int | None) -> str | None:
    """Return a tag that only the same bytes share. We compare it, because a server may ignore If-Range."""
    tag, modified = response.headers.get("ETag", ""), response.headers.get("Last-Modified", "")
    if size is None or not (tag or modified) or tag.startswith("W/"):
        return None
    return make_key(tag, modified, str(size))[:16]
