import json
import unicodedata
from pathlib import Path

import pytest
import ultralytics

from tests.support.seeded import dataset_names
from yoloe_cache.vocabulary.class_files import read_classes

NAMES = ["no", "on", "10", "crème brûlée"]
CLEAN = {
    "a.txt": "no\non\n10\ncrème brûlée\n",
    "list.yaml": "path: ../x\nnc: 4\nnames: [no, on, 10, crème brûlée]\n",
    "ids.yml": "train: a\nnames:\n  1: on\n  0: no\n  2: 10\n  3: crème brûlée\n",
    "labels.yaml": "no:\non: on\n10: [10]\ncrème brûlée:\n",
    "nulls.yaml": "no: null\non: ~\n10: 10\ncrème brûlée: null\n",
    "list.json": '[\n"no",\n"on", 10, "crème brûlée"]',
    "coco.json": json.dumps(
        {"images": [], "categories": [{"id": n, "name": name} for n, name in enumerate(NAMES)]},
        indent=1,
        ensure_ascii=False,
    ),
}
HABITS = {
    "clean": lambda text: text,
    "mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines and stray spaces": lambda text: "\n" + text.replace("\n", " \n\n").replace("e b", "e  b"),
    "no-break spaces": lambda text: text.replace(" ", "\u00a0"),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text),
}


def read(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_classes(Path(name))


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("name", CLEAN)
def test_a_file_as_people_save_it_gives_the_names_that_were_typed(name, habit):
    classes = read(name if habit == "clean" else name.upper(), HABITS[habit](CLEAN[name]))
    assert (list(classes.prompts.items()), classes.ids) == ([(n, [n]) for n in NAMES], [0, 1, 2, 3])


@pytest.mark.parametrize("dataset", ["coco", "lvis", "Objects365", "open-images-v7"])
def test_ultralytics_own_datasets(dataset):
    file = ultralytics.ASSETS.with_name("cfg") / "datasets" / f"{dataset}.yaml"
    assert list(read_classes(file).prompts) == [" ".join(name.split()) for name in dataset_names(dataset)]


def test_ids_are_kept():
    for classes in (
        read("a.yaml", "names: {7: cat, 2: dog}"),
        read("a.json", '{"categories": [{"id": 7, "name": "cat"}, {"id": 2, "name": "dog"}]}'),
    ):
        assert (list(classes.prompts), classes.ids) == (["dog", "cat"], [2, 7])


def test_example_images_are_found_beside_the_file():
    Path("sets").mkdir()
    Path("sets/logo.png").touch()
    classes = read(
        "sets/a.yaml", "train: locomotive\nlogo:\n- sign\n- {image: logo.png, boxes: [[1, 2, 30, 40]]}"
    )
    assert classes.images == [Path("sets/logo.png")] and classes.prompts["train"] == ["locomotive"]


@pytest.mark.parametrize(
    ("name", "content", "line", "cause"),
    [
        ("a.txt", "a\nb\ncafé".encode("latin-1"), 3, "not UTF-8"),
        ("a.txt", "a\nb".encode("utf-16"), 1, "not UTF-8"),
        ("a.txt", "a\n\nb\na ", 4, "listed twice"),
        ("a.txt", "person, car", 1, "one name or several"),
        ("a.txt", "a\n# vehicles\nb", 2, "comment or a name"),
        ("a.txt", "0: person\n1: car", 1, "numbered"),
        ("a.yaml", "a: x\nb: y\na: z", 3, "listed twice"),
        ("a.yaml", "a: x\nb: [y, x]", 2, "prompt 'x' is listed twice"),
        ("a.yaml", "names:\n  0: a\n  1:\n", 3, "blank"),
        ("a.yaml", "names:\n  0: a\n  x: b", 3, "whole number"),
        ("a.yaml", "names:\n- a\n- b: c", 3, "in quotes"),
        ("a.yaml", "names: [a]\nnc: 2", 2, "nc is 2"),
        ("a.yaml", "car: auto\nnames: [a]", 2, "classes or a label"),
        ("a.yaml", "car: auto\ncategories: [a]", 2, "classes or a label"),
        ("a.json", '{"a": "x",\n"a": "y"}', 2, "listed twice"),
        ("a.yaml", "0: a\n1: b", 1, "ids or labels"),
        ("a.yaml", "train: a\nval: b", 1, "no names"),
        ("a.yaml", "a: b\n\tc: d", 2, "YAML can't be read"),
        ("a.yaml", "a:\nb: {image: x.png, boxes: [[9, 9, 2, 2]]}", 2, "inverted"),
        ("a.yaml", "a:\n  boxes: [1, 1, 50, 50]\n  image: x.png", 3, "does not exist"),
        ("a.json", '["a",\n"b",\n]', 3, "not JSON"),
        ("a.json", '["a",\nnull]', 2, "expected a name"),
        ("a.json", '["a",\n"b",\n"a"]', 3, "listed twice"),
    ],
)
def test_what_is_ambiguous_names_the_file_the_line_and_the_cause(name, content, line, cause):
    with pytest.raises(ValueError, match=f"^{name}, line {line}: .*{cause}"):
        read(name, content)


def test_limits():
    with pytest.raises(ValueError, match="has no classes"):
        read("a.yaml", "# nothing\n")
    with pytest.raises(ValueError, match="more than 100,000"):
        read("a.txt", "\n".join(f"n{n}" for n in range(100_001)))
    with pytest.raises(ValueError, match="over the limit of 16 MB"):
        read("a.txt", bytes(16_000_001))
