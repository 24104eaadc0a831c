"""A response cache before a local model: an equal request runs no model, and a new one reuses the prefix."""

import time
from typing import Any

from text_cache import CachedLM, ResponseCache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = {"role": "system", "content": "You answer questions about a camera store, in one sentence."}

lm = CachedLM.from_pretrained(MODEL, cache="memory://", dtype="float32")
responses = ResponseCache("memory://")


def generate(request: dict[str, Any]) -> str:
    inputs = lm.tokenizer.apply_chat_template(
        request["messages"], add_generation_prompt=True, return_tensors="pt"
    )
    output = lm.generate(**inputs, max_new_tokens=request["max_tokens"])
    return str(lm.tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))


for question in ("Do you sell lenses?", "Do you sell lenses?", "Do you repair cameras?"):
    request = {"model": MODEL, "max_tokens": 12, "messages": [SYSTEM, {"role": "user", "content": question}]}
    start = time.perf_counter()
    answer = responses.get_or_call(request, generate)
    print(f"{question} {answer} ({1000 * (time.perf_counter() - start):,.1f} ms)")
print(f"Response hits: {responses.cache.stats.hits}. Prefix hits: {lm.cache.stats.hits}.")
