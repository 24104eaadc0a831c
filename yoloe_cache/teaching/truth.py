"""What people say is in some pictures, from any kind of data set. A model's untouched labels never count."""

import os
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from cache_core.files import user_path
from yoloe_cache.labelling.project import Project, judged_frames
from yoloe_cache.labelling.records import Detection, Record
from yoloe_cache.media.kinds import WHOLE
from yoloe_cache.media.own_files import FORMER_RECORD, JOURNAL, OwnFiles
from yoloe_cache.media.pictures import Picture
from yoloe_cache.messages import quoted
from yoloe_cache.teaching.datasets.coco import list_coco, list_coco_folder
from yoloe_cache.teaching.datasets.listing import Item, Listing, Split
from yoloe_cache.teaching.datasets.paths import files_under, only_one
from yoloe_cache.teaching.datasets.voc import list_voc
from yoloe_cache.teaching.datasets.yolo import CLASS_LISTS, list_yolo, list_yolo_folder

KINDS = "a --save-dir with corrections, a YOLO data.yaml, a COCO .json file, or a YOLO, COCO or VOC folder"

Reader = Callable[[str], Picture]


class Truth(NamedTuple):
    """What is known of one picture or frame. Boxes are in the pixels of the upright picture."""

    path: str
    frame: int | None
    group: str  # A video's frames share one, and so do copies of a picture.
    objects: list[Detection]
    rejected: list[Detection]  # Judged not to be of that name.
    is_complete: bool  # If not, only the judged boxes are known.
    ignored: list[Detection]  # COCO's crowds. A detection inside one is neither required nor wrong.
    checked_classes: Sequence[str] | None = None  # If given, it is complete only for these.
    difficult: Sequence[Detection] = ()  # VOC's. A detection that matches one is neither required nor wrong.

    @property
    def is_judged(self) -> bool:
        return self.is_complete or bool(self.objects or self.rejected)

    def is_complete_for(self, name: str) -> bool:
        return self.is_complete and (self.checked_classes is None or name in self.checked_classes)


def read_truth(
    dataset: str | os.PathLike[str],
    names: Mapping[int, str],
    split: str | None = None,
    *,
    default_split: str = "train",
    read: Reader = Picture,
    with_unjudged: bool = False,
) -> list[Truth]:
    """Read a data set's labels of the classes in `names`, which are paired with its own by name.

    `split` is "train", "val", "test" or "all". Without it, `default_split` is read if there is one, and
    otherwise everything. `Detector.read`, as `read`, knows a seen picture's size without decoding it.
    `with_unjudged` adds the photos of a --save-dir that nobody has touched.
    """
    path, wanted = user_path(dataset).absolute(), Split(split, default_split)
    if not path.exists():
        raise FileNotFoundError(f"There is no {os.fspath(dataset)}. A data set is {KINDS}.")
    own = OwnFiles()
    is_save_dir = any((path / name).is_file() for name in (JOURNAL, FORMER_RECORD))
    if save_dir := path if is_save_dir else own.output_folder_of(str(path)):
        wanted.among(())
        truths = _renamed(list(_judged(save_dir)), (), names)
        if with_unjudged:
            with Project(save_dir) as project:
                truths += unjudged_truths(project, truths)
        return truths
    listing = _list(path, wanted)
    if not listing.items:
        raise ValueError(f"{os.fspath(dataset)} has no labelled pictures. A data set is {KINDS}.")
    makers = [own.output_folder_of(str(item.label_file)) for item in listing.items]
    truths = [_truth(item, read) for item, maker in zip(listing.items, makers, strict=True) if not maker]
    truths += [truth for folder in dict.fromkeys(makers) if folder for truth in _judged(folder)]
    if listing.is_model_labelled and not any(makers):
        warnings.warn(
            f"{os.fspath(dataset)} says that it is model-labelled. Outside its --save-dir, a person's edits "
            "can't be told from the model's labels, so all are taken as true.",
            stacklevel=2,
        )
    return _renamed(truths, listing.names, names)


def pictures_of(truths: Iterable[Truth], read: Reader = Picture) -> Iterator[tuple[Truth, Picture]]:
    """Yield each truth with its picture. A video is decoded once, so its frames come last and in order."""
    videos: dict[str, dict[int, list[Truth]]] = {}
    for truth in truths:
        if truth.frame is None:
            yield truth, read(truth.path)
        else:
            videos.setdefault(truth.path, {}).setdefault(truth.frame, []).append(truth)
    for path, frames in videos.items():
        yield from _frames_of(path, frames)


def _frames_of(path: str, frames: dict[int, list[Truth]]) -> Iterator[tuple[Truth, Picture]]:
    from yoloe_cache.media.video.reading import read_video

    with closing(frame for frame in read_video(path, WHOLE)) as shown:
        for pixels, number, *_ in shown:
            for truth in frames.pop(number, ()):
                yield truth, Picture(pixels)  # As a still, which the image cache keeps.
            if not frames:
                return
    raise ValueError(f"{path} has labels for frame {min(frames)}, but no such frame.")


