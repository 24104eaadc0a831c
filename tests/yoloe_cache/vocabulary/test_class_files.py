import csv
import io
import itertools
import json
import unicodedata
from pathlib import Path

import pytest
import ultralytics
from click.testing import CliRunner

from tests.support.seeded import dataset_names
from text_cache import Schema
from yoloe_cache.cli import main
from yoloe_cache.vocabulary.class_files import read_classes

pytestmark = pytest.mark.filterwarnings("error:.*, line ")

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
        ("a.yaml", "0: [a, b]\n1: [c]", 1, "ids or labels"),
        ("a.yaml", "slow: 30\nfast: 50", 1, "ids or prompts"),
        ("a.yaml", "a:\nb: 0.5", 2, "threshold or a prompt"),
        ("a.yaml", "a:\nb: {conf: 50}", 2, "from 0 to 1"),
        ("a.yaml", "a:\nb: {conf: nan}", 2, "from 0 to 1"),
        ("a.yaml", "a:\nb: {conf: }", 2, "from 0 to 1"),
        ("a.yaml", "a:\nb: {cnof: 0.5}", 2, "no 'cnof'"),
        ("a.yaml", "a:\n- x\n- {conf: 0.5}", 3, "whole label"),
        ("a.yaml", "- crème 人 😀\n- bolt #5", 2, "cuts 'bolt #5'"),
        ("a.yaml", "names:\n  0: gate #B", 2, "cuts 'gate #B'"),
        ("a.yaml", "a:\nbolt: #5 bolt", 2, "cuts '#5'"),
        ("a.yaml", "version: 1\nclasses: [a]\nlabels: [b]", 3, "both classes and labels"),
        ("a.yaml", "a: &a [*a]", 1, "alias"),
        ("a.yaml", "a:\n---\nb:", 2, "second document"),
        ("a.yaml", "é人人人: a\nb: \x01\n\n\n\n", 2, "control character"),
        ("a.json", '{"a": 0,\n"b": 0}', 2, "id 0 is used twice"),
        ("a.txt", "person 0\ncar 1", 1, "numbered"),
        ("a.txt", "3,car\n8,truck", 1, "numbered"),
        ("a.txt", "{0: 'a',\n1: 'b'}", 1, "looks like YAML"),
        ("a.txt", "cat\tdog\tbird", 1, "one class or several"),
        ("a.txt", "cat\nfire\ttruck", 2, "may be a space"),
        ("a.txt", "cat\t0.5\ndog\t0.4", 1, "Name the columns"),
        ("a.txt", "cat\t520\ndog\t31", 1, "Name the columns"),
        ("a.txt", "0\t10\n1\t20", 1, "Name the columns"),
        ("a.txt", "Nr\tKlasse\n0\tcat", 2, "Name the columns"),
        ("a.txt", "My classes\n\n0,cat\n1,dog", 3, "row of a table"),
        ("a.txt", "Nr;Klasse\n0;cat\n1;dog", 2, "row of a table"),
        ("a.txt", "cat,0.5\ndog,0.4", 1, "row of a table"),
        ("a.txt", "Pets\nid name\n0 cat\n1 dog", 2, "look like headings"),
        ("a.txt", "Pets\nname,colour\ncat,red\ndog,blue", 2, "headings or a class"),
        ("a.csv", "Pets,\n0,cat\n1,dog", 2, "Name the columns"),
        ("a.csv", "Pets\nclass\ncat", 2, "headings or a class"),
        ("a.csv", "photo\nname\nsignature", 2, "headings or a class"),
        ("a.csv", "0,cat\nid,name\n1,dog", 1, "above the headings"),
        ("a.csv", "id,name\n0,nuts, bolts", 2, "'bolts' has no heading"),
        ("a.csv", 'id,name\n0,"cat\n1,dog\n', 2, "quote here is not closed"),
        ("a.csv", 'name\ncat\n"dog\nbird', 3, "quote here is not closed"),
        ("a.csv", 'Pets\nid,name,note\n0,cat,"a\nb"\n1,cat,', 5, "listed twice"),
        ("a.csv", "cat,dog,bird", 1, "one class or several"),
        ("a.pbtxt", "item {\n id: 1\n name: 'a\n}", 3, "expected item"),
        ("a.xml", "<View>\n<Label value='a'></View>", 2, "not XML"),
        ("a.xml", '<!DOCTYPE a [\n<!ENTITY b "c">]><a/>', 2, "entities"),
        ("a.yaml", "train: a\nval: b", 1, "no names"),
        ("a.yaml", "a: b\n\tc: d", 2, "YAML can't be read"),
        ("a.yaml", "a:\nb: {image: x.png, boxes: [[9, 9, 2, 2]]}", 2, "inverted"),
        ("a.yaml", "a:\n  boxes: [1, 1, 50, 50]\n  image: x.png", 3, "does not exist"),
        ("a.json", '["a",\n"b",]', 2, "not JSON"),
        ("a.json", '["a",\nnull]', 2, "expected a name"),
        ("a.json", '["a",\n"b",\n"a"]', 3, "listed twice"),
    ],
)
def test_what_is_ambiguous_names_the_file_the_line_and_the_cause(name, content, line, cause):
    with pytest.raises(ValueError, match=f"^{name}, line {line}: .*{cause}"):
        read(name, content)


