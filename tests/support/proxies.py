"""`text-cache serve` in a process of its own."""

import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path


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
