"""What `teach` gains on pictures that it wasn't taught from, whether its scores are true, and its time.

python -m benchmarks.teaching [toy] [bccd] [coco] [time] [--bccd FOLDER] [--coco DATA_YAML] [--cache FOLDER]

A simulated person corrects by the exact labels. OWL-ViT's first pass over the photos takes minutes, and
`--cache` keeps its features for the next run.
"""

import argparse
import statistics
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from benchmarks.measure import duration, timed, workplace
from training.marks import TASKS, Task, marked_scenes
from yoloe_cache import Detector, evaluate, teach
from yoloe_cache.labelling.records import Detection
from yoloe_cache.media.boxes import overlaps
from yoloe_cache.teaching import matching
from yoloe_cache.teaching.suggestions import rank_finds
from yoloe_cache.teaching.taught import TooFewExamplesError
from yoloe_cache.teaching.teacher import Teacher
from yoloe_cache.teaching.truth import Truth, read_truth

OWL = "google/owlvit-base-patch32"
SEEDS, FINISHED, DRAWN, PER_ROUND, MIN_OBJECTS = range(3), 30, 6, 10, 30
CELLS = {"RBC": "red blood cell", "WBC": "white blood cell", "Platelets": "platelet"}
BALL = Task(
    "ball",
    tuple(f"{colour} circle" for colour in ("red", "green", "blue", "purple", "orange", "yellow")),
    lambda name, _: name in ("red circle", "green circle", "blue circle"),
)
# The constants were chosen on these classes, with another seed.
TUNED_ON = {"cracked-red-circle", "cracked-shape", "clean-red-circle", "warm-triangle", "ball"}
TUNED_ON |= {"RBC", "person", "car", "cup"}
# For each kind of correction, the one that it adds to.
ADDS_TO = {
    "1 box": "text",
    "6 boxes": "1 box",
    "boxes, crops": "6 boxes",
    "crops": "text",
    "finished": "text",
    "finished, crops": "finished",
}


class Result(NamedTuple):
    f1: float
    printed: float | None
    objects: int


Results = dict[str, dict[str, list[Result]]]  # By class and kind of correction, with one for each seed.


class Person:
    """Corrects pictures whose labels it knows, and keeps what it has said."""

    def __init__(self, detector: Detector, classes: Any, pool: Sequence[Truth]) -> None:
        self._detector, self._classes, self._pool = detector, classes, {truth.path: truth for truth in pool}
        self._conf = detector.settings().conf
        self._pictures = [detector.read(truth.path) for truth in pool]
        self._former = [detector.detect(picture, classes) for picture in self._pictures]
        self.start_again()

    def start_again(self) -> None:
        nothing: dict[str, Any] = {
            "objects": [],
            "rejected": [],
            "ignored": [],
            "difficult": [],
            "is_complete": False,
        }
        self.said = {path: truth._replace(**nothing) for path, truth in self._pool.items()}
        self.taught = self._classes

    def finish(self, count: int) -> Any:
        self.said.update(list(self._pool.items())[:count])
        return self._teach()

    def draw(self, count: int) -> Any:
        """Draw an object of each class in each of the first pictures that have one."""
        for label in self._classes.labels:
            boxes = [
                (path, [box for box in t.objects if box.name == label]) for path, t in self._pool.items()
            ]
            for path, own in [(path, own) for path, own in boxes if own][:count]:
                if own[0] not in self.said[path].objects:
                    self._say(path, "objects", own[0])
        return self._teach()

    def judge(self, count: int) -> Any:
        """Judge so many of each class's suggestions, and teach after every round."""
        for done in range(0, count, PER_ROUND):
            found = [
                self._detector.detect(picture, self.taught, self._conf / 10) for picture in self._pictures
            ]
            for label in self._classes.labels:
                pictures = zip(self.said.values(), found, self._former, strict=True)
                for find in rank_finds(label, pictures, self._conf)[: min(PER_ROUND, count - done)]:
                    path = find.truth.path
                    own = [box.box for box in self._pool[path].objects if box.name == label]
                    is_right = (overlaps(find.box, own) >= matching.MIN_IOU).any()
                    self._say(path, "objects" if is_right else "rejected", Detection(label, 0, 1, find.box))
            self._teach()
        return self.taught

    def _say(self, path: str, field: str, box: Detection) -> None:
        said: Any = self.said[path]
        self.said[path] = said._replace(**{field: [*getattr(said, field), box]})

    def _teach(self) -> Any:
        with suppress(TooFewExamplesError):
            self.taught = teach(self._detector, list(self.said.values()), self._classes)
        return self.taught


