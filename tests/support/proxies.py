"""`text-cache serve` in a process of its own, or its application in a thread."""

import re
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import uvicorn

from cache_core.serving import Access
from text_cache.server.local import model_app


def proxy(upstream, *options):
    return serving("--upstream", upstream, *options)


@contextmanager
def serving(*options):
    """The process, with its `url`. Afterwards it has its `log`."""
    program = Path(sys.executable).with_name("text-cache")
    command = [program, "serve", "--port", "0", *map(str, options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            before = ""
            for line in process.stdout:
                if found := re.match(r"Listening on (\S+),", line):
                    process.url = found[1]
                    break
                before += line
            else:
                raise AssertionError(before)
            yield process
        finally:
            process.terminate()
            process.log = before + process.stdout.read()


def serving_in_thread(model, replays=None, token=None, max_body=9999, **options):
    access = Access("127.0.0.1", max_body, token)
    return app_in_thread(model_app(model, access, replays, max_queue=1, **options))


@contextmanager
def app_in_thread(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="on", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield SimpleNamespace(port=port, url=f"http://127.0.0.1:{port}")
        finally:
            server.should_exit = True
            thread.join()
