"""Two questions behind one long system prompt, which GPT-2 computes once. `text-cache demo` shows more."""

import tempfile
import time

import torch

from text_cache import CachedLM

SYSTEM = (
    "You answer questions about a camera store. "
    + "Returns are accepted within 30 days with a receipt. " * 40
)

with tempfile.TemporaryDirectory() as folder:
    lm = CachedLM.from_pretrained("openai-community/gpt2", cache=folder)
    lm.prefill(lm.tokenizer(SYSTEM).input_ids)

    for question in (" Question: Can I return a lens?", " Question: Do you ship abroad?"):
        ids = lm.tokenizer(SYSTEM + question, return_tensors="pt").input_ids
        start = time.perf_counter()
        ours = lm.prefill(ids)
        middle = time.perf_counter()
        with torch.no_grad():
            full = lm.model(ids, logits_to_keep=1).logits[:, -1]
        end = time.perf_counter()
        same = torch.allclose(ours.logits, full, atol=1e-3, rtol=0)
        print(f"Computed {ours.computed_tokens} of {ids.shape[1]} tokens, same next-token scores: {same}")
        print(f"  {middle - start:.3f} s with the cache, {end - middle:.3f} s without")

    lm.cache.flush()  # Before the folder goes.
