"""The rules by which labelling and search tell a changed file from a moved or copied one."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

from yoloe_cache.media.changes import digest_of, find_changes, state_of


def seen(**contents):
    for name, content in contents.items():
        Path(name).write_text(content)
    return {n: SimpleNamespace(path=n, state=state_of(n), digest=digest_of(n)) for n in contents}


def test_a_touched_file_is_unchanged_and_swapped_ones_have_moved():
    known = seen(a="1", b="2", c="3")
    os.utime("c", (1, 1))
    for old, new in ("ax", "ba", "xb"):
        Path(old).rename(new)
    changes = find_changes(known, known)
    assert (changes.unchanged, changes.moves) == ({"c": state_of("c")}, {"a": "b", "b": "a"})


def test_a_copy_is_no_move_and_is_looked_for_only_on_request():
    known = seen(a="1")
    shutil.copy("a", "b")
    assert find_changes(known, ["b"]) == ({}, {}, {})
    assert find_changes(known, ["b"], with_copies=True) == ({}, {digest_of("a"): {"b": state_of("b")}}, {})


def test_of_two_equal_files_that_are_gone_only_the_renamed_one_has_moved():
    known = seen(a="1", b="1")
    Path("b").rename("c")
    Path("a").unlink()
    assert find_changes(known, ["c"]).moves == {"b": "c"}


def test_a_protected_file_keeps_its_path():
    known = seen(a="1", b="2")
    Path("a").replace("b")
    assert find_changes(known, ["b"]).moves == {"a": "b"}
    assert find_changes(known, ["b"], lambda path: path == "b").moves == {}
