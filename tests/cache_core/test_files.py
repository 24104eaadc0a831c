"""Drafts fit beside any file, and don't outlive their writer for long."""

from pathlib import Path

import pytest

from cache_core import files
from tests.support.processes import run_python


@pytest.mark.parametrize("name", ["a" * 251 + ".txt", "a." + "b" * 253, "a." + "猫" * 84, "a." + "😀" * 15])
def test_a_file_of_the_longest_name_is_replaced(name):
    with files.replacing(Path(name)) as draft:
        draft.write_text("new")
    assert [(file.name, file.read_text()) for file in Path().iterdir()] == [(name, "new")]


def test_only_a_killed_writers_folder_is_swept(monkeypatch):
    killed = """
        import os, pathlib
        from cache_core.files import draft_folder
        with draft_folder(pathlib.Path()) as folder:
            (folder / "link").symlink_to(pathlib.Path(".draft-notes").absolute())
            os._exit(0)
    """
    monkeypatch.setattr(files, "MAX_SWEEP_SHARE", float("inf"))
    (users := Path(".draft-notes", "inner")).mkdir(parents=True)
    with files.draft_folder(Path.cwd()) as live:
        run_python(killed)
        assert len(list(Path().iterdir())) == 3
        with files.draft_folder(Path.cwd()):
            assert live.is_dir()
    assert list(Path().iterdir()) == [users.parent] and users.is_dir()
