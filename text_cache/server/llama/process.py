"""A llama-server that only we can reach, that ends with us, and that is started again if it dies."""

import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import httpx2

from cache_core import make_key
from cache_core.budget import GB
from cache_core.digests import Digests, file_state
from text_cache.server.errors import ApiError
from text_cache.server.identity import shards_of

ADDRESS = "http://llama-server"
DEFAULT_CONTEXT, DEFAULT_SLOTS = 8_192, 4
NO_IDLE_CONNECTIONS = httpx2.Limits(max_keepalive_connections=0)  # Each would hold one of its threads.
STOPPED = "llama-server has stopped. It is being started again, so try again soon."
# These would open it to others, load another model, move KV between slots, or store KV that was shifted.
OUR_OPTIONS = re.compile(
    r"-m|--model|-hfr?|--hf-repo|--host|--port|--connect.*|--api-.*|--slot-save-path|-cram|--cache-ram"
    r"|--cache-reuse|--no-slots|--context-shift"
)
# These change KV only by rounding, so servers that differ in them share prefixes. Each takes one value.
SPEED_OPTIONS = re.compile(r"-tb?|--threads.*|-ngl|--(n-)?gpu-layers|-dev|--device|-u?b|--u?batch-size")
# However we end, its input closes. It then removes the folder and kills its group, which has the server.
WARDEN = 'trap "" TERM; read -r _; rm -rf "$1"; kill -KILL 0'

logger = logging.getLogger(__name__)


def find_llama_server() -> str | None:
    """Look on the PATH, and beside our Python, whose environment need not be active."""
    folders = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    return shutil.which("llama-server", path=folders) if os.name == "posix" else None


def device_options(device: str | None, dtype: str | None) -> list[str]:
    if dtype:
        raise ValueError("A GGUF file has its own types. Leave out --dtype.")
    if device not in (None, "cpu"):
        raise ValueError("llama-server has its own names for GPUs. Give --device after --, or --device cpu.")
    return ["--device", "none"] if device else []


class LlamaServer:
    """Returns once the model is loaded. Its socket and the slots' files are in a private `folder`."""

    def __init__(self, program: str, model: str, context: int | None, options: Sequence[str]) -> None:
        if not Path(model).is_file():
            raise ValueError(f"Can't load the model {model!r}: there is no such file.")
        if taken := next(
            (option for option in options if OUR_OPTIONS.fullmatch(option.replace("_", "-"))), None
        ):
            raise ValueError(f"text-cache keeps control of llama-server's {taken}. Leave it out.")
        self._program, self._options, self.deaths = program, options, 0
        named = [Path(re.sub(r":[-.\d]+$", "", part)) for option in options for part in option.split(",")]
        settings = Path(os.environ.get("XDG_CONFIG_HOME", "~/.config")).expanduser(), Path("/etc")
        named += [folder / "llama.cpp/config.ini" for folder in settings]
        self._files = [*shards_of(Path(model)), *filter(os.path.isfile, named)]
        self._files_state = file_state(self._files)

        has_memory = Path("/dev/shm").is_dir() and shutil.disk_usage("/dev/shm").free > 8 * GB
        self.folder = Path(tempfile.mkdtemp(prefix="text-cache-", dir="/dev/shm" if has_memory else None))
        self.socket = str(self.folder / "server.sock")
        slots = _last_number(options, "-np", "--parallel") or DEFAULT_SLOTS
        self._command = [
            *(program, "--model", model, "--alias", Path(model).name, "--jinja", "--no-webui"),
            *("--parallel", str(slots), "--ctx-size", str(slots * (context or DEFAULT_CONTEXT))),
            *("--host", self.socket, "--slot-save-path", str(self.folder), "--cache-ram", "0"),
            *("--cache-reuse", "0", "--no-context-shift", *options),
        ]
        transport = httpx2.HTTPTransport(uds=self.socket, limits=NO_IDLE_CONNECTIONS, verify=False)
        self._client = httpx2.Client(transport=transport, base_url=ADDRESS, timeout=None, trust_env=False)
        self._log: deque[str] = deque(maxlen=100)
        self._closed = threading.Event()
        self._warden = subprocess.Popen(
            ["/bin/sh", "-c", WARDEN, "warden", self.folder], stdin=subprocess.PIPE, process_group=0
        )
        self._supervisor = threading.Thread(target=self._supervise, daemon=True)
        self._supervisor.start()
        self.properties = self._once_loaded()
        self.context: int = self.properties["default_generation_settings"]["n_ctx"]

    def call(self, path: str, body: object = None) -> Any:
        try:
            response = self._client.request("GET" if body is None else "POST", path, json=body)
        except httpx2.TransportError as error:
            raise ApiError(503, STOPPED) from error
        if response.is_error:
            raise ApiError(response.status_code, response.json()["error"]["message"])
        return response.json()

    def fingerprint(self, digests: Digests) -> str:
        """Hash all that KV and answers may depend on. An unknown option counts."""
        build = self.properties["build_info"]
        files = self._files + [Path(self._program)] * ("unknown" in build)
        pairs = pairwise(["", *self._options])
        options = [
            option for before, option in pairs if not any(map(SPEED_OPTIONS.fullmatch, (before, option)))
        ]
        return make_key(build, str(self.context), *options, *map(digests.of_file, files))

    def has_changed(self) -> bool:
        """Tell whether the fingerprint is out of date. llama.cpp maps its files, and sees a write at once."""
        with suppress(OSError):
            return file_state(self._files) != self._files_state
        return True

    def close(self) -> None:
        self._closed.set()
        self._warden.communicate()
        self._supervisor.join()
        self._client.close()

    def _once_loaded(self) -> Any:
        while not self.deaths:
            with suppress(ApiError):
                return self.call("/props")
            self._closed.wait(0.02)
        self.close()
        errors = [line for line in self._log if re.search("error|failed", line, re.IGNORECASE)]
        raise ValueError(f"llama-server didn't start: {' '.join(errors[:2] or list(self._log)[-2:])}")

    def _supervise(self) -> None:
        while not self._closed.is_set():
            status = self._run()
            self.deaths += 1
            if self._closed.wait(1):
                return
            if self.has_changed():
                logger.warning("llama-server has stopped, and its files have changed. Restart text-cache.")
                return
            logger.warning("llama-server ended with status %s, and is started again.", status)

    def _run(self) -> int | None:
        Path(self.socket).unlink(missing_ok=True)
        # Its variables are options too, and would get past both the refusals and the fingerprint.
        variables = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
        try:
            with subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                env=variables,
                process_group=self._warden.pid,
            ) as child:
                self._log.extend(child.stdout or ())
        except OSError as error:
            self._log.append(str(error))
            return None
        return child.returncode


def _last_number(options: Sequence[str], *names: str) -> int | None:
    values = [value for name, value in pairwise(options) if name in names]
    return int(values[-1]) if values and values[-1].isdecimal() else None
