"""llama.cpp's runs and snapshots open whole. If this fails, migrate: never rewrite the fixture."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.formats.write_llama_fixture import PROMPT, load
from tests.text_cache.local.llama.test_model import answer, ask


@pytest.mark.parametrize("kind", ["llama", "hybrid"])
def test_runs_and_snapshots_decode_and_hit(tmp_path, kind):
    if not os.environ.get("REQUIRE_LLAMA"):
        pytest.importorskip("llama_cpp")
    import llama_cpp

    from tests.support.gguf_files import write_tiny

    model = write_tiny(tmp_path / "tiny.gguf", kind)
    llm = load(model, shutil.copytree(Path(__file__).with_name("llama-1"), tmp_path / "copy"))
    entries = llm.cache.get_many(llm.cache.keys()).values()
    assert (
        sorted(entry.tokens.tolist() for entry in entries) == [[]] * 2 + [PROMPT[:32]] * 2 + [PROMPT[32:]] * 2
    )
    if llama_cpp.__version__ == "0.3.38":  # Another version has other keys, since the bytes are its own.
        logits, usage = ask(llm, PROMPT)
        assert usage.cached_tokens == 35
        # Another processor rounds differently.
        np.testing.assert_allclose(logits[0], answer(load(model, "memory://"), PROMPT)[0], atol=0.05)