TABLE = [["id", "name", "prompt", "conf"], ["1", "nuts, bolts", "", "0.5"], ["4", "dog", "pup", "0.25"]]
SHEETS = {
    "clean": TABLE,
    "title": [["My classes", "", "", ""], ["", "", "", ""], *TABLE],
    "notes above": [["Classes, March"], [], ["Exported", "2024-03-01"], *TABLE],
    "empty rows and columns": [["", *row, ""] for one in TABLE for row in (one, [""] * 4)],
    "unnamed index": [[str(number or ""), *row] for number, row in enumerate(TABLE)],
    "headings again": [*TABLE[:2], *TABLE[::2]],
    "fenced": [["```csv"], *TABLE, ["```"]],
    "other spellings": [
        ["Class ID", " Class Name ", "Prompt 1", "Confidence threshold"],
        ["1.0", "nuts,\nbolts", "", "0,5"],
        ["4.0", "dog", "pup", "25 %"],
    ],
}


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.txt"])
@pytest.mark.parametrize("sheet", SHEETS)
def test_a_table_as_spreadsheets_save_it(sheet, name):
    for delimiter, quoting in itertools.product(",;\t", (csv.QUOTE_MINIMAL, csv.QUOTE_ALL)):
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(SHEETS[sheet])
        classes = read(name, text.getvalue())
        assert (classes.prompts, classes.ids) == ({"nuts, bolts": ["nuts, bolts"], "dog": ["pup"]}, [1, 4])
        assert classes.thresholds == {"nuts, bolts": 0.5, "dog": 0.25}


@pytest.mark.parametrize(
    ("content", "names", "doubt"),
    [
        ("Pets\n\nname\ncat", ["cat"], "line 3: .*as a title"),
        ("dog\nlabel,text\ncat,kitten", ["cat"], "line 2: .*as a title"),
        ("name,count\ncat,3\nTotal,3", ["cat", "Total"], "line 3: .*row of sums"),
    ],
)
def test_a_row_that_may_be_a_class_comes_with_a_warning(content, names, doubt):
    with pytest.warns(UserWarning, match=doubt):
        assert list(read("a.csv", content)) == names


def test_limits():
    with pytest.raises(ValueError, match="has no classes"):
        read("a.yaml", "# nothing\n")
    with pytest.raises(ValueError, match="more than 100,000"):
        read("a.txt", "\n".join(f"n{n}" for n in range(100_001)))
    with pytest.raises(ValueError, match="over the limit of 16 MB"):
        read("a.txt", bytes(16_000_001))


def coco(*categories, **others):
    fields = [dict(zip(("id", "name", "supercategory"), one, strict=True)) for one in categories]
    return json.dumps({**others, "categories": fields})


