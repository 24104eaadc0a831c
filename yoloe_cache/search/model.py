"""The model that an index belongs to: finding it again, opening it, and refusing any other."""

import os
from functools import partial
from typing import Any

from cache_core.files import user_path
from cache_core.stores.locations import resolve_location
from yoloe_cache import bundled
from yoloe_cache.detection.detector import DEFAULT_MODEL, Detector
from yoloe_cache.search.extraction import Recipe
from yoloe_cache.search.folder import IndexFolder, Manifest
from yoloe_cache.vocabulary.embedder import AnyClasses
from yoloe_cache.vocabulary.vocabulary import Vocabulary


class IndexModel:
    def __init__(
        self, folder: IndexFolder, model: str | os.PathLike[str] | None, options: dict[str, Any]
    ) -> None:
        self._folder, self._model = folder, model
        self.options = options  # `Detector`'s other arguments.
        self._detectors: dict[bool, Detector] = {}

    def for_search(
        self, classes: AnyClasses, template: str | None, verify: bool
    ) -> tuple[Detector, Vocabulary]:
        """Return the detector, if its weights are the index's, and the classes as it sees them."""
        manifest, detector = self._folder.manifest(), self.detector(runs_network=verify)
        self._check_weights(detector, manifest)
        return detector, detector.vocabulary(classes, template, Recipe.remembered(manifest.settings).imgsz)

    def manifest_for(self, detector: Detector) -> Manifest:
        """Return the stored manifest or a new one, and note in it where this model is."""
        model, known = detector.model, self._folder.surviving_manifest()
        self._check_weights(detector, known)
        manifest = known or Manifest(detector.model.features_key, "")
        manifest.model = (
            bundled.MODEL_NAME if model.path == bundled.CHECKPOINT else str(model.path.absolute())
        )
        manifest.without_nms = model.backbone.without_nms
        if encoder := self.options.get("encoder"):
            detector.vocabulary(["object"])  # One that doesn't fit must not be remembered.
            file = user_path(encoder)
            manifest.encoder = str(file.absolute() if file.exists() else encoder)
        return manifest

    def _check_weights(self, detector: Detector, manifest: Manifest | None) -> None:
        weights = detector.model.features_key
        if not self._folder.is_for(weights) or (manifest and manifest.weights != weights):
            raise ValueError(
                f"{self._folder.path} was made with other weights than those in {detector.model.path}, "
                "or with the other NMS branch. Give the model that made it, or index into another folder."
            )

    def opener(self, runs_network: bool) -> partial[Detector]:
        model, options = self._model, dict(self.options)
        if known := self._folder.surviving_manifest():
            if not model and known.model != bundled.MODEL_NAME and not user_path(known.model).exists():
                raise ValueError(
                    f"The index's model was {known.model}, which is gone. Say where with --model."
                )
            model = model or known.model
            options["encoder"] = options.get("encoder") or known.encoder or None
            if known.without_nms and options.get("nms") is None:
                options["nms"] = False
        if not runs_network:  # Texts are quicker on the CPU than torch is to import.
            options |= {"device": "cpu", "runtime": "auto"}
        options["cache"] = resolve_location(options.get("cache"))  # A worker has its own environment.
        return partial(Detector, model or DEFAULT_MODEL, **options)

    def detector(self, runs_network: bool) -> Detector:
        if runs_network not in self._detectors:
            self._detectors[runs_network] = self.opener(runs_network)()
        return self._detectors[runs_network]
