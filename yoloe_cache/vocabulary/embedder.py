"""Making a `Vocabulary` from whatever a user gives as classes. All of it is checked here, once."""

import math
import os
import reprlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from cache_core.files import user_path
from cache_core.forks import ForkSafeLock
from yoloe_cache.encoder.vectors import TextVectors
from yoloe_cache.families import YOLOE, Family
from yoloe_cache.fingerprint import Fingerprint
from yoloe_cache.media import mistakes
from yoloe_cache.media.letterbox import input_size
from yoloe_cache.vocabulary.examples import BoxEmbedder, embed_examples
from yoloe_cache.vocabulary.names import checked_names
from yoloe_cache.vocabulary.npz import PromptEmbeddings, load_prompt_embeddings
from yoloe_cache.vocabulary.prompts import Classes, Prompts, read_prompts
from yoloe_cache.vocabulary.text_layer import Linear, TextLayer
from yoloe_cache.vocabulary.vocabulary import Vocabulary

AnyClasses = Prompts | PromptEmbeddings | Vocabulary | os.PathLike[str]

MAX_REMEMBERED = 4096
# On a CPU the text layer is most of the time of a class change. These are its results, by the content of the
# layer and of the vector, so no edit of a model can outdate one.
_remembered: LRUCache[tuple[bytes, bytes], NDArray[np.float32]] = LRUCache(MAX_REMEMBERED)
_lock = ForkSafeLock()


@dataclass(frozen=True)
class PromptHead:
    """The parts of a checkpoint that turn texts and example boxes into class embeddings."""

    name: str  # As in an NPZ file.
    fingerprint: Fingerprint
    encoder: str  # The name of the encoder that it was trained with.
    engine: str  # What runs the encoder: "onnx", "openvino" or a torch device.
    text_layer: TextLayer
    linear: Linear  # What runs that layer, on the CPU.
    width: int
    imgsz: Any
    stride: int
    box_embedder: Callable[[list[int]], BoxEmbedder]  # For an input size.
    current_weights: Callable[[], str] | None = None  # If they may have changed since `fingerprint`.
    check_labels: Callable[[Sequence[str]], None] = lambda labels: None  # Raises if they can't be used.
    family: Family = YOLOE

    def input_size(self, imgsz: Any = None) -> list[int]:
        """Return the network's height and width for `imgsz`, which is by default its own."""
        size, limit = input_size(self.imgsz if imgsz is None else imgsz, self.stride), self.family.max_patches
        if limit and size[0] * size[1] > limit * self.stride**2:
            side = math.isqrt(limit) * self.stride
            raise ValueError(f"imgsz is at most {side:,} for {self.name}. For small objects, use tiles.")
        return size


