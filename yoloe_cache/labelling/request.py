"""What a job was asked to find, and with which model. It can be sent to another machine."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from cache_core import make_key
from cache_core.digests import Digests
from cache_core.files import user_path
from yoloe_cache import bundled
from yoloe_cache.families import YOLOE
from yoloe_cache.labelling.detectors import LazyDetector
from yoloe_cache.labelling.model import Setup
from yoloe_cache.media.kinds import WHOLE, Clip
from yoloe_cache.media.pictures import Picture
from yoloe_cache.network.identity import ModelIdentity, content_digest
from yoloe_cache.vocabulary.embedder import AnyClasses
from yoloe_cache.vocabulary.npz import PromptEmbeddings, load_prompt_embeddings
from yoloe_cache.vocabulary.prompts import Classes, Prompts, read_prompts
from yoloe_cache.vocabulary.vocabulary import Vocabulary


@dataclass
class Request:
    """Holds a job's classes and settings. It reads and checks the classes, and loads no model."""

    detector: LazyDetector
    wanted: AnyClasses | None  # None stands for the model's own classes.
    template: str | None
    settings: dict[str, Any]  # As `Detector.detect` takes them.
    clip: Clip = WHOLE
    track: bool = False
    inputs: list[Path] = field(default_factory=list)  # The files that the classes come from.

    def __post_init__(self) -> None:
        if isinstance(self.wanted, str | os.PathLike):
            from yoloe_cache.vocabulary.class_files import read_classes  # Its parsers are slow to import.

            self.inputs = [file := user_path(self.wanted)]
            if not file.exists():
                raise FileNotFoundError(f"{file} is no class file or NPZ file. Names are given as a list.")
            self.wanted = file if file.suffix.lower() == ".npz" else read_classes(file)
        if not isinstance(self.wanted, Path | PromptEmbeddings | Vocabulary | None):
            self.wanted = _as_classes(self.wanted)
            read_prompts(self.wanted, self.template)
            images = (image for image in self.wanted.images if isinstance(image, str | os.PathLike))
            self.inputs = [*self.inputs, *map(user_path, images)]
        saved = load_prompt_embeddings(self.wanted) if isinstance(self.wanted, Path) else self.wanted
        self._embeddings, self.taught_from = None, tuple[dict[str, Any], ...]()
        if isinstance(saved, PromptEmbeddings | Vocabulary):
            names = saved.prompt_names if isinstance(saved, Vocabulary) else saved.names
            self._embeddings = make_key(json.dumps([list(names), saved.merged]), saved.embeddings.tobytes())
            self.taught_from = saved.taught_from

    @property
    def classes(self) -> Classes:
        """The prompts, of which there are none if the classes came as embeddings."""
        return self.wanted if isinstance(self.wanted, Classes) else Classes({}, [])

    def identify(self, with_default_encoder: bool = True) -> tuple[str, dict[str, Any]]:
        """Return the key and the provenance of all that decides the detections. Journals store both."""
        detector, classes, digests = self.detector, self.classes, Digests(self.detector.cache)
        texts = [prompt for prompts in classes.values() for prompt in prompts if isinstance(prompt, str)]
        identity = ModelIdentity(detector.model, detector.encoder, detector.cache)
        model, family = identity.provenance(bool(texts) and with_default_encoder), identity.family
        own = self.wanted if isinstance(self.wanted, Vocabulary) else classes
        default_template = family.template if texts and not self.template else None
        # The same template would wrap these too, if the user gave it.
        as_typed = [text for text in texts if default_template and family.worded(text) == text]
        facts = {
            **dict.fromkeys(["model", "weights"]),
            "prompts": {name: [_shown(prompt, digests) for prompt in classes[name]] for name in classes}
            or None,
            "template": self.template or default_template,
            "without_template": as_typed or None,
            "embeddings": self._embeddings,
            **model,
            "family": None if family == YOLOE else family.name,
            **{"conf": family.conf, "iou": family.iou} | self.settings,
            "class_conf": {**own.thresholds, **self.settings.get("class_conf", {})},
            "no_nms": detector.nms is False or None,
            "track": self.track or None,
            **({} if self.clip == WHOLE else asdict(self.clip)),
        }
        # Through JSON, so that it is plain data, and equal to what the journal gives back.
        known = {name: value for name, value in facts.items() if value is not None}
        provenance = json.loads(json.dumps(known, default=lambda numbers: np.asarray(numbers).tolist()))
        by_content = provenance | {"model": "weights" in model or os.fspath(detector.model)}
        labels = own.labels if isinstance(own, Vocabulary) else own
        ids = dict(zip(labels, map(int, own.ids), strict=True)) or None
        return make_key(json.dumps([by_content, ids], sort_keys=True)), provenance

    def setup(self, vocabulary: Vocabulary, has_masks: bool) -> tuple[str, Setup]:
        """Return the key and the setup once the model is loaded, which may have downloaded its files."""
        key, provenance = self.identify()
        return key, Setup(vocabulary.names, has_masks, provenance, self.classes.placeholders, self.model)

    @property
    def model(self) -> str:
        """The model as a later command finds it again, from any folder."""
        path = user_path(model := os.fspath(self.detector.model))
        return str(path.absolute()) if path.exists() and model != bundled.MODEL_NAME else model


def _as_classes(prompts: Prompts) -> Classes:
    if isinstance(prompts, Classes):
        return prompts
    by_label: dict[str, list[Any]] = {}
    for label, prompt in read_prompts(prompts):
        by_label.setdefault(label, []).append(
            prompt if isinstance(prompt, str) else {"image": prompt.image, "boxes": prompt.boxes}
        )
    return Classes(by_label, list(range(len(by_label))))


def _shown(prompt: Any, digests: Digests) -> Any:
    if isinstance(prompt, str):
        return prompt
    if not isinstance(image := prompt["image"], str | os.PathLike):
        return {"digest": Picture(image).digest, "boxes": prompt["boxes"]}
    digest = content_digest(user_path(image), digests)
    return {"image": Path(image).name, "digest": digest, "boxes": prompt["boxes"]}
