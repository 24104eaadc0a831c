"""Where a prompt left a stored one, and the share of tokens that was reused."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from prometheus_client import CollectorRegistry

from cache_core import packing
from cache_core.commands import cache_commands
from cache_core.metrics import CacheCollector
from tests.support.language import tiny
from text_cache import CachedLM
from text_cache.local.runs import Prefixes, Run
from text_cache.local.storage import RunCodec, open_kv_cache

TEXT = "".join(f"Rule {number} holds. " for number in range(8))


class ArraysCodec(RunCodec):
    engine = "arrays"

    def encode(self, value):
        return packing.pack([value.tokens, *value.tensors])

    def decode(self, data):
        (tokens, *arrays), _ = packing.unpack(data)
        return Run(tokens, tuple(arrays))


class Chain:
    """An engine whose tokens are bytes of UTF-8, and whose KV is zeros."""

    def __init__(self, location="memory://"):
        self.prefixes, self.decoded = Prefixes(open_kv_cache(ArraysCodec(), location, None, None)), 0

    def decode(self, tokens):
        self.decoded += 1
        return bytes(tokens).decode(errors="replace")

    def ask(self, text, root="root"):
        tokens = np.array(list(text.encode()), np.int32)
        path = self.prefixes.match(root, tokens)
        divergence = self.prefixes.divergence(root, tokens, path, self.decode)
        self.prefixes.store(root, tokens, path, [1], lambda start, end: (np.zeros(end - start, np.uint8),))
        self.prefixes.cache.flush()
        return divergence


def test_a_difference_is_found_at_every_position():
    for position in range(70):
        chain = Chain()
        assert chain.ask(TEXT) is None
        found = chain.ask(TEXT[:position] + "#changed")
        assert (found.position, found.prompt) == (position, "#changed")
        assert (found.shared, found.stored) == (TEXT[:position][-16:], TEXT[position:][:16])


@pytest.mark.parametrize("length", [5, 32, 40, 64])
def test_repeating_shortening_or_extending_is_no_divergence(length):
    chain, start = Chain(), TEXT[:length]
    for text in (start, start, start + " One question", start + "\nAnother", start[:-2]):
        assert chain.ask(text) is None


@pytest.mark.parametrize("position", [0, 10, 32])
def test_another_root_or_a_cleared_cache_shows_no_text(position):
    chain = Chain()
    chain.ask(TEXT, root="one tenant")
    assert chain.ask(TEXT[:position] + "#", root="another") is None
    chain.prefixes.cache.clear()
    assert chain.ask("#", root="one tenant") is None


def test_a_new_process_finds_a_difference_inside_a_run(tmp_path):
    Chain(tmp_path).ask(TEXT)
    found = Chain(tmp_path).ask(TEXT[:40] + "#")
    assert (found.position, found.stored) == (40, TEXT[40:56])


def test_text_is_decoded_on_demand_in_whole_characters_and_printed_on_one_line():
    chain = Chain()
    chain.ask("café\n")
    found = chain.ask("cafè\x1b")
    assert (found.position, chain.decoded) == (4, 0)
    expected = r"The prompt left a stored one at token 4, after 'caf': it has 'è\x1b' in place of 'é\n'."
    assert str(pickle.loads(pickle.dumps(found))) == str(found) == expected


class Letters:
    """A tokenizer of ASCII, with ids that a tiny model has."""

    def encode(self, text):
        return torch.tensor([[ord(letter) - 29 for letter in text]])

    def decode(self, tokens):
        return "".join(chr(token + 29) for token in tokens)


def test_a_timestamp_in_the_system_prompt_is_named_and_the_statistics_show_its_cost(tmp_path):
    lm, usages = CachedLM(tiny(), Letters(), tmp_path), []
    prompts = [f"At 9:4{minute} {TEXT}"[:100].upper() for minute in range(5)]
    for prompt in prompts:
        lm.generate(lm.tokenizer.encode(prompt), max_new_tokens=1, on_usage=usages.append)
    assert usages[0].divergence is None
    found = usages[1].divergence
    assert (found.position, found.shared) == (6, "AT 9:4")
    assert (found.prompt, found.stored) == (prompts[1][6:22], prompts[0][6:22])
    assert repr(usages[1]) == "Usage(cached_tokens=6, computed_tokens=94)"

    stats, lead = lm.cache.stats, "4.8% of prompt tokens reused (24 of 500)"
    assert (stats.token_reuse, stats.hit_rate) == (0.048, 0.8)
    assert str(stats).startswith(lead)
    registry = CollectorRegistry()
    registry.register(CacheCollector(lm=lm.cache))
    assert registry.get_sample_value("prompt_cache_token_reuse_ratio", {"cache": "lm", "kind": "kv"}) == 0.048
    lm.cache.flush()
    command = ["stats", "--cache", str(tmp_path)]
    shown = CliRunner().invoke(cache_commands, command).stdout
    assert shown.splitlines()[1] == f"kv: {lead}" and "80%" not in shown
    kinds = json.loads(CliRunner().invoke(cache_commands, [*command, "--json"]).stdout)["kinds"]
    assert kinds["kv"]["token_reuse"] == 0.048


def test_salts_keep_divergences_apart_and_ids_stand_in_for_text(lm):
    lm.prefill([[5, 6, 7]], salt="one")
    assert lm.prefill([[5, 6, 8]], salt="two").divergence is None
    found = lm.prefill([[5, 6, 9]], salt="one").divergence
    assert (found.shared, found.prompt, found.stored) == ("[5][6]", "[9]", "[7]")


def test_engines_share_a_folder_but_never_a_key(tmp_path):
    chain, ours = Chain(tmp_path), CachedLM(tiny(), cache=tmp_path).cache
    chain.ask(TEXT)
    keys = chain.prefixes.cache.keys()
    assert ours.stats.tiers["disk"].entries == len(keys) == 4
    assert (ours.get_many(keys), ours.stats.errors) == ({}, 0)


def test_the_chain_needs_no_torch():
    modules = ", ".join(f"text_cache.local.{name}" for name in ("arrivals", "storage", "usage"))
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
