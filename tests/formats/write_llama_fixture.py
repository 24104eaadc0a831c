"""Adds a tiny model's entries to a fixture: `python -m tests.formats.write_llama_fixture FOLDER KIND`.

In `llama-1`, the kind "llama" was written by a release that had no snapshots for llama.cpp.
"""

import sys
import tempfile
from contextlib import closing
from pathlib import Path
from unittest import mock

import text_cache

PROMPT = list(range(40, 76))


def load(model, cache):
    """Leave out the fingerprint, which follows the versions of llama-cpp-python and of the file's writer."""
    with mock.patch("text_cache.local.llama.model.fingerprint", return_value="fixture"):
        return text_cache.CachedLlama(model, cache=cache, ttl=None, n_ctx=256, verbose=False)


if __name__ == "__main__":
    from tests.support.gguf_files import write_tiny

    with tempfile.TemporaryDirectory() as folder:
        path = write_tiny(Path(folder, "tiny.gguf"), sys.argv[2])
        with closing(load(path, sys.argv[1])) as llm:
            llm(PROMPT, max_tokens=1)
