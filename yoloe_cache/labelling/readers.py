"""Reading YOLO and Pascal VOC label files, as annotation tools and people save them."""

import csv
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from xml.etree import ElementTree

from yoloe_cache.labelling.records import Detection

MAX_LABEL_BYTES = 32 * 2**20
MAX_OVERSHOOT = 0.1  # Of the picture's side. A number that is further outside is taken for a mistake.
SHARE_ROUNDING = 1e-5
VOC_CORNERS = ("xmin", "ymin", "xmax", "ymax")

Size = tuple[int, int]  # Width and height.


def read_yolo(content: bytes, size: Size, names: Mapping[int, str], keypoints: int = 0) -> list[Detection]:
    """Read a box or a polygon from each line, in pixels. Those with no area are left out.

    In a data set of poses, `keypoints` counts the numbers that follow each box.
    Raises a ValueError that names the line and the cause.
    """
    _check_length(content)
    try:
        lines = content.decode("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise ValueError("It is not UTF-8 text. Save it as UTF-8.") from None
    detections = []
    for number, line in enumerate(lines, 1):
        with naming(f"Line {number}"):
            if words := _words(line):
                detections.append(_yolo_detection(_shape(words, keypoints), size, names))
    return list(filter(has_area, detections))


def read_voc(content: bytes, size: Size, names: Mapping[int, str] | None) -> list[Detection]:
    """Read each object's box, but not its parts. Those with no area are left out.

    Without `names`, classes are numbered as they appear. Raises a ValueError that names the cause.
    """
    root = parse_voc(content)
    if all(sides := voc_size(root)) and tuple(sides) != tuple(size):  # Tools write 0 if they don't know.
        raise ValueError(
            f"It is for a picture of {sides[0]:g} x {sides[1]:g} pixels, but this one, upright, "
            f"has {size[0]} x {size[1]}."
        )
    return [detection for _, detection in voc_objects(root, size, names)]


def parse_voc(content: bytes) -> ElementTree.Element:
    _check_length(content)
    content = content.removeprefix(b"\xef\xbb\xbf").lstrip() or b"<annotation/>"
    try:
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, LookupError, ValueError) as error:  # The last two are for encodings.
        raise ValueError(f"It is not valid XML: {error}.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()  # Less any namespace.
    if root.tag != "annotation":
        raise ValueError(f"It is not Pascal VOC: it starts with <{root.tag:.40}>, not <annotation>.")
    if len(root.findall(".//object")) > len(root.findall("object")):
        raise ValueError("An <object> lies inside another element. Put it directly in <annotation>.")
    return root


def voc_size(root: ElementTree.Element) -> list[float]:
    with naming("<size>"):
        return [_number(root.findtext(f"size/{side}", "").strip() or "0") for side in ("width", "height")]


def voc_objects(
    root: ElementTree.Element, size: Size, names: Mapping[int, str] | None
) -> list[tuple[ElementTree.Element, Detection]]:
    ids, objects = dict[str, int](), []
    for number, element in enumerate(root.findall("object"), 1):
        with naming(f"Object {number}"):
            if not (name := element.findtext("name", "")).strip():
                raise ValueError("it has no <name>.")
            name = name.strip() if names is None else name
            if name not in ids:
                ids[name] = len(ids) if names is None else _id_of(name, names)
            spelling = name if names is None else names[ids[name]]
            objects.append((element, Detection(spelling, ids[name], 1.0, _voc_box(element, size))))
    return [(element, detection) for element, detection in objects if has_area(detection)]


def _words(line: str) -> list[str]:
    """Split a line at its blanks, or as a spreadsheet's row."""
    line = re.sub(r"#(?![A-Z]{3}|N/A).*", "", line).strip(" \t\xa0,;")  # A cell's #REF! is no comment.
    if re.search(r"[,;][,;]", line):
        raise ValueError("one of its cells is empty.")
    if re.match(r'"?[\w.]+"?\s*,', line):
        with suppress(csv.Error):  # The line is then refused as no number.
            return [cell for cell in map(str.strip, next(csv.reader([line]))) if cell]
    return re.findall(r'[^\s;"]+', line)


def _shape(words: Sequence[str], keypoints: int) -> list[float]:
    """Return a line's class and its box or polygon, less any keypoints, confidence and track id."""
    numbers, count = list(map(_number, words)), len(words)
    if keypoints and count > 6:
        if count - keypoints not in (5, 6):
            raise ValueError(
                f"it has {count} numbers. It could be a polygon, or a box whose keypoints don't fit "
                f"`kpt_shape`, which asks for {5 + keypoints}."
            )
        return numbers[:5]
    visibilities = set(numbers[7::3]) if count % 3 == 2 else set()
    is_polygon = count % 2 and 2 not in visibilities
    if visibilities and visibilities <= {0, 1, 2} and not is_polygon:
        raise ValueError(
            "it could be a polygon, or a box with keypoints. Those need `kpt_shape` in data.yaml."
        )
    # After a polygon, a confidence couldn't be told from half a point.
    if count > 5 and count % 2 == 0 and (words[-1].isdecimal() or (count == 6 and 0 <= numbers[-1] <= 1)):
        numbers.pop()
    if len(numbers) < 5 or len(numbers) % 2 == 0:
        raise ValueError(
            f"it has {count} numbers. A box has 5 (class, centre x and y, width, height), or 6 with a "
            "confidence or track id. A polygon has the class, and x and y for each of its points."
        )
    return numbers


def _yolo_detection(numbers: Sequence[float], size: Size, names: Mapping[int, str]) -> Detection:
    class_id, *shares = numbers
    if class_id not in names:
        raise ValueError(f"there is no class {class_id:g}. {_listing(names)}")
    if odd := next((share for share in shares if abs(share - 0.5) > 0.5 + MAX_OVERSHOOT), None):
        raise ValueError(f"{odd:g} is not from 0 to 1. Give shares of the picture's sides, not pixels.")
    if is_box := len(shares) == 4:
        x, y, width, height = shares
        if min(width, height) < 0:
            raise ValueError("its width or height is negative.")
        shares = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    points = clipped([share * size[n % 2] for n, share in enumerate(shares)], size)
    box = [min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])]
    polygon = None if is_box or _is_rectangle(shares) else points
    return Detection(names[int(class_id)], int(class_id), 1.0, box, None, polygon)