def corrected(person: Person, crops: int) -> Iterator[tuple[str, Any]]:
    """Yield each kind of correction with the classes that it teaches."""
    yield "text", person.taught
    yield "1 box", person.draw(1)
    yield "6 boxes", person.draw(DRAWN)
    yield "boxes, crops", person.judge(crops)
    person.start_again()
    yield "crops", person.judge(30)
    person.start_again()
    yield "finished", person.finish(FINISHED)
    yield "finished, crops", person.judge(20)


def measure(
    detector: Detector, classes: Any, pool: Sequence[Truth], unseen: Sequence[Truth], crops: int = 30
) -> Iterator[tuple[str, str, Result]]:
    classes, pictures = detector.vocabulary(classes), [detector.read(truth.path) for truth in unseen]
    for kind, taught in corrected(Person(detector, classes, pool), crops):
        found = [detector.detect(picture, taught) for picture in pictures]
        for label in classes.labels:
            matches = [matching.match_class(*pair, label) for pair in zip(found, unseen, strict=True)]
            counts, lesson = matching.counts(matches), getattr(taught, "lessons", {}).get(label)
            yield label, kind, Result(counts.f1, lesson and lesson.after.f1, counts.objects)


def shuffled(truths: Sequence[Truth], seed: int) -> list[Truth]:
    ordered = sorted(truths, key=lambda truth: truth.path)
    return [ordered[number] for number in np.random.default_rng(seed).permutation(len(ordered))]


def drawn(task: Task, name: str, count: int, seed: int) -> list[Truth]:
    truths = []
    for number, (image, shapes) in enumerate(marked_scenes(task, count, seed)):
        cv2.imwrite(path := f"{name}-{seed}-{number}.bmp", image)
        objects = [Detection(name, 0, 1, list(shape.box)) for shape in shapes]
        truths.append(Truth(path, None, path, objects, [], True, []))
    return truths


def toy(results: Results, tasks: Mapping[str, Task]) -> None:
    detector = Detector("shapes", cache="memory://", cache_images=True)
    for name, task in tasks.items():
        prompts = ["red circle", "green circle", "purple circle"] if task is BALL else [task.text]
        unseen = drawn(task, name, 120, 1000)
        for seed in SEEDS:
            for _, kind, result in measure(
                detector, {name: prompts}, drawn(task, name, 60, seed), unseen, 54
            ):
                results[name][kind].append(result)


def blood_cells(results: Results, detector: Detector, folder: Path) -> None:
    truths, ap50 = read_truth(folder, dict(enumerate(CELLS)), "all", read=detector.read), []
    for seed in SEEDS:
        pool, unseen = shuffled(truths, seed)[:80], shuffled(truths, seed)[80:]
        for label, kind, result in measure(detector, CELLS, pool, unseen):
            results[label][kind].append(result)
        ap50.append(evaluate(detector, unseen, teach(detector, pool[:FINISHED], CELLS)).mean["ap50"])
    print(f"BCCD's mean AP50 from {FINISHED} finished pictures:", *(f"{value:.3f}" for value in ap50))


def everyday(results: Results, detector: Detector, data: Path) -> None:
    """Teach from COCO's training photos some of the commonest classes of its validation photos."""
    names = ["person", "car", "cup", "chair", "bottle", "wine glass"]
    pool, unseen = (
        read_truth(data, dict(enumerate(names)), part, read=detector.read) for part in ("train", "val")
    )
    for seed in SEEDS:
        for label, kind, result in measure(detector, names, shuffled(pool, seed), unseen):
            results[label][kind].append(result)