def _list(path: Path, split: Split) -> Listing:
    if path.is_dir():
        return _list_folder(path, split)
    if lister := {".yaml": list_yolo, ".yml": list_yolo, ".json": list_coco}.get(path.suffix.lower()):
        return lister(path, split)
    raise ValueError(f"{path} is no data set. That is {KINDS}.")


def _list_folder(folder: Path, split: Split) -> Listing:
    if (folder / "data.yaml").is_file():
        return list_yolo(folder / "data.yaml", split)
    files = files_under(folder, {".xml", ".yaml", ".yml", ".json", ".txt", ".names", ".labels"})

    def ending(*suffixes: str) -> list[Path]:
        return [file for file in files if file.suffix.lower() in suffixes]

    if found := ending(".xml"):
        return list_voc(folder, found, split)
    if found := ending(".yaml", ".yml"):
        return list_yolo(only_one(found, folder), split)
    if found := [file for file in files if file.name in CLASS_LISTS]:
        return list_yolo_folder(folder, found, split)
    return list_coco_folder(folder, found, split) if (found := ending(".json")) else Listing([])


def _truth(item: Item, read: Reader) -> Truth:
    picture = read(str(item.picture))
    height, width = picture.shape
    try:
        objects, crowds, difficult = item.read((width, height))
    except ValueError as error:
        raise ValueError(f"{item.label_file} can't be read. {error}") from None
    original, is_variant, _ = item.picture.name.partition(".rf.")  # Roboflow's altered copies.
    group = original if is_variant else blake3(picture.file_bytes or b"").hexdigest(16)
    return Truth(str(item.picture), None, group, objects, [], True, crowds, difficult=difficult)


def _judged(save_dir: Path) -> Iterator[Truth]:
    if not (records := list(judged_frames(save_dir))):
        raise ValueError(
            f"{save_dir} has only a model's own labels, which are no truth. "
            "Correct some with `yoloe-cache serve`, or edit its label files."
        )
    return map(judged_truth, records)


def judged_truth(frame: Record) -> Truth:
    """Convert one of `judged_frames`."""
    path, objects, rejected = frame.source.path, list(frame.detections), list(frame.rejected)
    group = frame.digest or path
    return Truth(path, frame.number, group, objects, rejected, frame.is_corrected, [], frame.checked_classes)


def unjudged_truths(project: Project, judged: Iterable[Truth]) -> list[Truth]:
    """Return a truth that says nothing for each of a project's other photos."""
    known = {truth.path for truth in judged}
    photos = (source for source in project.sources() if not source.is_video and source.path not in known)
    return [Truth(photo.path, None, photo.name, [], [], False, []) for photo in photos]


def _renamed(truths: list[Truth], declared: Iterable[str], names: Mapping[int, str]) -> list[Truth]:
    """Give the labels our spelling and ids, and leave out those of other classes."""
    kinds = ((truth.objects, truth.rejected, truth.ignored, truth.difficult) for truth in truths)
    used = (label.name for labels in kinds for label in chain(*labels))
    checked = (name for truth in truths for name in truth.checked_classes or ())
    ids = _pair(list(dict.fromkeys([*declared, *used, *checked])), names)

    def ours(labels: Iterable[Detection]) -> list[Detection]:
        return [
            label._replace(name=names[ids[label.name]], id=ids[label.name])
            for label in labels
            if label.name in ids
        ]

    def renamed(truth: Truth) -> Truth:
        if (theirs := truth.checked_classes) is not None:
            truth = truth._replace(checked_classes=[names[ids[name]] for name in theirs if name in ids])
        # An object of another class is none of ours. Where a class is complete, that goes without saying.
        unchecked = [n for n in set(ids.values()) if not truth.is_complete_for(names[n])]
        of_other_classes = [label for label in truth.objects if label.name not in ids]
        rejected = [label._replace(name=names[n], id=n) for label in of_other_classes for n in unchecked]
        return truth._replace(
            objects=ours(truth.objects),
            rejected=ours(truth.rejected) + rejected,
            ignored=ours(truth.ignored),
            difficult=ours(truth.difficult),
        )

    return [*map(renamed, truths)]


def _pair(theirs: list[str], names: Mapping[int, str]) -> dict[str, int]:
    """Return our id for each of a data set's names. Case and separators count only if they tell two apart."""
    exact = {name: number for number, name in names.items()}
    loose = {_folded(name): number for name, number in exact.items()}
    ids = {name: n for name in theirs if (n := exact.get(name, loose.get(_folded(name)))) is not None}
    paired, unpaired = set(ids.values()), [name for name in theirs if name not in ids]
    if unlabelled := [name for name, number in exact.items() if number not in paired]:
        message = f"The data set has no class {quoted(unlabelled)}."
        if unpaired:
            message += (
                f" It has {quoted(unpaired, 10)}. To look for one of those with another text, use a class "
                f"file with a line such as `{unpaired[0]}: {unlabelled[0]}`."
            )
        if not ids:
            raise ValueError(message)
        warnings.warn(message, stacklevel=4)
    return ids


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.replace("_", " ").replace("-", " ").split())).casefold()