FROM_ZERO, FROM_ONE, WITH_GAP = {0: "cat", 1: "dog"}, {1: "cat", 2: "dog"}, {1: "cat", 4: "dog"}
CVAT_XML = """<?xml version="1.0" encoding="utf-8"?><annotations><meta><task><name>mine</name><labels>
<label><name>cat</name><attributes><attribute><name>age</name></attribute></attributes></label>
<label><name>dog</name></label><label><name>paw</name><parent>dog</parent></label>
</labels></task></meta><image name="a.jpg"/></annotations>"""
OTHER_TOOLS = [
    ("a.json", '{"dog": 4, "cat": 1}', WITH_GAP),
    ("a.json", '{"dog": 7, "cat": 3}', {3: "cat", 7: "dog"}),
    ("a.json", '{"cat": "0", "dog": "1"}', FROM_ZERO),
    ("a.json", '{"1": "cat", "4": "dog"}', WITH_GAP),
    ("a.json", '[[1, "cat"], [4, "dog"]]', WITH_GAP),
    ("a.yaml", "__ignore__: -1\n_background_: 0\ncat: 1\ndog: 2", FROM_ONE),
    ("a.yaml", "names: {cat: 1, dog: 4}", WITH_GAP),
    (
        "a.json",
        '{"label2id": {"N/A": 0, "cat": 1}, "id2label": {"0": "N/A", "1": "cat", "4": "dog"}}',
        WITH_GAP,
    ),
    ("a.json", '{"model_type": "detr", "label2id": {"7": 0, "9": 1}}', {0: "7", 1: "9"}),
    ("a.json", '{"labels": ["cat", "dog"]}', FROM_ZERO),
    ("a.yaml", "type: yolov8\nname: mine\nclasses:\n  - cat\n  - dog", FROM_ZERO),
    ("a.yaml", "epochs: 3\nLabels: [cat, dog]", FROM_ZERO),
    ("a.yaml", "owner: me\nclass_names: [cat, dog]", FROM_ZERO),
    ("a.yaml", "seed: 1\ndata:\n  root: x\n  classes: [cat, dog]", FROM_ZERO),
    ("a.json", '{"categories": {"label": {"labels": [{"name": "cat"}, {"name": "dog"}]}}}', FROM_ZERO),
    ("a.json", '[["cat"], ["dog"], [" "]]', FROM_ZERO),
    ("a.txt", "1\tcat\n4\tdog\n", WITH_GAP),
    ("a.txt", "cat\t1\t\ndog\t4\t\n", WITH_GAP),
    ("a.tsv", 'Name\tColour\tID\n"cat"\t#ff0000\t1\ndog\t\t4', WITH_GAP),
    ("a.txt", "id,name\n1,cat\n4,dog", WITH_GAP),
    ("a.txt", "name; id\ncat; 1\ndog; 4", WITH_GAP),
    ("a.csv", "1,cat\n4,dog", WITH_GAP),
    ("a.csv", "cat;1.0\ndog;4.0", WITH_GAP),
    ("a.csv", "cat\ndog", FROM_ZERO),
    ("a.csv", "Pets,\n,\nname,colour\ncat,red\ndog,blue", FROM_ZERO),
    ("a.csv", '"nuts, bolts"\n+\nlabel', {0: "nuts, bolts", 1: "+", 2: "label"}),
    ("a.txt", "nuts, bolts\nname\nlabel", {0: "nuts, bolts", 1: "name", 2: "label"}),
    ("a.txt", "# Pets\n| ID | Name |\n|---|:--|\n| 1 | cat |\n| 4 | dog |", WITH_GAP),
    ("a.tsv", "name\ncat\ndog", FROM_ZERO),
    ("a.txt", "__ignore__\n_background_\ncat\ndog", FROM_ONE),
    ("a.txt", "???\ncat\n???\nN/A\ndog\nN/A", WITH_GAP),
    ("a.yaml", "names: [__background__, cat, unused 2, LABEL_3, dog]\nnc: 5", WITH_GAP),
    ("a.json", coco((0, "cat", "none"), (1, "cat", "cat"), (2, "dog", "cat")), FROM_ONE),
    ("a.json", coco((0, "pets", "none"), (1, "cat", "pets"), (2, "dog", "pets")), FROM_ONE),
    ("a.json", coco((0, "cat", "none"), (1, "dog", "cat"), annotations=[{"category_id": 0}]), FROM_ZERO),
    ("a.json", coco((0, "cat", "none"), (1, "dog", "none")), FROM_ZERO),
    (
        "a.json",
        '[{"name": "cat", "id": 2345678, "attributes": []}, {"name": "dog", "attributes": []}]',
        FROM_ZERO,
    ),
    ("a.xml", CVAT_XML, FROM_ZERO),
    (
        "a.xml",
        '<View><Labels><Label value="cat"/><Label value="dog"/></Labels><Label value="cat"/></View>',
        FROM_ZERO,
    ),
    ("a.txt", "# label:color_rgb:parts:actions\ncat:1,2,3::\ndog::head,paw:", FROM_ZERO),
    ("a.txt", "64 128 64\tcat\n0 0 0 dog", FROM_ZERO),
    (
        "a.pbtxt",
        "# pets\nitem { id: 1 name: 'cat' }\nitem {\n name: '/m/0b'\n id: 4\n display_name: \"dog\"\n}",
        WITH_GAP,
    ),
    ("a.txt", "item {\n id: 1\n name: 'caf\\303\\251 #1'\n keypoints { id: 0 }\n}", {1: "café #1"}),
    ("a.txt", "background\ngate 1\ngate 2", {0: "background", 1: "gate 1", 2: "gate 2"}),
    ("a.yaml", "- cat # 1\n- dog  #2\n- 'bolt #5'\n- C#", FROM_ZERO | {2: "bolt #5", 3: "C#"}),
]


