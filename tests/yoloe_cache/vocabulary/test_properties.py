"""Seeded properties of the readers: a sound file is read as written, and any other is refused by name."""

import json
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from text_cache import Schema
from yoloe_cache import load_prompt_embeddings
from yoloe_cache.fingerprint import Fingerprint
from yoloe_cache.vocabulary.class_files import read_classes
from yoloe_cache.vocabulary.npz import PromptEmbeddings, save_prompt_embeddings

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)

any_name = st.text(st.characters(exclude_characters="\0", codec="utf-8"), min_size=1, max_size=12)
word = st.text("abcNOé人ß10'-", min_size=1, max_size=5) | st.sampled_from(["no", "on", "null", "1e3", "~"])
# Each starts with a letter, because numbered lines are refused as ambiguous.
name = st.tuples(st.sampled_from(["a", "É", "no", "人"]), st.lists(word, max_size=2)).map(
    lambda n: " ".join([n[0], *n[1]])
)
names = st.lists(name, min_size=1, max_size=8, unique=True)


@st.composite
def embeddings(draw):
    classes = draw(st.lists(any_name, min_size=1, max_size=5))
    finite = st.floats(allow_nan=False, allow_infinity=False, width=32)
    vectors = draw(arrays(np.float32, (1, len(classes), draw(st.integers(1, 8))), elements=finite))
    return PromptEmbeddings(
        classes, vectors, draw(any_name), Fingerprint("a" * 64, "b" * 64), draw(st.booleans())
    )


@st.composite
def damaged(draw, data):
    place = draw(st.integers(0, len(data)))
    return (
        data[:place] + draw(st.binary(max_size=4)) + data[place + draw(st.sampled_from([0, 1, 4, 10**6])) :]
    )


def content(saved):
    return saved.names, saved.embeddings.tobytes(), saved.embeddings.shape, saved.model


@pytest.mark.slow
@seeded
@given(embeddings())
def test_an_npz_is_read_back_exactly(saved):
    loaded = load_prompt_embeddings(save_prompt_embeddings("a.npz", saved))
    assert (content(loaded), loaded.fingerprint, loaded.merged) == (
        content(saved),
        saved.fingerprint,
        saved.merged,
    )


@pytest.mark.slow
@seeded
@given(embeddings(), st.data())
def test_a_damaged_npz_never_gives_other_names_or_numbers(saved, data):
    file = save_prompt_embeddings("a.npz", saved)
    file.write_bytes(data.draw(damaged(file.read_bytes())))
    try:
        assert content(load_prompt_embeddings(file)) == content(saved)
    except ValueError as error:
        assert "a.npz" in str(error)


FORMATS = {
    "a.txt": lambda names: "\n".join(f" {name}\t\n" for name in names),
    "a.JSON": lambda names: json.dumps(names, indent=1, ensure_ascii=False),
    "coco.json": lambda names: json.dumps(
        {"categories": [{"id": i, "name": n} for i, n in enumerate(names)]}
    ),
    "list.yaml": lambda names: "path: x\nnames:\n" + "".join(f"  - {name}\n" for name in names),
    "ids.yml": lambda names: yaml.safe_dump({"names": dict(enumerate(names))}, allow_unicode=True),
    "labels.yaml": lambda names: "".join(f"{name}:\n" for name in names),
    "label2id.json": lambda names: json.dumps({name: n for n, name in enumerate(names)}),
    "ids.tsv": lambda names: "".join(f"{n}\t{name}\n" for n, name in enumerate(names)),
    "a.pbtxt": lambda names: "".join(f'item {{ id: {n} name: "{name}" }}\n' for n, name in enumerate(names)),
    "a.xml": lambda names: "<View>" + "".join(f'<Label value="{name}"/>\n' for name in names) + "</View>",
}


@pytest.mark.slow
@pytest.mark.parametrize("file", FORMATS)
@settings(seeded, max_examples=60)
@given(
    names=names,
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    form=st.sampled_from(["NFC", "NFD"]),
    space=st.sampled_from([" ", "\u00a0"]),
)
def test_classes_are_the_same_however_they_were_saved(file, names, encoding, newline, form, space):
    text = unicodedata.normalize(form, FORMATS[file](names)).replace(" ", space)
    Path(file).write_text(text, encoding, newline=newline)
    classes = read_classes(Path(file))
    assert (classes.prompts, classes.ids) == ({name: [name] for name in names}, list(range(len(names))))
    assert list(classes.prompts) == names


KEYS = [
    "names",
    "categories",
    "classes",
    "label2id",
    "prompts",
    "conf",
    "attributes",
    "nc",
    "id",
    "name",
    "image",
    "boxes",
    "0",
    "text",
    "file",
    "slots",
    "one_of",
    "a",
]
documents = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.floats() | st.text(max_size=4) | st.just("{a}"),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=12,
)


def check_read_or_refused(file, data):
    Path(file).write_bytes(data)
    for read in (lambda path: read_classes(path).prompts, lambda path: Schema.load(path).names):
        try:
            labels = read(Path(file))
        except ValueError as error:
            assert file in str(error)
        else:
            assert labels and all(isinstance(label, str) and label.strip() for label in labels)


@pytest.mark.slow
@seeded
@given(documents)
def test_any_document_is_read_or_refused_by_name(document):
    check_read_or_refused("a.json", json.dumps(document).encode())
    check_read_or_refused("a.yaml", yaml.safe_dump(document).encode())


@pytest.mark.slow
@seeded
@given(st.sampled_from(list(FORMATS)), names, st.data())
def test_a_damaged_class_file_is_read_or_refused_by_name(file, names, data):
    check_read_or_refused(file, data.draw(damaged(FORMATS[file](names).encode())))
