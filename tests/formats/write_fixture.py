"""Writes a new format's fixtures: `python -m tests.formats.write_fixture FOLDER`. Old ones stay."""

import sys
from pathlib import Path

from cache_core import BytesCodec, Cache, Namespace
from tests.support.language import tiny
from tests.support.questions import asking
from text_cache import CachedLM, ResponseCache
from yoloe_cache import CachedYOLOE, bundled

if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    folder.mkdir()
    cache = folder / "cache"
    detector = CachedYOLOE("shapes", cache=cache, cache_images=True)
    detector.set_classes({"round": ["red circle", "yellow circle"], "\u65b9": "blue square"})
    detector.save_prompt_embeddings(folder / "classes.npz")
    detector.predict(bundled.PICTURE, imgsz=64)
    CachedLM(tiny(), cache=cache, ttl=None).prefill(list(range(3, 43)))
    hybrid = tiny("lfm2", layer_types=["conv", "full_attention"])
    CachedLM(hybrid, cache=cache, ttl=None).prefill(list(range(50, 58)))
    responses = ResponseCache(cache, ttl=None, semantic=True)
    responses.put(asking("How do I reset my password?"), {"text": "Under Settings."}, salt="tenant")
    responses.report(responses.get(asking("Steps to reset my password"), salt="tenant"))
    responses.put(asking("What is 2+2?"), "4")
    Cache(Namespace("own"), BytesCodec(), cache).put("large", bytes(range(256)) * 300)
