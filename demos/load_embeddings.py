"""Save class embeddings, then load them both ways: into a model, and with numpy alone."""

import tempfile
from pathlib import Path

from yoloe_cache import CachedYOLOE, bundled, load_prompt_embeddings

with tempfile.TemporaryDirectory() as folder:
    file = Path(folder, "shapes.npz")
    author = CachedYOLOE("shapes", cache=folder)  # The bundled toy model.
    author.set_classes(["red circle", "blue square"])
    author.save_prompt_embeddings(file)

    model = CachedYOLOE("shapes", cache="memory://")
    model.load_prompt_embeddings(file)
    (result,) = model.predict(bundled.PICTURE, verbose=False)
    print("The toy model found:", result.verbose())

    saved = load_prompt_embeddings(file)  # This call alone would import neither torch nor Ultralytics.
    print("The file holds:", saved.names, saved.embeddings.shape, "for", saved.model)