def report(results: Results) -> None:
    def mean_f1(name: str, kind: str) -> float:
        return statistics.fmean(result.f1 for result in results[name][kind])

    kinds = ["text", *ADDS_TO]
    print(f"\nF1, as the mean of the seeds (* tuned on). Objects; {'; '.join(kinds)}")
    for name in results:
        title, objects = name + "*" * (name in TUNED_ON), results[name]["text"][0].objects
        print(f"{title:<24}{objects:>5}", *(f"{mean_f1(name, kind):.3f}" for kind in kinds))
    groups = {"toy": [*TASKS], "toy, not tuned on": [*TASKS.keys() - TUNED_ON], "BCCD": [*CELLS]}
    groups["COCO"] = [*results.keys() - {*TASKS, *CELLS, "ball"}]
    for title, names in groups.items():
        if names := [name for name in names if name in results]:
            means = (statistics.fmean(mean_f1(name, kind) for name in names) for kind in kinds)
            print(f"{'Mean of ' + title:<29}", *(f"{mean:.3f}" for mean in means))

    tally, errors = Counter[str](), []
    for name, by_kind in results.items():
        for kind, earlier in ADDS_TO.items() if by_kind["text"][0].objects >= MIN_OBJECTS else ():
            errors += [abs(run.printed - run.f1) for run in by_kind[kind] if run.printed is not None]
            for base in dict.fromkeys(["text", earlier]):
                losses = [old.f1 - new.f1 for old, new in zip(by_kind[base], by_kind[kind], strict=True)]
                versus = "the text" if base == "text" else "fewer corrections"
                tally[f"runs against {versus}"] += len(losses)
                tally[f"lose over 0.03 against {versus}"] += sum(loss > 0.03 for loss in losses)
                if max(losses) > 0.03:
                    print(f"{name}: '{kind}' against '{base}':", *(f"{-loss:+.3f}" for loss in losses))
    print(", ".join(f"{count} {what}" for what, count in tally.items()))
    wrong, worst = sum(error > 0.1 for error in errors), max(errors, default=0)
    print(
        f"{len(errors)} F1s were printed, and {wrong} were off by over 0.1. The worst was off by {worst:.3f}."
    )


def speed() -> None:
    """Time a seeded 11s. Its boxes mean nothing, so some of its own finds serve as labels."""
    from tests.support import seeded
    from training.shapes import draw_scene

    seeded.write_full_size_encoders(Path())
    seeded.write_checkpoint(Path("yoloe-11s-seg.pt"))
    detector = Detector("yoloe-11s-seg.pt", cache_images=True)
    rng, names = np.random.default_rng(0), [f"thing {number}" for number in range(100)]
    boxes = []
    for number in range(50):
        cv2.imwrite(f"{number}.jpg", draw_scene(rng).image)
        boxes.append(detector.detect(f"{number}.jpg", names[:1], 0, max_det=10_000).boxes[:200].tolist())

    def labelled(count: int, labels: Sequence[str], per_picture: int) -> Iterator[Truth]:
        for number in range(count):  # Each file is used several times, with other labels.
            chosen = rng.choice(boxes[number % 50], per_picture, replace=False).tolist()
            objects = [Detection(str(rng.choice(labels)), 0, 1, box) for box in chosen]
            yield Truth(f"{number % 50}.jpg", None, str(number), objects, [], True, [])

    teacher, truths = Teacher(detector, names[:1]), list(labelled(1_000, names[:1], 3))
    print("Sampling 1,000 pictures, once:", duration(timed(lambda: teacher.update(truths))["seconds"]))

    def click() -> None:
        number = rng.integers(len(truths))
        truths[number] = truths[number]._replace(objects=truths[number].objects[1:])
        teacher.update(truths)
        teacher.fit(names[0])
        teacher.taught()

    print("An edit and a refit:", duration(statistics.median(timed(click)["seconds"] for _ in range(5))))
    many, classes = list(labelled(300, names, 7)), detector.vocabulary(names)
    print("100 classes on 300 pictures:", duration(timed(lambda: teach(detector, many, classes))["seconds"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["toy", "bccd", "coco", "time"])
    for option, meaning in {
        "--bccd": "The BCCD data set's folder.",
        "--coco": "The data.yaml of some of COCO's photos, with a train and a val split.",
        "--cache": "A cache folder for OWL-ViT's features.",
    }.items():
        parser.add_argument(option, type=lambda text: Path(text).absolute(), help=meaning)
    given = parser.parse_args()
    warnings.filterwarnings("ignore", ".*(max_det|too few labels)")
    measured: Results = defaultdict(lambda: defaultdict(list))
    with workplace():
        if "toy" in given.parts:
            toy(measured, {**TASKS, "ball": BALL})
        for part, run in {"bccd": blood_cells, "coco": everyday}.items():
            if part in given.parts and (dataset := getattr(given, part)):
                run(measured, Detector(OWL, cache=given.cache, cache_images=True), dataset)
        if measured:
            report(measured)
        if "time" in given.parts:
            speed()
