import torch

from tests.support.language import checked_prefill, tiny, tokens
from text_cache import CachedLM
from text_cache.local.transformers.kv import workspace
from text_cache.local.transformers.kv.workspace import Layout, Stream, Workspace


def test_a_long_prompts_memory_outlasts_a_short_prompt(monkeypatch):
    lm = CachedLM(tiny(max_position_embeddings=2048), cache="memory://")
    long, short = tokens(1200), tokens(8, seed=1)
    lm.prefill(long)
    monkeypatch.delattr(Workspace, "_allocate")
    assert [checked_prefill(lm, prompt) for prompt in (short, long)] == [0, 1199]


def test_a_huge_workspace_is_not_kept_for_short_prompts(monkeypatch):
    layout = Layout([Stream(1, 4, torch.float32, torch.device("cpu"))])
    monkeypatch.setattr(workspace, "MAX_OVERSIZED_BYTES", 1000)
    huge = Workspace(layout, 1, 2000)
    assert [huge.suits(layout, 1, columns) for columns in (8, 1500, 3000)] == [False, True, False]
