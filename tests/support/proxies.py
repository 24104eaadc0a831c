"""`text-cache serve` in a process of its own."""

import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def proxy(upstream, *options):
    """The process, with its `url`. Afterwards it has its `log`."""
    program = Path(sys.executable).with_name("text-cache")
    command = [program, "serve", "--upstream", upstream, "--port", "0", *map(str, options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            greeting = process.stdout.readline()
            found = re.match(r"Listening on (\S+),", greeting)
            assert found, greeting + process.stdout.read()
            process.url = found[1]
            yield process
        finally:
            process.terminate()
            process.log = process.stdout.read()
