import json

import pytest
from click.testing import CliRunner

from cache_core import BytesCodec, Cache, Namespace
from cache_core.commands import cache_commands
from cache_core.console import Program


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
