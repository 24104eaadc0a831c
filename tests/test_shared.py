"""What one host computed serves another, through a Redis server or cluster."""

import pytest
import torch

from tests.support.language import checked_generate, joined, tiny, tokens
from tests.support.questions import asking
from text_cache import CachedLM, ResponseCache
from yoloe_cache import CachedYOLOE, bundled


@pytest.fixture(params=["redis_server", "redis_cluster"])
def url(request):
    found = request.getfixturevalue(request.param)
    return (found[0] if isinstance(found, list) else found).url


@pytest.mark.slow
def test_embeddings_and_images(url):
    results = []
    for _ in range(2):
        model = CachedYOLOE("shapes", cache=url, cache_images=True)
        model.set_classes(["red circle", "blue square"])
        results += model.predict(bundled.PICTURE)
        model.image_cache.flush()
        model.cache.flush()
    assert len(results[0]) == 2 and torch.equal(results[0].boxes.data, results[1].boxes.data)
    assert [cache.stats.tiers["redis"].hits for cache in (model.cache, model.image_cache)] == [2, 1]


def test_prefixes(url):
    reused = []
    for seed in (1, 2):
        lm = CachedLM(tiny(), cache=url)
        reused.append(checked_generate(lm, joined(tokens(70), tokens(9, seed)))[1])
        lm.cache.flush()
    assert reused == [0, 70]


def test_responses_also_by_meaning(url, shared_models):
    one, other = (ResponseCache(url, semantic=True) for _ in range(2))
    assert other.get(asking("What is 2+2?")) is None
    one.put(asking("What is 2+2?"), "4")
    assert [other.get(asking(text)).kind for text in ("What is 2+2?", "Add two and two")] == [
        "exact",
        "semantic",
    ]
    other.cache.flush()
