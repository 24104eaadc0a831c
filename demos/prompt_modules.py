"""Modules are computed once, and then serve prompts in any combination."""

from pathlib import Path

from text_cache import CachedLM, Schema

lm = CachedLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", cache="memory://", dtype="float32")
modules = lm.modules(Schema.load(Path(__file__).with_name("guides.yaml")))
print(f"Computed {modules.warm().computed_tokens} tokens of modules.")

for prompt in (
    modules.prompt("Where is the best view in Kyoto?", ["system", "kyoto", "formal"]),
    modules.prompt(
        "How many days does Mira stay?", ["system", "lisbon", "traveller"], {"name": "Mira", "days": "3"}
    ),
):
    counts = modules.prefill(prompt)
    output = modules.generate(prompt, max_new_tokens=20, stop_strings=".", tokenizer=lm.tokenizer)
    print(f"{counts.cached_tokens} tokens cached, {counts.computed_tokens} computed:", end=" ")
    print(lm.tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True))
