"""A download ends as the server's file, whole, or as an error that says what to do."""

import gzip
import hashlib
import http.server
import io
import random
import socket
import ssl
import subprocess
import sys
import threading
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import ImageFont

from yoloe_cache import CachedYOLOE, Detector, bundled, weights
from yoloe_cache.upstream import assets
from yoloe_cache.weights import downloads


def archive(seed, size=300_000):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as zipped:
        zipped.writestr("data", random.Random(seed).randbytes(size))
    return file.getvalue()


FILE = archive(0)
PAGE = b"\xef\xbb\xbf\n<!DOCTYPE html><title>Blocked</title>"
NOT_WEIGHTS = {
    "a web page arrives": PAGE,
    "something else arrives": b'{"error": "blocked"}',
    "nothing arrives": b"",
    "arriving damaged": FILE[:1000] + bytes(8) + FILE[1008:],
    "it keeps arriving damaged": FILE[:-100],
}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        release = self.server.release
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        release.starts.append(start)
        release.paths.append(self.path)
        self.answer(start, **release.always | (release.script.pop(0) if release.script else {}))

    def answer(self, start, file=FILE, cut=None, status=None, ranges=True, hang=None, **headers):
        if cut == "before the headers":
            return
        if status == 302:
            self.send_response(status)
            self.send_header("Location", headers["Location"])
            self.end_headers()
            return
        if status or (start and start >= len(file)):
            self.send_error(status or 416)
            return
        start = start if ranges else 0
        self.send_response(206 if start else 200)
        usual = {"ETag": f'"{hashlib.sha256(file).hexdigest()}"', "Content_Length": len(file) - start}
        if start:
            usual["Content_Range"] = f"bytes {start}-{len(file) - 1}/{len(file)}"
        for name, value in (usual | headers).items():
            if value is not None:
                self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(file[start:][:cut])
        if hang:
            hang.wait(30)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def release(monkeypatch, tmp_path):
    """A server on loopback. `script` changes its next answers, one each, and `always` all of them."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url, target = f"http://127.0.0.1:{server.server_port}", tmp_path / "poids é" / "encoder.ts"
        server.release = SimpleNamespace(url=url, target=target, script=[], always={}, starts=[], paths=[])
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(assets, "release_url", lambda: url)
        monkeypatch.setattr(downloads, "BACKOFF_SECONDS", 0)
        monkeypatch.delenv("YOLO_OFFLINE")
        yield server.release
        server.shutdown()


def assert_downloads(release, starts, expected=FILE):
    assert weights.download(release.target).read_bytes() == expected
    assert release.starts == starts
    assert not list(release.target.parent.glob("*.part"))


def assert_fails(release, cause):
    with pytest.raises(FileNotFoundError, match=f"{cause}.*put it in {release.target.parent}"):
        weights.download(release.target)
    assert not release.target.exists()


@pytest.mark.slow
@pytest.mark.parametrize("version", [{}, {"ETag": None, "Last_Modified": "Mon, 01 Jun 2026 00:00:00 GMT"}])
def test_it_resumes_for_as_long_as_it_gets_further(release, version):
    release.always = {"cut": 20_000, **version}
    assert_downloads(release, list(range(0, len(FILE), 20_000)))


def test_passing_failures_are_retried(release):
    release.script = [
        {"cut": "before the headers"},
        {"status": 503},
        {"cut": 10},
        {"status": 429},
        {"cut": 0},
    ]
    assert_downloads(release, [0, 0, 0, 10, 10, 10])


def test_a_silent_connection_is_given_up_and_resumed(release, monkeypatch):
    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", (10, 0.5))
    release.script = [{"cut": 2**16, "hang": (done := threading.Event())}]
    assert weights.download(release.target).read_bytes() == FILE
    done.set()
    assert release.starts[:2] == [0, 2**16]


def test_a_server_that_ignores_ranges(release):
    release.always, release.script = {"ranges": False}, [{"cut": 1000}]
    assert_downloads(release, [0, 1000])


@pytest.mark.parametrize("other", [archive(1), archive(1, size=10)], ids=["as long", "shorter than the part"])
def test_two_files_are_never_spliced(release, other):
    release.always, release.script = {"file": other}, [{"file": FILE, "cut": 1000}]
    assert_downloads(release, [0, 1000, 0], other)


@pytest.mark.parametrize("headers", [{"ETag": None}, {"ETag": 'W/"weak"'}, {"Content_Length": None}])
def test_it_starts_again_if_the_server_does_not_identify_the_bytes(release, headers):
    release.always, release.script = headers, [{"file": archive(1), "cut": 1000}]
    assert_downloads(release, [0, 0])


def test_another_range_than_we_asked_for_is_not_appended(release):
    release.script = [{"cut": 1000}, {"Content_Range": f"bytes 999-{len(FILE) - 2}/{len(FILE)}"}]
    assert_downloads(release, [0, 1000, 0])


def test_a_server_that_compresses_unasked(release):
    release.always = {"file": gzip.compress(FILE), "Content_Encoding": "gzip"}
    release.script = [{"cut": 100_000}]
    assert_downloads(release, [0, 0])


def test_it_gives_up_without_progress_and_the_next_run_goes_on(release):
    release.script = [{"cut": 1000}] + [{"cut": 0}] * (downloads.MAX_RETRIES + 1)
    assert_fails(release, "keeps breaking")
    release.starts.clear()
    assert_downloads(release, [1000])


def test_starting_again_and_again_is_no_progress(release):
    release.always = {"ranges": False, "cut": 1000}
    assert_fails(release, "keeps breaking")
    assert len(release.starts) == downloads.MAX_RETRIES + 2


def test_it_resumes_after_a_kill(release):
    release.script = [{"cut": 2**17, "hang": (killed := threading.Event())}]
    release.target.parent.mkdir()
    code = "import sys, yoloe_cache.weights.downloads as d; d.fetch(sys.argv[1], d.Path(sys.argv[2]))"
    with subprocess.Popen([sys.executable, "-c", code, release.url, release.target]) as child:
        while child.poll() is None and sum(f.stat().st_size for f in release.target.parent.iterdir()) < 2**17:
            time.sleep(0.01)
        child.kill()
    killed.set()
    assert_downloads(release, [0, 2**17])


@pytest.mark.parametrize(("status", "requests"), [(404, 1), (403, 1), (503, downloads.MAX_RETRIES + 1)])
def test_only_a_passing_status_is_retried(release, status, requests):
    release.always = {"status": status}
    assert_fails(release, f"HTTP {status}")
    assert len(release.starts) == requests


@pytest.mark.slow
def test_a_range_is_asked_for_again_after_a_redirect_and_a_circle_ends(release):
    redirect = {"status": 302, "Location": "/elsewhere"}
    release.always = redirect
    assert_fails(release, "redirected again and again")
    release.always, release.script, release.starts = {}, [redirect, {"cut": 1000}, redirect], []
    assert_downloads(release, [0, 0, 1000, 1000])


@pytest.mark.parametrize("excepted", ["", "127.0.0.1"])
def test_the_proxy_is_used_unless_the_host_is_excepted(release, monkeypatch, excepted):
    monkeypatch.setenv("http_proxy", release.url.removeprefix("http://"))
    monkeypatch.setenv("all_proxy", release.url.replace("http", "socks"))
    monkeypatch.setenv("no_proxy", excepted)
    assert_downloads(release, [0])
    assert release.paths == [("" if excepted else release.url) + "/encoder.ts"]


def test_a_proxy_that_cannot_be_used_is_named(release, monkeypatch):
    monkeypatch.setenv("http_proxy", release.url.replace("http", "socks"))
    monkeypatch.setenv("no_proxy", "")
    assert_fails(release, "proxy's address")


@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"])
def test_a_server_is_trusted_only_with_its_certificate(release, monkeypatch, variable):
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-keyout", "key.pem", "-out", "ours.pem"], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("ours.pem", "key.pem")
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "*")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket, server.release = context.wrap_socket(server.socket, server_side=True), release
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(assets, "release_url", lambda: f"https://127.0.0.1:{server.server_port}")
        assert_fails(release, "certificate")
        monkeypatch.setenv(variable, "ours.pem")
        assert_downloads(release, [0])
        server.shutdown()


def test_an_offline_machine_is_tried_once(release, monkeypatch):
    lookups = []

    def no_network(*arguments, **options):
        lookups.append(arguments)
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")

    monkeypatch.setattr(socket, "getaddrinfo", no_network)
    assert_fails(release, "no connection.*name resolution")
    assert len(lookups) == 1


def test_a_network_that_drops_out_midway_is_waited_for(release, monkeypatch):
    release.script, look_up, outages = [{"cut": 1000}], socket.getaddrinfo, [False, True, True, False]

    def flaky(*arguments):
        if outages.pop(0):
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        return look_up(*arguments)

    monkeypatch.setattr(socket, "getaddrinfo", flaky)
    assert_downloads(release, [0, 1000])


@pytest.mark.slow
@pytest.mark.parametrize("headers", [{}, {"Content_Length": None}])
@pytest.mark.parametrize("cause", NOT_WEIGHTS)
def test_a_body_that_is_not_the_weights_is_retried_and_never_kept(release, cause, headers):
    release.script = [{"file": NOT_WEIGHTS[cause], **headers}] * (downloads.MAX_RETRIES + 2)
    assert_fails(release, cause)
    assert not list(release.target.parent.glob("*.part"))
    release.starts.clear()
    assert_downloads(release, [0, 0])


def test_a_page_in_between_costs_nothing_that_had_arrived(release):
    release.script = [{"cut": 1000}, {"file": PAGE * 100, "ranges": False}]
    assert_downloads(release, [0, 1000, 1000])


def test_a_font_is_checked_as_a_font(release):
    font = ImageFont.load_default(10).font_bytes
    release.always = {"file": font, "Content_Length": None}
    release.script = [{"file": PAGE}, {"file": FILE}, {"cut": 100}]
    downloads.fetch(release.url, Path("font.ttf"))
    assert Path("font.ttf").read_bytes() == font and len(release.starts) == 4


def keep(file, content):
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(content)
    return file


@pytest.mark.parametrize("kept", [PAGE, b"", FILE[:-100]], ids=["page", "empty", "cut"])
def test_a_bad_file_in_our_folder_is_downloaded_again(release, kept, monkeypatch):
    checkpoint = keep(weights.weights_folder() / "yoloe-11s-seg.pt", kept)
    encoder = keep(weights.weights_folder() / "mobileclip_blt.ts", kept)
    with monkeypatch.context() as offline:
        offline.setenv("YOLO_OFFLINE", "true")
        with pytest.raises(FileNotFoundError, match=f"{checkpoint} is damaged"):
            weights.locate_checkpoint("yoloe-11s-seg")
    release.script = [{"file": bundled.CHECKPOINT.read_bytes()}, {"file": FILE}]
    assert weights.locate_checkpoint("yoloe-11s-seg").read_bytes() == bundled.CHECKPOINT.read_bytes()
    assert weights.find(encoder.name) is None and weights.download(encoder).read_bytes() == FILE


def test_of_a_users_files_only_a_page_under_a_published_name_is_replaced(release):
    for own in (
        keep(Path("mine/yoloe-11s-seg.pt"), FILE[:-100]),
        keep(weights.weights_folder() / "yoloe-mine.pt", PAGE),
    ):
        assert weights.locate_checkpoint(own) == own.absolute() and not release.starts
    assert weights.locate_checkpoint(keep(Path("mine/yoloe-11s-seg.pt"), PAGE)).read_bytes() == FILE


def test_a_part_is_deleted_once_the_user_has_brought_the_file(release):
    release.target = weights.weights_folder() / "mobileclip_blt.ts"
    release.script = [{"cut": 1000}, {"status": 404}]
    assert_fails(release, "HTTP 404")
    [part] = release.target.parent.glob("*.part")
    assert weights.find(release.target.name) is None and part.exists()
    Path(release.target.name).write_bytes(FILE)
    with weights._lock(release.target):
        assert weights.find(release.target.name) and part.exists()
    assert weights.find(release.target.name) and not part.exists()


@pytest.mark.parametrize("home", ["o'brien", "who? me", "100%3F", "Zoë 山田 [a] (b) #1 %s"])
def test_a_first_run_works_in_any_home_folder(release, shapes, tmp_path, monkeypatch, home):
    release.always = {"file": bundled.CHECKPOINT.read_bytes()}
    monkeypatch.setenv("YOLOE_CACHE_WEIGHTS", str(tmp_path / home / "weights"))
    monkeypatch.setenv("PROMPT_CACHE_URL", str(tmp_path / home / "cache"))
    (expected,) = shapes.predict(bundled.PICTURE, prompts=["red circle"])
    found = Detector("yoloe-11s-seg.pt", "torch").detect(bundled.PICTURE, ["red circle"])
    (result,) = CachedYOLOE("yoloe-11s-seg.pt").predict(bundled.PICTURE, prompts=["red circle"])
    assert len(found) and found.scores == pytest.approx(expected.boxes.conf.numpy(), abs=1e-4)
    assert result.boxes.data.equal(expected.boxes.data)
    assert release.paths == ["/yoloe-11s-seg.pt"]


def test_a_path_with_an_apostrophe_is_not_taken_for_its_twin_without(shapes):
    for file, name in (("bob's.pt", "red circle"), ("bobs.pt", "blue square")):
        shapes.set_classes([name])
        shapes.save(file)
    assert CachedYOLOE("bob's.pt").names == {0: "red circle"}
    assert shapes.load("bob's.pt").ckpt["model"].names == {0: "red circle"}
