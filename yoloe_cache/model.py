"""`CachedYOLOE`: Ultralytics' YOLOE, with its text prompts served from the cache."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import torch
from numpy.typing import NDArray
from torch import Tensor

from cache_core import Budget, Cache
from cache_core.digests import file_state
from cache_core.stores.locations import Location
from yoloe_cache import bundled, npz, upstream, validation
from yoloe_cache.checkpoints import fingerprint_of, locate_checkpoint
from yoloe_cache.embedder import Embedder
from yoloe_cache.examples import embed_examples
from yoloe_cache.finisher import finished
from yoloe_cache.names import checked_names
from yoloe_cache.predict import calls
from yoloe_cache.predict.image_cache import ImageCache
from yoloe_cache.predict.predictor import Call, MaskPredictor, Predictor
from yoloe_cache.prompts import Prompts, read_prompts
from yoloe_cache.vocabulary import Vocabulary, check_not_renamed, install, ready_vocabulary, vocabulary_of

DEFAULT_IMGSZ = 640


class CachedYOLOE(upstream.YOLOE):  # type: ignore[misc]
    """An `ultralytics.YOLOE` whose text encoder runs once per class name, across processes and checkpoints.

    Args:
        model: As in Ultralytics, or "shapes" for the bundled toy.
        task: As in Ultralytics.
        verbose: As in Ultralytics.
        encoder: A TorchScript file, an open_clip folder, or an open_clip "model:tag". By default the file
            that Ultralytics would use.
        cache: A folder, "memory://" or "redis://…". By default `PROMPT_CACHE_URL`, or else the
            user's cache folder.
        cache_images: Keep what the network computes from each still image, so that other classes or another
            `conf` skip the network.
        budget: Byte limits for the embeddings.
        image_budget: Byte limits for the images.

    Given another `CachedYOLOE`, each of these that is left out is the other's.
    """

    _embedder: Embedder

    def __init__(
        self,
        model: str | Path | upstream.YOLOE = "yoloe-11s-seg.pt",
        task: str | None = None,
        verbose: bool = False,
        *,
        encoder: str | os.PathLike[str] | None = None,
        cache: Location = None,
        cache_images: bool | None = None,
        budget: Budget | None = None,
        image_budget: Budget | None = None,
    ) -> None:
        other = model if isinstance(model, CachedYOLOE) else None
        embedder = (
            other._embedder.changed(encoder, cache, budget) if other else Embedder(encoder, cache, budget)
        )
        file = locate_checkpoint(model) if isinstance(model, str | Path) else None
        state = file_state([file]) if file else None
        super().__init__(file or model, task, verbose)
        self.__dict__ = dict(self.__dict__)  # Given another model, Ultralytics shares its very attributes.
        self._embedder = embedder
        self._own_class = type(self)
        self.cache_images: bool = bool(other and other.cache_images) if cache_images is None else cache_images
        self._image_cache: ImageCache | None = None
        if other and other._image_cache and cache is None and image_budget is None:
            self._image_cache = other._image_cache
        elif self.cache_images or image_budget:
            self._image_cache = ImageCache(embedder.location, image_budget)
        self._outdated_prompts: Tensor | None = None  # What the network had when its weights changed.
        if isinstance(self.model, torch.nn.Module):
            if not upstream.is_network(self.model):
                raise ValueError(f"{self.model_name} is a {type(self.model).__name__}, not a YOLOE model.")
            self._identify(state if file and state == file_state([file]) else None)

    def __getstate__(self) -> dict[str, Any]:
        # These hold locks, open files and data loaders, and are built again on demand.
        return {**super().__getstate__(), "predictor": None, "trainer": None}

    @property
    def cache(self) -> Cache[NDArray[Any]]:
        """The cache of class embeddings."""
        return self._embedder.cache

    @property
    def image_cache(self) -> ImageCache:
        """The cache of images' features, which `predict` uses while `cache_images` is set."""
        if self._image_cache is None:
            self._image_cache = ImageCache(self._embedder.location, None)
        return self._image_cache

    @property
    def names(self) -> dict[int, str]:
        """The labels by their numbers."""
        if upstream.is_network(self.model):
            return dict(vocabulary_of(self.model).labels)
        return dict(super().names)

    @property
    def task_map(self) -> dict[str, dict[str, Any]]:
        tasks: dict[str, dict[str, Any]] = super().task_map
        tasks["detect"]["predictor"], tasks["segment"]["predictor"] = Predictor, MaskPredictor
        return tasks

    def get_text_pe(self, texts: Iterable[str]) -> Tensor:
        """The embeddings of some names, as (1, names, dimensions)."""
        network = self._network()
        return finished(network, self._embedder(network, checked_names(texts)))

    def set_classes(
        self,
        classes: Prompts,
        embeddings: Tensor | NDArray[Any] | None = None,
        *,
        template: str | None = None,
        imgsz: Any = None,
    ) -> None:
        """Detect these classes from the next frame on. The encoder runs at most once, over unseen texts.

        Args:
            classes: Names, or labels with their prompts: {"vehicle": ["car", "truck"], "logo": {"image":
                "shop.jpg", "boxes": [[left, top, right, bottom]]}}. A label's score is its best prompt's.
            embeddings: Of shape (1, classes, dimensions). The names are then mere labels, and may repeat.
            template: Wraps each text, as in "a photo of a {}".
            imgsz: The size at which example images are read. By default the model's.
        """
        if upstream.why_classes_are_fixed(self._network()):
            self._check_fixed_classes(checked_names(classes), embeddings)
        elif embeddings is None:
            self._install(self._vocabulary(classes, template, imgsz))
        elif template is not None:
            raise ValueError("A template has no effect on ready embeddings. Give one or the other.")
        else:
            self._install(ready_vocabulary(self.model, classes, embeddings))

    def predict(
        self,
        source: Any = None,
        stream: bool = False,
        visual_prompts: Any = None,
        refer_image: Any = None,
        predictor: Any = None,
        *,
        prompts: Prompts | npz.PromptEmbeddings | None = None,
        template: str | None = None,
        **kwargs: Any,
    ) -> Any:
        """As in Ultralytics, and safe from many threads.

        `prompts` are the classes for this call only: what `set_classes` takes, or loaded embeddings.
        """
        if template is not None and (prompts is None or isinstance(prompts, npz.PromptEmbeddings)):
            raise ValueError("A template needs prompts that are texts.")
        if isinstance(kwargs.get("classes"), Iterable) and not isinstance(kwargs["classes"], str):
            kwargs["classes"] = [int(number) for number in kwargs["classes"]]
        if kwargs.get("visualize") and not visual_prompts:
            predictor = predictor or super().task_map[self.task]["predictor"]
        if visual_prompts or predictor:
            if prompts is not None:
                raise ValueError("prompts can't be combined with visual_prompts, predictor or visualize.")
            with upstream.keeping_thread_count():
                return super().predict(source, stream, visual_prompts, refer_image, predictor, **kwargs)
        vocabulary = None if prompts is None else self._vocabulary(prompts, template, kwargs.get("imgsz"))
        call = Call(vocabulary, self.image_cache if self.cache_images else None)
        return calls.start(self, call, source, stream, kwargs)

    def save_prompt_embeddings(self, file: str | os.PathLike[str]) -> Path:
        """Save the current classes to an NPZ file, which Ultralytics can load too."""
        if getattr(self._network(), "pe", None) is None:
            raise ValueError("There are no prompt embeddings to save. Call set_classes first.")
        current = vocabulary_of(self.model)
        if current.embeddings is self._outdated_prompts:
            raise ValueError("The weights have changed since the classes were set. Call set_classes again.")
        names = list(current.prompt_names.values())
        array = ready_vocabulary(self.model, names, current.embeddings).embeddings.cpu().numpy()
        model = upstream.npz_model_name(self)
        return npz.save_prompt_embeddings(
            file, npz.PromptEmbeddings(names, array, model, self._fingerprint, current.merged)
        )

    def load_prompt_embeddings(self, file: str | os.PathLike[str]) -> None:
        """Set the classes from an NPZ file that was made with these weights."""
        saved = npz.load_prompt_embeddings(file)
        self._check_origin(saved, str(file))
        if upstream.why_classes_are_fixed(self.model):
            self._check_fixed_classes(saved.names, saved.embeddings)
        else:
            self._install(ready_vocabulary(self.model, saved.names, saved.embeddings, saved.merged))

    def get_vocab(self, names: Iterable[str]) -> Any:
        names = checked_names(names.values() if isinstance(names, dict) else names)
        self._promptable_network()
        with upstream.embedding_with(self._embedder):
            return super().get_vocab(names)

    def val(self, validator: Any = None, load_vp: bool = False, *args: Any, **kwargs: Any) -> Any:
        """As in Ultralytics, but a class of the data set is looked for with its prompts, if any are set."""
        is_prompted = hasattr(self.model, "pe") and not upstream.why_classes_are_fixed(self.model)
        is_prompted = is_prompted and self.model.pe is not self._outdated_prompts
        validator = validator or self.task_map[self.task]["validator"]
        if is_prompted and not load_vp and isinstance(validator, type):
            validator = validation.scoring(vocabulary_of(self.model), validator, self.get_text_pe)
        with upstream.embedding_with(self._embedder):
            return super().val(validator, load_vp, *args, **kwargs)

    def export(self, **kwargs: Any) -> Any:
        if getattr(self.model, "pt_path", None) == str(bundled.CHECKPOINT):
            self.model.pt_path = bundled.CHECKPOINT.name  # Or the export would land inside the package.
        with upstream.embedding_with(self._embedder):
            return super().export(**kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        config = self._network().yaml
        if Path(config.get("yaml_file", "")).name == bundled.CONFIG.name:
            config["yaml_file"] = str(bundled.CONFIG)  # Trainers build their network from this file.
        try:
            with upstream.embedding_with(self._embedder):
                return super().train(*args, **kwargs)
        finally:  # An interrupted run has changed the weights too.
            self._identify()

    def load(self, weights: Any = "yoloe-11s-seg.pt") -> Self:
        super().load((isinstance(weights, str | Path) and locate_checkpoint(weights)) or weights)
        self._renew_identity()
        return self

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().load_state_dict(*args, **kwargs)
        finally:
            self.predictor = None
            self._renew_identity()

    def reset_weights(self) -> Self:
        super().reset_weights()
        self._renew_identity()
        return self

    def _network(self) -> upstream.Network:
        if not upstream.is_network(self.model):
            raise ValueError(
                f"{self.model} takes no prompts, because it is not a .pt file. Use a YOLOE checkpoint."
            )
        return self.model

    def _renew_identity(self) -> None:
        """Call after changing the weights in place, which keeps the prompts of the former ones."""
        former = self._fingerprint
        self._identify()
        if self._fingerprint != former:
            self._outdated_prompts = getattr(self.model, "pe", None)

    def _identify(self, state_of_file: str | None = None) -> None:
        """Fingerprint the weights as they are now, which is before any fusing or casting."""

        def compute() -> str:
            return " ".join(fingerprint_of(self.model))

        digests = self._embedder.digests
        text = digests.remember("checkpoint", state_of_file, compute) if state_of_file else compute()
        self._fingerprint = npz.Fingerprint(*text.split())
        if self.ckpt_path:
            self._embedder.checkpoint_folders.append(Path(self.ckpt_path).absolute().parent)

    def _install(self, vocabulary: Vocabulary) -> None:
        install(self.model, vocabulary)
        if not isinstance(self.predictor, Predictor):  # Others have a copy of the former classes.
            self.predictor = None

    def _vocabulary(
        self, prompts: Prompts | npz.PromptEmbeddings, template: str | None, imgsz: Any
    ) -> Vocabulary:
        network = self._promptable_network()
        if isinstance(prompts, npz.PromptEmbeddings):
            self._check_origin(prompts, "This set of embeddings")
            return ready_vocabulary(network, prompts.names, prompts.embeddings, prompts.merged)
        labels, given = zip(*read_prompts(prompts, template), strict=True)
        check_not_renamed(list(labels))
        texts = [one for one in given if isinstance(one, str)]
        if len(texts) == len(given):
            return Vocabulary(labels, self.get_text_pe(texts).float(), merged=True)
        examples = [one for one in given if not isinstance(one, str)]
        size = imgsz or self.overrides.get("imgsz") or DEFAULT_IMGSZ
        seen = iter(embed_examples(network, self.cache, examples, size))
        read = iter(self.get_text_pe(texts)[0].float().cpu() if texts else ())
        rows = [next(read if isinstance(one, str) else seen) for one in given]
        return ready_vocabulary(network, labels, torch.stack(rows)[None], merged=True)

    def _promptable_network(self) -> upstream.Network:
        if reason := upstream.why_classes_are_fixed(self._network()):
            raise ValueError(
                f"This model's classes can't change: {reason}. Use a checkpoint that takes prompts."
            )
        return self.model

    def _check_fixed_classes(self, wanted: list[str], embeddings: Tensor | NDArray[Any] | None) -> None:
        """A model whose classes are fixed may be told those very classes."""
        if embeddings is not None:
            ready_vocabulary(self.model, wanted, embeddings)
        # As in Ultralytics, what follows a slash is a synonym.
        if [n.split("/")[0] for n in wanted] != [n.split("/")[0] for n in self.names.values()]:
            self._promptable_network()

    def _check_origin(self, saved: npz.PromptEmbeddings, title: str) -> None:
        self._network()
        name = upstream.npz_model_name(self)
        if not (saved.fingerprint.fits(self._fingerprint) if saved.fingerprint else saved.model == name):
            origin = "other weights of the same name" if saved.model == name else repr(saved.model)
            raise ValueError(
                f"{title} was made with {origin}, not with this {name!r}. Embed the names again."
            )
