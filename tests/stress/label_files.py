"""Reading and editing an output folder as another tool would, without our own readers."""

import csv
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import yaml

from tests.stress.corrections import HEIGHT, WIDTH, Label, cell_of

VOC_CORNERS = "xmin", "ymin", "xmax", "ymax"


def whole(numbers):
    return tuple(round(float(number)) for number in numbers)


def corners(box):
    left, top, right, bottom = box
    return [left, top, right, top, right, bottom, left, bottom]


def is_outline(points):
    """Tell the detector's triangles from rectangles."""
    x, y = np.reshape(points, (-1, 2)).T
    return bool(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 < 0.8 * np.ptp(x) * np.ptp(y))


class Yolo:
    def __init__(self, root):
        self.root, self.has_polygons = root, root.name == "yolo-seg"
        self.marker, self.images = root / "data.yaml", root / "images"

    def classes(self):
        return tuple(yaml.safe_load(self.marker.read_text())["names"].values())

    def read(self, classes):
        files = (file for file in self.root.glob("labels/*.txt") if file.name != "classes.txt")
        return {
            file.stem: [self._label(line, classes) for line in file.read_text().splitlines()]
            for file in files
        }

    def _label(self, line, classes):
        class_id, *numbers = line.split()
        points = np.array(numbers, float).reshape(-1, 2) * (WIDTH, HEIGHT)
        if self.has_polygons:
            box = whole([*points.min(0), *points.max(0)])
            return Label(classes[int(class_id)], box, None, is_outline(points))
        centre, size = points
        return Label(classes[int(class_id)], whole([*(centre - size / 2), *(centre + size / 2)]))

    def edit(self, stem, classes, cell, label):
        """Put a label, or nothing, in a cell. A box that stays keeps its numbers."""
        file = self.root / f"labels/{stem}.txt"
        lines = {cell_of(self._label(line, classes).box): line for line in file.read_text().splitlines()}
        old = lines.pop(cell, None)
        if label:
            first, last = np.reshape(label.box, (2, 2))
            points = corners(label.box) if self.has_polygons else [(first + last) / 2, last - first]
            numbers = (np.reshape(points, (-1, 2)) / (WIDTH, HEIGHT)).flat
            if old and self._label(old, classes).box == label.box:
                numbers = old.split()[1:]
            lines[cell] = " ".join(map(str, [classes.index(label.name), *numbers]))
        file.write_text("".join(f"{line}\n" for line in lines.values()))


class Voc:
    def __init__(self, root):
        self.root = root / "VOCdevkit/VOC2012"
        self.marker, self.images = self.root / "labelmap.txt", self.root / "JPEGImages"

    def classes(self):
        return tuple(line.partition(":")[0] for line in self.marker.read_text().splitlines())

    def read(self, classes):
        files = self.root.glob("Annotations/*.xml")
        return {file.stem: list(map(self._label, ElementTree.parse(file).iter("object"))) for file in files}

    def _label(self, element):
        box = whole(int(element.findtext(f"bndbox/{tag}")) - ("min" in tag) for tag in VOC_CORNERS)
        return Label(element.findtext("name"), box)

    def edit(self, stem, classes, cell, label):
        tree = ElementTree.parse(file := self.root / f"Annotations/{stem}.xml")
        for element in tree.findall("object"):
            if cell_of(self._label(element).box) == cell:
                tree.getroot().remove(element)
        if label:
            sides = zip(VOC_CORNERS, label.box, strict=True)
            box = "".join(f"<{tag}>{side + ('min' in tag)}</{tag}>" for tag, side in sides)
            text = f"<object><name>{label.name}</name><bndbox>{box}</bndbox></object>"
            tree.getroot().append(ElementTree.fromstring(text))
        tree.write(file)


class Coco:
    def __init__(self, file, images=None):
        self.marker, self.images = file, images

    def _load(self):
        coco = json.loads(self.marker.read_text())
        names = {category["id"]: category["name"] for category in coco["categories"]}
        return coco, names, {image["id"]: Path(image["file_name"]).stem for image in coco["images"]}

    def classes(self):
        return tuple(self._load()[1].values())

    def read(self, classes):
        coco, names, stems = self._load()
        assert len(set(stems.values())) == len(coco["images"]), "A picture is listed twice."
        labels = {stem: [] for stem in stems.values()}
        for annotation in coco["annotations"]:
            polygons = annotation.get("segmentation")
            is_persons = annotation.get("attributes", {}).get("source") == "manual"
            marks = is_persons, bool(polygons) and is_outline(polygons[0])
            label = Label(names[annotation["category_id"]], self._box(annotation), *marks)
            labels[stems[annotation["image_id"]]].append(label)
        return labels

    def _box(self, annotation):
        left, top, width, height = annotation["bbox"]
        return whole([left, top, left + width, top + height])

    def edit(self, stem, classes, cell, label):
        coco, names, stems = self._load()
        (image,), annotations = (key for key in stems if stems[key] == stem), coco["annotations"]
        new = {"id": max((row["id"] for row in annotations), default=0) + 1, "image_id": image, "iscrowd": 0}
        for row in list(annotations):
            if row["image_id"] == image and cell_of(self._box(row)) == cell:
                annotations.remove(row)
                new = row
        if label:
            left, top, right, bottom = label.box
            if "bbox" not in new or self._box(new) != label.box:
                new |= {"bbox": [left, top, right - left, bottom - top], "segmentation": [corners(label.box)]}
            (new["category_id"],) = (key for key in names if names[key] == label.name)
            annotations.append(new)
        self.marker.write_text(json.dumps(coco))


class Table:
    """It has no row for a picture without objects, and no list of classes."""

    images = None

    def __init__(self, file):
        self.marker = file

    def read(self, classes):
        labels = {}
        for row in csv.DictReader(self.marker.read_text().splitlines()):
            box = whole(row[side] for side in ("x1", "y1", "x2", "y2"))
            label = Label(row["name"], box, row.get("corrected") == "true")
            labels.setdefault(Path(row["source"]).stem, []).append(label)
        return labels


class Page:
    images = None

    def __init__(self, file):
        self.marker = file

    def _data(self, name):
        return json.loads(
            re.search(f'<script id="{name}"[^>]*>(.*?)</script>', self.marker.read_text(), re.S)[1]
        )

    def classes(self):
        return tuple(row["name"] for row in self._data("summary")["classes"])

    def read(self, classes):
        return {
            Path(frame["name"]).stem: [
                Label(classes[row[0]], whole(row[2:6]), row[1] > 1000)
                for row in frame["objects"]
                if row[6:] != ["rejected"]
            ]
            for frame in self._data("frames")
        }


def formats_in(folder):
    return {
        "yolo": Yolo(folder / "yolo"),
        "yolo-seg": Yolo(folder / "yolo-seg"),
        "voc": Voc(folder / "voc"),
        "coco": Coco(folder / "coco.json"),
        "cvat": Coco(folder / "cvat/annotations/instances_default.json", folder / "cvat/images/default"),
        "csv": Table(folder / "detections.csv"),
        "html": Page(folder / "index.html"),
    }
