"""`PhotoIndex`: an index's folder, with the model that it belongs to."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from cache_core import make_key
from cache_core.files import user_path
from yoloe_cache.detection.detector import Detector
from yoloe_cache.detection.settings import Settings
from yoloe_cache.media.cluster import spread, worker_device
from yoloe_cache.media.frames import Fault, count_frames
from yoloe_cache.media.kinds import Clip
from yoloe_cache.media.sources import Source, search
from yoloe_cache.network.backbone import Classifier, to_numpy
from yoloe_cache.search import verifying
from yoloe_cache.search.extraction import Extracted, Extractor, Recipe, check_count
from yoloe_cache.search.folder import IndexFolder
from yoloe_cache.search.model import IndexModel
from yoloe_cache.search.objects import ObjectChooser, broad_names
from yoloe_cache.search.ranking import Matches, Ranking
from yoloe_cache.search.scan import Query
from yoloe_cache.search.verifying import Recall
from yoloe_cache.search.writing import IndexWriter, Update
from yoloe_cache.vocabulary.embedder import AnyClasses
from yoloe_cache.vocabulary.vocabulary import Vocabulary

AnyPath = str | os.PathLike[str]


class PhotoIndex:
    """Each photo's likeliest objects, which any text can search without the network. It is approximate.

    Args:
        folder: Where the index is, or a new or empty folder.
        model: As for `Detector`. By default the one that made the index. Other weights are refused.
        options: `Detector`'s other arguments, such as `cache` and `device`.
    """

    def __init__(self, folder: AnyPath, model: AnyPath | None = None, **options: Any) -> None:
        if not isinstance(model, str | os.PathLike | None):
            raise TypeError(f"model is a name or a path, as Detector takes it, not a {type(model).__name__}.")
        self.folder = IndexFolder(user_path(folder).absolute())
        self.model = IndexModel(self.folder, model, options)

    def update(
        self,
        photos: AnyPath | Iterable[AnyPath],
        classes: AnyClasses | None = None,
        *,
        template: str | None = None,
        exclude: Sequence[str] = (),
        ray: str | None = None,
        progress: Callable[[int, int], None] | None = None,
        **settings: Any,
    ) -> Update:
        """Index what is new or changed, and follow what was moved or deleted.

        Args:
            photos: Images, videos, folders, globs or lists, as `yoloe-cache detect` takes them.
            classes: Kinds of object that should be kept, besides everyday ones.
            template: Wraps each of their texts.
            exclude: Globs of files and folders to leave out. Any that were indexed are dropped.
            ray: The address of a Ray cluster that does the work.
            progress: Gets the number of frames that are done, and an estimate of all.
            settings: `objects` (how many to keep of an image or tile), `imgsz`, `tile`, `overlap`, and for
                videos `stride`, `start` and `end`. All but the last two are remembered, as `classes` are.
        """
        given = [photos] if isinstance(photos, str | os.PathLike) else photos
        Recipe(**settings)  # Wrong settings and a wrong folder are refused before any work.
        self.folder.surviving_manifest()
        found = search([os.fspath(source) for source in given], exclude=exclude)
        detector = self.model.detector(runs_network=not ray)
        named = None if classes is None else detector.vocabulary(classes, template, settings.get("imgsz"))
        with self.folder.locked():
            manifest = self.model.manifest_for(detector)
            defaults = {"objects": detector.model.head.family.indexed_objects}
            recipe = replace(Recipe.remembered(defaults | manifest.settings), **settings)
            self.folder.write(manifest)
            named, digest = self._named(detector, named, recipe.classes)
            recipe = replace(recipe, classes=digest)
            manifest.settings = asdict(replace(recipe, start=0.0, end=None))
            writer = IndexWriter(self.folder, manifest, len(detector.model.backbone.projections))
            update = Update(skipped=dict(found.unreadable))
            if todo := writer.follow(found, recipe, update):
                clip = Clip(recipe.stride, recipe.start, recipe.end)
                total = sum(count_frames(source, clip) for source in todo) if progress else 0
                with closing(self._extract(todo, _chooser(detector, named, recipe), recipe, ray)) as outcomes:
                    writer.add(_counted(outcomes, update, progress, total))
                writer.drop_outdated(update.skipped)
            writer.merge()
            writer.upgrade()
        if detector.runtime == "torch":  # Convert the model and its encoder now, so that no search has to.
            self.model.detector(runs_network=False).vocabulary([f"index {manifest.weights[:8]}"])
        return update

    def search(
        self,
        classes: AnyClasses,
        top: int | None = 20,
        *,
        verify: bool = False,
        template: str | None = None,
        **settings: Any,
    ) -> Matches:
        """Return the images that show any of the classes, best first.

        Changed files and damaged parts of the index are left out, with a warning.

        Args:
            classes: As for `Detector.detect`. To search by a crop, give `{"label": {"image": crop}}`.
            top: How many at most, or None for all.
            verify: Run the detector on a shortlist, and report its results.
            template: Wraps each text.
            settings: `conf`, `class_conf`, `iou` and `max_det`; with `verify`, also `masks`.
        """
        if top is not None:
            check_count("top", top)
        if settings.get("masks") and not verify:
            raise ValueError("An index has no masks. Verify the matches to get them.")
        detector, vocabulary, ranking = self._prepared(classes, template, settings, verify)
        if verify:
            shortlist = ranking.best_first(top and verifying.SHORTLIST_FACTOR * top)
            pairs = verifying.detected_again(shortlist, detector, vocabulary, settings)
            matches = verifying.verified(pairs, top)
        else:
            limit, best = settings.get("max_det"), islice(ranking.best_first(top), top)
            matches = [replace(match, detections=match.detections.limited(limit)) for match in best]
        ranking.warn()
        return Matches(matches)

    def recall(
        self, classes: AnyClasses, sample: int = 200, *, template: str | None = None, **settings: Any
    ) -> Recall:
        """Run the detector on a sample of the indexed images, and count those that a search finds too."""
        check_count("sample", sample)
        detector, vocabulary, ranking = self._prepared(classes, template, settings, verify=True)
        conf = np.broadcast_to(detector.settings(**settings).rules(vocabulary).conf, len(vocabulary.labels))
        thresholds = dict(zip(vocabulary.ids.tolist(), conf.tolist(), strict=True))
        pairs = list(verifying.detected_again(ranking.sample(sample), detector, vocabulary, settings))
        ours = [stored.detections for stored, real in pairs if len(real.detections)]
        found = sum(
            (detections.scores > [thresholds[id_] for id_ in detections.class_ids]).any()
            for detections in ours
        )
        ranking.warn()
        return Recall(len(pairs), len(ours), int(found), sum(len(detections) > 0 for detections in ours))

    def is_empty(self) -> bool:
        """Tell whether the index holds no photo, so that no search can match."""
        return self.folder.is_empty(self.folder.manifest())

    def _prepared(
        self, classes: AnyClasses, template: str | None, settings: dict[str, Any], verify: bool
    ) -> tuple[Detector, Vocabulary, Ranking]:
        if fixed := sorted(settings.keys() & Recipe().views.keys()):
            raise ValueError(f"{fixed[0]} is chosen when indexing, not when searching.")
        Settings(**settings)  # Wrong settings are refused before the model is opened.
        detector, vocabulary = self.model.for_search(classes, template, verify)
        rules = detector.settings(**settings).rules(vocabulary)
        if verify:
            rules = rules._replace(conf=rules.conf * verifying.SHORTLIST_CONF_SHARE)
        classifiers = detector.model.backbone.classifiers(vocabulary)
        query = Query(
            vocabulary, [Classifier(*map(to_numpy, classifier)) for classifier in classifiers], rules
        )
        return detector, vocabulary, Ranking(self.folder, self.folder.manifest(), query)

    def _named(
        self, detector: Detector, given: Vocabulary | None, digest: str
    ) -> tuple[Vocabulary | None, str]:
        """Return the classes that were given or else the remembered ones, and their digest."""
        file, known = self.folder.classes_file, None
        if file.exists() or digest:
            try:
                known = detector.vocabulary(file)
            except (ValueError, OSError) as error:
                if not given:
                    raise ValueError(f"{file} is missing or damaged. Give the classes again.") from error
        if given and not (known and _are_alike(known, given)):
            known = detector.vocabulary(detector.save_prompt_embeddings(file, given))
        return known, make_key(known.embeddings.tobytes())[:16] if known else ""

    def _extract(
        self, todo: list[Source], chooser: ObjectChooser, recipe: Recipe, ray: str | None
    ) -> Generator[Extracted | Fault, None, None]:
        if not ray:
            return Extractor(self.model.detector(runs_network=True), chooser, recipe)(todo)
        gpus = int(str(self.model.options.get("device", None)).lower() not in ("none", "cpu"))
        return spread(ray, todo, partial(_start_worker, self.model.opener(True), chooser, recipe), gpus)


def _start_worker(open_detector: partial[Detector], chooser: ObjectChooser, recipe: Recipe) -> Extractor:
    device = worker_device(open_detector.keywords.get("device"))
    return Extractor(open_detector(device=device), chooser, recipe)


def _are_alike(vocabulary: Vocabulary, other: Vocabulary) -> bool:
    """Compare embeddings up to rounding, because another runtime is no reason to index again."""
    ours, theirs = vocabulary.embeddings, other.embeddings
    return ours.shape == theirs.shape and np.allclose(ours, theirs, atol=1e-3)


def _chooser(detector: Detector, named: Vocabulary | None, recipe: Recipe) -> ObjectChooser:
    none = np.empty((0, detector.model.head.width), np.float32)
    names = broad_names()
    if not names and not named:
        raise ValueError(
            "Without Ultralytics there is no list of everyday objects. Name the kinds to keep, as many as "
            "you can, with --classes, --classes-file or --embeddings."
        )
    broad = detector.vocabulary(names).embeddings if names else none
    return ObjectChooser(broad, named.embeddings if named else none, recipe.objects)


def _counted(
    outcomes: Iterable[Extracted | Fault],
    update: Update,
    progress: Callable[[int, int], None] | None,
    total: int,
) -> Iterator[Extracted]:
    for done, outcome in enumerate(outcomes, 1):
        if isinstance(outcome, Fault):
            update.skipped[outcome.source.path] = outcome.cause
        else:
            update.indexed += outcome.entry.is_last
            yield outcome
        if progress:
            progress(done, total)