@pytest.mark.parametrize(("name", "content", "names"), OTHER_TOOLS)
def test_other_tools_files_keep_their_ids(name, content, names):
    for habit in ("clean", "mark and CRLF"):
        classes = read(name, HABITS[habit](content))
        assert (classes.prompts, classes.ids) == ({one: [one] for one in names.values()}, list(names))


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("a.json", '[["cat"], ["dog", "puppy"]]', {"cat": ["cat"], "dog": ["dog", "puppy"]}),
        ("a.txt", "cat\nvehicle\tcar\tvan", {"cat": ["cat"], "vehicle": ["car", "van"]}),
        ("a.yaml", "classes:\n  vehicle: [car, van]\nimgsz: 640", {"vehicle": ["car", "van"]}),
        ("a.yaml", "labels: sticker\nclasses: lesson", {"labels": ["sticker"], "classes": ["lesson"]}),
        ("a.yaml", "labels: {prompts: [sticker, tag]}", {"labels": ["sticker", "tag"]}),
        ("a.yaml", "slow: '30'\nfast: '50'", {"slow": ["30"], "fast": ["50"]}),
        ("a.yaml", "_background_: [wall]", {"_background_": ["wall"]}),
    ],
)
def test_labels_with_prompts(name, content, prompts):
    assert read(name, content).prompts == prompts


@pytest.mark.parametrize(
    ("content", "prompts", "doubt"),
    [
        ("car: auto\nlabels: [sticker, tag]", {"car": ["auto"], "labels": ["sticker", "tag"]}, "one label"),
        ("1001: cola can\n1002: crisps", {"1001": ["cola can"], "1002": ["crisps"]}, "read as labels"),
        ("- cat #indoors", {"cat": ["cat"]}, "at the #"),
    ],
)
def test_a_likely_reading_comes_with_a_warning(content, prompts, doubt):
    with pytest.warns(UserWarning, match=doubt):
        assert read("a.yaml", content).prompts == prompts


def test_a_label_may_have_its_own_threshold():
    Path("logo.png").touch()
    classes = read(
        "a.yaml",
        "person: &strict {conf: 0.5}\nvehicle: {prompts: [car, van], conf: .4}\ndog:\ncat: *strict\n"
        "logo: {image: logo.png, boxes: [[1, 2, 30, 40]], conf: 0}",
    )
    assert classes.thresholds == {"person": 0.5, "vehicle": 0.4, "cat": 0.5, "logo": 0}
    assert (classes["person"], classes["vehicle"]) == (["person"], ["car", "van"])
    assert classes["logo"][0].keys() == {"image", "boxes"}
    for name, content in [
        ("a.json", '[{"name": "a", "conf": 0.5}, "b"]'),
        ("a.yaml", "- a: {conf: 0.5}\n- b"),
        ("a.tsv", "name\tconf\na\t0.5\nb"),
    ]:
        classes = read(name, content)
        assert (list(classes), classes.thresholds) == (["a", "b"], {"a": 0.5})


def test_embed_says_that_thresholds_are_not_saved():
    Path("a.yaml").write_text("red circle: {conf: 0.5}")
    result = CliRunner().invoke(main, ["embed", "--model=shapes", "--classes-file=a.yaml", "-o", "a.npz"])
    assert result.exit_code == 0 and "holds no thresholds" in result.stderr


def aliases(levels, width):
    later = [f"l{n}: &l{n} [{','.join([f'*l{n - 1}'] * width)}]" for n in range(1, levels)]
    return "\n".join(["l0: &l0 [a]", *later, f"nc: *l{levels - 1}", "names: [a]"])


@pytest.mark.parametrize("load", [read_classes, Schema.load])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (aliases(11, 9), "600,000 values"),
        (aliases(60, 1), "nested too deeply"),
        ("[" * 100_000, "nest(ed too deeply|ing depth)"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a,' * 200}]", "limit of 16 MB"),
    ],
    ids=["wide", "tall", "deep", "long"],
)
def test_yaml_cannot_stand_for_more_than_the_limits(load, content, cause):
    Path("a.yaml").write_text(content)
    with pytest.raises(ValueError, match=cause):
        load(Path("a.yaml"))


@pytest.mark.parametrize("area", [1.5, float("nan")])
def test_a_large_json_file_must_be_a_data_set(area):
    padding = [{"area": area, "categories": ["no"], "counts": "x" * 17_000_000}]
    assert read("a.json", coco((3, "cat", ""), annotations=padding)).ids == [3]
    with pytest.raises(ValueError, match="over the limit of 16 MB"):
        read("a.json", json.dumps(padding))