def _is_rectangle(shares: Sequence[float]) -> bool:
    """Tell whether a polygon fills its box."""
    xs, ys = shares[::2], shares[1::2]
    area = abs(sum(xs[n - 1] * ys[n] - xs[n] * ys[n - 1] for n in range(len(xs)))) / 2
    return math.isclose(area, (max(xs) - min(xs)) * (max(ys) - min(ys)), rel_tol=SHARE_ROUNDING)


def _voc_box(element: ElementTree.Element, size: Size) -> list[float]:
    """Read a VOC box, which counts whole pixels from 1 and includes its last pixel."""
    if len(boxes := element.findall("bndbox")) != 1:
        raise ValueError(f"it needs one <bndbox>, and has {len(boxes)}.")
    if missing := [tag for tag in VOC_CORNERS if not boxes[0].findtext(tag, "").strip()]:
        raise ValueError(f"its <bndbox> has no <{missing[0]}>.")
    corners = [_number(boxes[0].findtext(tag, "")) for tag in VOC_CORNERS]
    (xmin, xmax), (ymin, ymax) = sorted(corners[::2]), sorted(corners[1::2])  # It may be dragged backwards.
    if max(corners) <= 1 and any(corner % 1 for corner in corners):
        raise ValueError("its corners are shares of the picture's sides. Give pixels.")
    for tag, corner, side in zip(VOC_CORNERS, corners, [*size, *size], strict=True):
        if abs(corner / side - 0.5) > 0.5 + MAX_OVERSHOOT:
            raise ValueError(f"its <{tag}>, {corner:g}, is far outside {size[0]} x {size[1]} pixels.")
    # In our own files, which have scores, such a box is one pixel wide.
    is_stray_click = (xmin == xmax or ymin == ymax) and element.find("score") is None
    return [0.0] * 4 if is_stray_click else clipped([xmin - 1, ymin - 1, xmax, ymax], size)


def _id_of(name: str, names: Mapping[int, str]) -> int:
    """Find the class of that name, or else the only one that differs just in case, blanks or composition."""
    for spelling in (str, _folded):
        matches = [number for number, known in names.items() if spelling(known) == spelling(name)]
        if len(matches) == 1:
            return matches[0]
    cause = "several classes are called" if matches else "there is no class"
    raise ValueError(f"{cause} {name.strip()[:60]!r}. {_listing(names)}")


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split())).casefold()


def _listing(names: Mapping[int, str]) -> str:
    first = ", ".join(f"{number} {name!r}" for number, name in list(names.items())[:5])
    return f"The classes are {first}{f' and {len(names) - 5:,} more' if len(names) > 5 else ''}."


def _number(word: str) -> float:
    # Label files have no thousands separators, so a comma is a decimal one. 1,000 could be either.
    may_be_thousands = "," in word and re.fullmatch(r"[1-9]\d{0,2},\d{3}", word.strip())
    with suppress(ValueError):
        if math.isfinite(number := float(word.replace(",", "."))) and not may_be_thousands:
            return number
    raise ValueError(f"{word.strip()[:40]!r} is not a plain number, such as 0.25 or 1200.")


def clipped(points: Sequence[float], size: Size) -> list[float]:
    for values, side in zip((points[::2], points[1::2]), size, strict=True):
        if max(values) < 0 or min(values) > side:
            raise ValueError("it lies outside the picture.")
    return [float(min(max(point, 0), size[n % 2])) for n, point in enumerate(points)]


def has_area(detection: Detection) -> bool:
    left, top, right, bottom = detection.box
    return right > left and bottom > top


def _check_length(content: bytes) -> None:
    if len(content) > MAX_LABEL_BYTES:
        raise ValueError(f"It is larger than {MAX_LABEL_BYTES >> 20} MiB, the limit for a label file.")


@contextmanager
def naming(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