@dataclass(frozen=True)
class Embedder:
    vectors: TextVectors
    head: PromptHead

    def vocabulary(self, classes: AnyClasses, template: str | None = None, imgsz: Any = None) -> Vocabulary:
        """Check and embed the classes. `imgsz` is the size at which example images are read."""
        is_npz = isinstance(classes, str | os.PathLike) and os.fspath(classes).lower().endswith(".npz")
        if template is not None and (is_npz or isinstance(classes, Vocabulary | PromptEmbeddings)):
            raise ValueError("A template needs prompts that are texts.")
        if isinstance(classes, Vocabulary):
            if classes.origin and not classes.origin.fits(self.head.fingerprint):
                raise ValueError(
                    f"This vocabulary was made with other weights than this {self.head.name!r}. "
                    "Give the names instead."
                )
            return classes
        if isinstance(classes, PromptEmbeddings):
            return self.from_saved(classes, "This set of embeddings")
        if isinstance(classes, str | os.PathLike) and is_npz:
            return self.from_saved(load_prompt_embeddings(classes), os.fspath(classes))
        if isinstance(classes, str | os.PathLike):
            classes = _read_class_file(classes)
        labels, prompts = zip(*read_prompts(classes, template), strict=True)
        self.head.check_labels(labels)
        is_text = np.array([isinstance(prompt, str) for prompt in prompts])
        rows = np.empty((len(prompts), self.head.width), np.float32)
        if examples := [prompt for prompt in prompts if not isinstance(prompt, str)]:
            head = self.head
            size = head.input_size(imgsz)
            weights = head.current_weights() if head.current_weights else head.fingerprint.weights
            rows[~is_text] = embed_examples(examples, self.vectors.cache, weights, size, head.box_embedder)
        if is_text.any():
            texts = [prompt for prompt in prompts if isinstance(prompt, str)]
            rows[is_text] = self.texts(texts if template else list(map(self.head.family.worded, texts)))
        own = (classes.ids, classes.thresholds) if isinstance(classes, Classes) else ()
        return Vocabulary(labels, rows, True, *own).made_with(self.head.fingerprint)

    def texts(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Return a class embedding for each text."""
        head = self.head
        vectors = self.vectors.of(texts, head.encoder, head.width, head.engine)
        if len(vectors) > MAX_REMEMBERED:
            return head.text_layer(vectors, head.linear)
        keys = [(head.text_layer.digest, vector.tobytes()) for vector in vectors]
        with _lock:
            rows = {key: row for key in keys if (row := _remembered.get(key)) is not None}
        if missing := [n for n, key in enumerate(keys) if key not in rows]:
            new = {
                keys[n]: row.copy()
                for n, row in zip(missing, head.text_layer(vectors[missing], head.linear), strict=True)
            }
            rows |= new
            with _lock:
                _remembered.update(new)
        return np.array([rows[key] for key in keys])

    def from_embeddings(self, names: Iterable[str], embeddings: Any, merged: bool = False) -> Vocabulary:
        """Copy embeddings, a tensor or an array of (1, names, dimensions), into a vocabulary."""
        self.head.check_labels(names := checked_names(names))
        if hasattr(embeddings, "detach"):
            embeddings = embeddings.detach().float().cpu().numpy()
        if not isinstance(embeddings, np.ndarray):
            raise TypeError(f"Embeddings are a tensor or a numpy array, not {type(embeddings).__name__}.")
        if embeddings.shape != (shape := (1, len(names), self.head.width)):
            raise ValueError(
                f"Embeddings for {len(names)} classes have shape {shape}, not {embeddings.shape}."
            )
        rows = embeddings[0].astype(np.float32)
        if not np.isfinite(rows).all():
            raise ValueError("Embeddings must be finite, and these hold NaN or infinity.")
        return Vocabulary(names, rows, merged).made_with(self.head.fingerprint)

    def from_saved(self, saved: PromptEmbeddings, title: str) -> Vocabulary:
        name = self.head.name
        if not (saved.fingerprint.fits(self.head.fingerprint) if saved.fingerprint else saved.model == name):
            origin = "other weights of the same name" if saved.model == name else repr(saved.model)
            raise ValueError(
                f"{title} was made with {origin}, not with this {name!r}. Embed the names again."
            )
        vocabulary = self.from_embeddings(saved.names, saved.embeddings, saved.merged)
        return vocabulary.made_with(vocabulary.origin, saved.taught_from)

    def to_saved(self, vocabulary: Vocabulary) -> PromptEmbeddings:
        names, embeddings = list(vocabulary.prompt_names), vocabulary.embeddings[None]
        self.from_embeddings(names, embeddings)  # Others may have put them on the network.
        notes = self.head.fingerprint, vocabulary.merged, vocabulary.taught_from
        return PromptEmbeddings(names, embeddings, self.head.name, *notes)


def _read_class_file(given: str | os.PathLike[str]) -> Classes:
    from yoloe_cache.vocabulary.class_files import read_classes  # Its parsers are slow to import.

    kind = mistakes.kind_of(given)
    if kind == mistakes.CLASS_FILE or (not kind and os.path.isfile(user_path(given))):  # noqa: PTH113
        return read_classes(given)
    if isinstance(given, str) and kind in (None, mistakes.FOLDER):  # A folder is often named for its class.
        raise TypeError(f"Classes are a list of names. For one class, write [{reprlib.repr(given)}].")
    cause = (
        mistakes.mistaken_for("a list of names or a class file", kind) if kind else "there is no such file"
    )
    raise TypeError(f"Can't use {mistakes.without_password(given)} as the classes: {cause}.")
