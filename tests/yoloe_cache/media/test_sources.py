"""Which files of an archive are sources, and what they are called."""

import json
import ntpath
import os
import shutil
import socket
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from tests.yoloe_cache.labelling.test_labelling import FORMATS, detect, pictures
from yoloe_cache.cli import main
from yoloe_cache.labelling import formats
from yoloe_cache.labelling.journal import Journal
from yoloe_cache.media import sources
from yoloe_cache.media.own_files import FORMAT_FOLDERS, FORMER_RECORD, JOURNAL, LOCK
from yoloe_cache.media.sources import Found, absolute, common_root, search

CLUTTER = [
    "@eaDir/a.jpg/SYNOPHOTO_THUMB_M.jpg",
    "2020/@eaDir/b.mp4/SYNOPHOTO_FILM_H.mp4",
    "SYNOPHOTO_THUMB_XL.jpg",
    "#recycle/b.jpg",
    "#snapshot/GMT-2024/b.jpg",
    "@Recycle/b.jpg",
    "@Recently-Snapshot/GMT/b.jpg",
    "$Recycle.Bin/S-1-5-21/$R1.jpg",
    "RECYCLER/S-1-5-21/Dc1.jpg",
    "Photos Library.photoslibrary/resources/derivatives/0/b.jpeg",
    "Photos Library.photoslibrary/scopes/syndication/resources/derivatives/b.jpeg",
    "iPhoto Library.migratedphotolibrary/Thumbnails/b.jpg",
    "iPhoto Library/Data/b.jpg",
    "Work.aplibrary/Previews/b.jpg",
    "Catalog Smart Previews.lrdata/0/b.dng",
    "shoot/CaptureOne/Cache/Proxies/b.jpg",
]
PHOTOS = [
    "a.jpg",
    "Photos Library.photoslibrary/originals/0/b.heic",
    "Photos Library.photoslibrary/scopes/syndication/originals/b.jpeg",
    "iPhoto Library/Originals/b.jpg",
    "Work.aplibrary/Masters/b.jpg",
    *(f"{name}/b.jpg" for name in ("trash", "recycled", "recycler", "resources", "Thumbnails", "CaptureOne")),
]


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def searched(*given, **options):
    """Return the files that were found, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = search(given, **options)
    return sorted(found.files.values()), [str(one.message) for one in caught if one.category is UserWarning]


@pytest.mark.parametrize("given", [["nas"], ["nas/*"], ["nas/**/*.*"], ["nas", "nas/**"]])
def test_clutter_is_left_out_with_one_notice_and_originals_stay(given):
    touch(*(f"nas/{name}" for name in CLUTTER + PHOTOS))
    files, (notice,) = searched(*given)
    assert files == sorted(f"nas/{name}" for name in PHOTOS)
    assert notice.startswith("Passed over nas/") and "more" in notice


@pytest.mark.parametrize("given", ["nas/#recycle", "nas/#recycle/b.jpg", "*/#recycle/*.jpg", "list.txt"])
def test_clutter_is_read_when_named(given):
    touch("nas/#recycle/b.jpg")
    Path("list.txt").write_text("nas/#recycle/b.jpg")
    assert searched(given) == (["nas/#recycle/b.jpg"], [])


def test_a_named_library_gives_its_originals():
    touch("a.photoslibrary/originals/a.jpg", "a.photoslibrary/resources/a.jpg")
    assert searched("a.photoslibrary")[0] == ["a.photoslibrary/originals/a.jpg"]


@pytest.mark.parametrize(
    ("exclude", "left"),
    [
        (["drafts"], "ab"),
        (["DRAFTS/"], "ab"),
        (["*.png"], "acd"),
        (["*.png", "c.*"], "ad"),
        (["2019 [old]"], "ac"),
        (["2019*/drafts"], "abc"),
        (["in/drafts"], "abd"),
        (["./in/drafts"], "abd"),
        (["{cwd}/in/drafts"], "abd"),
        (["**/drafts/**"], "ab"),
        (["in/*.jpg"], "bcd"),
        (["draft", "./drafts", "in"], "abcd"),
    ],
)
def test_exclude_holds_for_folders_globs_lists_and_what_the_shell_expanded(exclude, left):
    names = ["in/a.jpg", "in/2019 [old]/b.PNG", "in/drafts/c.jpg", "in/2019 [old]/drafts/d.jpg"]
    touch(*names)
    Path("list.txt").write_text("\n".join(names))
    exclude = [pattern.format(cwd=Path.cwd()) for pattern in exclude]
    for given in (["in"], ["in/**/*.*"], ["list.txt"], names):
        found = search(given, exclude=exclude)
        assert sorted(Path(file).stem for file in found.files) == list(left)
        assert found.root == absolute("in")
        assert [found.leaves_out(absolute(name)) for name in names] == [one not in left for one in "abcd"]


def test_a_file_named_besides_its_folder_is_an_exception_to_exclude():
    touch("in/a.jpg", "in/drafts/b.jpg", "in/drafts/c.jpg")
    found = search(["in", "in/drafts/b.jpg"], exclude=["drafts"])
    assert list(found.files.values()) == ["in/a.jpg", "in/drafts/b.jpg"]
    assert not found.leaves_out(absolute("in/drafts/b.jpg")) and not found.leaves_out(
        absolute("drafts/c.jpg")
    )


def test_an_empty_search_gives_its_cause():
    touch("in/a.jpg", "nas/@eaDir/a.jpg")
    with pytest.raises(ValueError, match=r"in/a\.jpg is left out by --exclude"):
        search(["in"], exclude=["*.jpg"])
    with pytest.raises(ValueError, match="nas/@eaDir is read only if you name it"):
        search(["nas"])
    with pytest.raises(ValueError, match="needs a pattern"):
        search(["in"], exclude=[""])
    for given in (["typo.jpg"], ["in", "typo"], ["in", "in/*.png"]):
        with pytest.raises(FileNotFoundError, match="does not exist"):
            search(given)


@pytest.mark.slow
def test_both_commands_take_exclude():
    pictures("in/a.jpg", "in/b.jpg", "in/drafts/c.jpg", "in/@eaDir/a.jpg")
    arguments = "in", "--exclude=drafts", "--exclude=b.*"
    lines, errors = detect(*arguments)
    assert [line["source"] for line in lines] == ["in/a.jpg"] and errors.count("Passed over in/@eaDir") == 1
    errors = CliRunner().invoke(main, ["index", *arguments, "--index=index", "--model=shapes"]).stderr
    assert "Indexed: 1 " in errors and errors.count("Passed over in/@eaDir") == 1


def test_no_output_folders_pictures_are_sources_unless_named():
    pictures("in/a.jpg")
    detect("in", "--save-dir=in/out #1", *FORMATS, "--format=voc", "--format=cvat")
    Path("in/out #1").rename("in/#%41")
    Path("in/link.jpg").symlink_to("#%41/images/a.jpg")
    Path("in/linked").symlink_to("#%41/review")
    before = sorted(Path("in").rglob("*"))
    for given in ("in", "in/**/*.jpg"):
        files, (notice,) = searched(given, save_dir=Path("other"))
        assert files == ["in/a.jpg"] and "in/#%41: it is an output folder" in notice
    assert sorted(Path("in").rglob("*")) == before
    for given in ("in/#%41/images", "in/#%41/images/a.jpg", "in/#%41/images/*.jpg"):
        assert searched(given) == (["in/#%41/images/a.jpg"], [])
    Path("in/a.jpg").unlink()
    with pytest.raises(ValueError, match="only if you name it"):
        search(["in"])


def test_a_users_photos_in_an_output_folder_are_still_sources():
    pictures("a.jpg", "images/mine.jpg")
    detect("a.jpg", "--save-dir=.", *FORMATS)
    assert searched(".", save_dir=Path()) == (["a.jpg", "images/mine.jpg"], [])
    assert searched(".")[0] == ["a.jpg", "images/mine.jpg"]
    for given, exclude in (("*/a.jpg", []), (".", ["./a.jpg", "mine.jpg"])):
        with pytest.raises(ValueError, match="no images"):
            search([given], exclude=exclude)
    Path("a.jpg").unlink(), Path("images/mine.jpg").unlink()
    with pytest.raises(ValueError, match="no images"):
        search(["."], save_dir=Path())


def test_a_working_or_killed_runs_pictures_are_known_and_its_lock_stays():
    pictures("a.jpg", "b.jpg", "out/images/mine.jpg")
    detect("a.jpg", "--save-dir=out")
    with Journal(Path("out")) as journal:
        journal.put_file(journal.file("images/a.jpg")._replace(name="images/b.jpg"))
        pictures("out/images/b.jpg")
        assert searched(".", save_dir=Path("out")) == (["a.jpg", "b.jpg", "out/images/mine.jpg"], [])
        rival = f"import sqlite3; sqlite3.connect('out/{LOCK}', timeout=0).execute('PRAGMA user_version')"
        assert b"locked" in subprocess.run([sys.executable, "-c", rival], capture_output=True).stderr
        shutil.copytree("out", "killed")
    assert searched("killed")[0] == ["killed/images/mine.jpg"]


def test_a_run_that_never_finished_its_first_journal_is_known_too():
    pictures("a.jpg", "out/images/mine.jpg", "out/images/a.jpg")
    detect("a.jpg", "--save-dir=done")
    with Journal(Path("done")) as done, Journal(Path("out")) as journal:
        journal.put_file(done.file("images/a.jpg"))
        assert searched("out")[0] == ["out/images/mine.jpg"]


@pytest.mark.parametrize(
    ("name", "content"),
    [(FORMER_RECORD, json.dumps(["images/a.jpg", "/a.jpg"]) + '\n"review/a.jpg"\n["ha'), (JOURNAL, "damage")],
)
def test_folders_with_an_old_or_a_damaged_list_of_outputs(name, content):
    touch("out/a.jpg", "out/images/a.jpg", "out/review/a.jpg")
    Path("out", name).write_text(content)
    assert searched(".")[0] == ["out/a.jpg"]


def _socket(path):
    with socket.socket(socket.AF_UNIX) as unused:
        unused.bind(path)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (os.mkfifo, "not a regular file"),
        (_socket, "not a regular file"),
        (lambda path: Path(path).symlink_to(os.devnull), "not a regular file"),
        (lambda path: Path(path).symlink_to("nowhere"), "link to nothing|does not exist"),
        (lambda path: Path(path).symlink_to(Path(path).name), "symbolic links|does not exist"),
    ],
)
@pytest.mark.parametrize("bad", ["in/odd/b.jpg", "in/odd/b.mp4"])
def test_what_is_not_a_file_is_named_and_skipped(make, cause, bad):
    touch("in/a.jpg")
    Path("in/odd").mkdir()
    make(bad)
    Path("list.txt").write_text(f"in/a.jpg\n{bad}")
    for given in (["in"], ["in/**/*.*"], ["list.txt"], ["in/a.jpg", bad], ["in", "in/odd", bad]):
        found = search(given)
        assert [source.name for source in found.sources()] == ["a.jpg"] and list(found.unreadable) == [bad]
        assert any(words in found.unreadable[bad] for words in cause.split("|"))


def test_a_named_file_that_vanished_is_skipped_and_renames_nothing():
    touch("in/a.jpg")
    found = search(["in/a.jpg", "other/gone.jpg"])
    assert found.sources()[0].name == "a.jpg" and found.unreadable == {"other/gone.jpg": "it does not exist"}


@pytest.mark.parametrize(
    ("paths", "root", "names"),
    [
        ([r"C:\in\a.jpg", r"c:\IN\day\b.jpg"], r"C:\in", ["a.jpg", "day/b.jpg"]),
        ([r"C:\a.jpg", r"C:\in\b.jpg"], "C:\\", ["a.jpg", "in/b.jpg"]),
        ([r"C:\in\a.jpg", r"D:\in\a.jpg"], "", ["C_/in/a.jpg", "D_/in/a.jpg"]),
        ([r"\\nas\photo\a.jpg", r"\\?\D:\a.jpg"], "", ["__nas/photo/a.jpg", "____D_/a.jpg"]),
    ],
)
def test_names_on_windows_are_relative_and_as_long_as_the_paths_tail(paths, root, names, monkeypatch):
    monkeypatch.setattr(sources, "os", SimpleNamespace(path=ntpath, sep="\\"))
    assert common_root(map(ntpath.dirname, paths)) == root
    assert [one.name for one in Found(root, {path: path for path in paths}).sources()] == names
    for path, name in zip(paths, names, strict=True):
        assert path[: -len(name)].rstrip("\\").lower() == root.rstrip("\\").lower()


@pytest.mark.parametrize("address", ["rtsp://ann:s3cret@127.0.0.1/live", "HTTP://127.0.0.1/a.jpg?key=s3cret"])
def test_an_address_is_refused_as_one_and_not_quoted(address):
    Path("list.txt").write_text(f"# Cameras\n{address}\n")
    for given, where in ((address, "A source"), ("list.txt", "Line 2 of list.txt")):
        with pytest.raises(ValueError, match=f"{where} is an address .* only files are read") as caught:
            search([given])
        assert "s3cret" not in str(caught.value)


def test_the_folder_of_every_format_is_known_without_a_journal():
    places = {place for form in formats.FORMATS.values() for place in form.output_roots}
    assert {place for place in places if not Path(place).suffix} == FORMAT_FOLDERS
