"""Retrieved texts are computed once, and then serve prompts in any order."""

from typing import Any

from text_cache import CachedLM

LISBON = "Notes on Lisbon. Tram 28 climbs through the old town. The local sweet is a custard tart."
OSLO = "Notes on Oslo. Ferries leave for the islands all day. The best view is from the opera house."
KYOTO = "Notes on Kyoto. A bamboo grove lies to the west. The best view is from Kiyomizu-dera."

lm = CachedLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", cache="memory://", dtype="float32")
notes = lm.documents(system="Answer from the notes, in one sentence.")
print(f"Computed {notes.warm([LISBON, OSLO, KYOTO]).computed_tokens} tokens of documents.")


def show(usage: Any) -> None:
    print(f"{usage.cached_tokens} tokens cached, {usage.computed_tokens} computed:", end=" ")


for question, retrieved in (
    ("Where is the best view in Kyoto?", [OSLO, LISBON, KYOTO]),
    ("What is the local sweet in Lisbon?", [KYOTO, LISBON]),
):
    prompt = notes.prompt(question, retrieved)
    output = notes.generate(prompt, max_new_tokens=20, stop_strings=".", on_usage=show)
    print(lm.tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True))
