"""A detector and a language model on one cache folder, and one table of what they stored."""

import tempfile

from cache_core.commands import cache_commands
from text_cache import CachedLM
from yoloe_cache import CachedYOLOE, bundled

with tempfile.TemporaryDirectory() as folder:
    detector = CachedYOLOE("shapes", cache=folder)  # The bundled toy model.
    lm = CachedLM.from_pretrained("openai-community/gpt2", cache=folder)

    for classes in (["red circle", "blue square"], ["red circle", "green triangle"]):
        detector.set_classes(classes)
        (result,) = detector.predict(bundled.PICTURE, verbose=False)
        prompt = f"A caption lists what a picture shows. The picture shows {result.verbose()}and"
        inputs = lm.tokenizer(prompt, return_tensors="pt")
        output = lm.generate(**inputs, max_new_tokens=6, pad_token_id=lm.tokenizer.eos_token_id)
        print(lm.tokenizer.decode(output[0]))

    detector.cache.flush()
    lm.cache.flush()
    print()
    cache_commands(["stats", "--cache", folder], standalone_mode=False)
