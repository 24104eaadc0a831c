import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner

from cache_core import BytesCodec, Cache, Namespace
from cache_core.commands import cache_commands
from cache_core.console import Program
from tests.cache_core.test_disk import leave_an_entry


def run(*arguments, answer=None):
    return CliRunner().invoke(Program(commands=[cache_commands]), ["cache", *map(str, arguments)], answer)


def entries():
    return {
        kind: usage["entries"] for kind, usage in json.loads(run("stats", "--json").stdout)["kinds"].items()
    }


@pytest.fixture
def filled():
    for kind in ("apples", "pears", "pears"):
        cache = Cache(Namespace(kind), BytesCodec())
        cache.get_or_compute_many(list("abc"), lambda keys: [bytes(100_000)] * 3)
        cache.flush()


def test_stats_add_up_over_users(filled):
    pears = json.loads(run("stats", "--json").stdout)["kinds"]["pears"]
    assert pears["counters"] == {"hits": 3, "misses": 3}
    assert "50%" in run("stats").stdout


def test_prune_shrinks_one_kind(filled):
    assert run("prune", "--kind", "pears", "--max-size", "150KB").stdout == "Removed 2 entries.\n"
    assert entries() == {"apples": 3, "pears": 1}


def test_clear_asks_first_and_spares_foreign_files(filled, tmp_path):
    foreign = [tmp_path / "default-cache" / name for name in ("a.txt", "prompt-cache/values/pears/b.bin")]
    for file in foreign:
        file.touch()
    assert run("clear", answer="n\n").exit_code == 1
    assert entries() == {"apples": 3, "pears": 3}
    assert run("clear", "--yes").stdout == "Removed 6 entries.\n"
    assert list(tmp_path.rglob("*.bin")) == foreign[1:]
    assert foreign[0].exists()


@pytest.mark.parametrize("is_database", [False, True])
@pytest.mark.parametrize("command", [["stats"], ["prune"], ["clear", "--yes"]])
def test_somebodys_own_file_under_our_indexs_name_is_left_alone(command, is_database):
    Path("home/prompt-cache").mkdir(parents=True)
    file = Path("home/prompt-cache/index.sqlite3")
    if is_database:
        with closing(sqlite3.connect(file)) as db:
            db.execute("CREATE TABLE notes (text)")
    else:
        file.write_text("My notes" * 100)
    before = file.read_bytes()
    assert "left alone" in run(*command, "--cache", "home").stderr
    assert Cache(Namespace("things"), BytesCodec(), "home").stats.errors
    assert file.read_bytes() == before and list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(bytes(range(256)) * 99)])
@pytest.mark.parametrize("command", [["prune"], ["clear", "--yes"]])
def test_the_files_of_a_lost_index_are_swept(command, damage):
    leave_an_entry("default-cache")
    damage(Path("default-cache/prompt-cache/index.sqlite3"))
    assert run(*command).exit_code == 0 and list(Path().rglob("*.bin")) == []


@pytest.mark.parametrize("command", [["stats"], ["prune"], ["clear", "--yes"]])
def test_looking_at_a_missing_cache_creates_nothing(tmp_path, command):
    assert run(*command).exit_code == 0
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["prune", "--max-size", "big"], "not a size"),
        (["clear", "--kind", "plums"], "It has: apples, pears"),
        (["stats", "--cache", "memory://"], "ends with its process"),
    ],
)
def test_a_mistake_gets_one_line(filled, arguments, cause):
    result = run(*arguments)
    assert result.exit_code != 0
    assert cause in result.stderr
    assert result.stderr.count("\n") == 1
