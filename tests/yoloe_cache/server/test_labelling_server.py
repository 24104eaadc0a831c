"""Labelling a folder through a real server's HTTP API. The oracle is `detect` on the same folder."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from tests.support.serving import serving
from tests.yoloe_cache.labelling.test_resuming import drawings
from yoloe_cache import Detector, load_prompt_embeddings
from yoloe_cache.cli import main

RED, YELLOW = NAMES = ["red circle", "yellow circle"]
TOY = "--model=shapes", "--imgsz=320"
FOLDER = "in", "--save-dir=out", *TOY
CLASSES, SAVED = f"--classes={RED},{YELLOW}", "--classes-file=out/served-classes.json"
BOX = [144, 108, 176, 132]

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def photos():
    drawings("in/a.jpg", "in/b.jpg", "in/sub/c.jpg")
    Detector("shapes").vocabulary(NAMES)


@pytest.fixture
def server():
    with serving(*FOLDER, CLASSES) as served:
        yield served


def command(*arguments):
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def boxes(picture, state=None, name=None):
    return [b for b in picture["boxes"] if state in (None, b["state"]) and name in (None, b["class"])]


def judged(picture):
    return sorted(
        (box["class"], box["state"], box["box"]) for box in picture["boxes"] if box["state"] != "suggested"
    )


def assert_page_shows(server, *options):
    """What `detect --json` prints for the folder, with its edits."""
    lines = command("detect", *FOLDER, *options, "--format=csv", "--json").splitlines()
    for picture, line in zip(server.pictures(), lines, strict=True):
        shown, printed = (
            [b for b in picture["boxes"] if b["state"] != "rejected"],
            json.loads(line)["detections"],
        )
        assert [box["class"] for box in shown] == [box["name"] for box in printed]
        assert np.allclose([box["box"] for box in shown], [box["box"] for box in printed], atol=0.06)
        assert np.allclose([box["score"] for box in shown], [box["confidence"] for box in printed], atol=1e-3)


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_typed_classes_and_thresholds_give_detects_boxes_and_outlive_the_server():
    with serving(*FOLDER) as server:
        assert [picture["boxes"] for picture in server.pictures()] == [[]] * 3
        server.call("POST", "classes", {"name": RED})
        server.call("POST", "classes", {"name": "blue square"})
        server.call("POST", "classes", {"name": " <b>sun", "prompts": [YELLOW, "yellow square"]})
        server.call("DELETE", "classes", {"name": "blue square"})
        scores = sorted(box["score"] for p in server.pictures() for box in boxes(p, name="<b>sun"))
        server.call("PATCH", "classes", {"name": "<b>sun", "conf": scores[2]})
        classes = server.settled()["classes"]
        assert [(c["name"], c["id"], c["suggested"]) for c in classes] == [
            (RED, 0, 3),
            ("<b>sun", 1, sum(score > scores[2] for score in scores)),
        ]
        assert_page_shows(server, SAVED)
        server.kill()
    with serving(*FOLDER) as server:
        assert server.settled()["classes"] == classes


def test_edits_and_their_undoing_outlive_a_kill(server):
    steps = [
        lambda p: server.edit(p, "accept", target=boxes(p, name=RED)[0]),
        lambda p: server.edit(p, "reject", target=boxes(p, "suggested")[0]),
        lambda p: server.edit(p, "add", box=BOX, **{"class": RED}),
        lambda p: server.edit(p, "move", target=boxes(p, "accepted")[-1], box=[140, 100, 176, 132]),
        lambda p: server.edit(p, "relabel", target=boxes(p, "accepted")[-1], **{"class": YELLOW}),
        lambda p: server.edit(p, "delete", target=boxes(p, "accepted", RED)[0]),
        lambda p: server.edit(p, "finish"),
    ]
    history = server.pictures()[:1]
    for step in steps:
        history.append(step(history[-1]))
    assert len({str((judged(picture), picture["finished"])) for picture in history}) == len(history)
    server.kill()
    with serving(*FOLDER, CLASSES) as again:
        assert again.pictures(show="finished") == [history[-1]]
        assert [judged(again.call("POST", "undo")["picture"]) for _ in steps] == [
            *map(judged, history[-2::-1])
        ]
        state = again.settled()
        assert (state["can_undo"], state["can_redo"], state["classes"][0]["taught"]) == (False, True, False)
        assert again.pictures()[0]["boxes"] == history[0]["boxes"]
        assert [judged(again.call("POST", "redo")["picture"]) for _ in steps] == [*map(judged, history[1:])]


def test_moving_ones_own_box_rejects_nothing(server):
    picture = server.edit(server.pictures()[0], "add", box=BOX, **{"class": RED})
    moved = server.edit(picture, "move", target=boxes(picture, "accepted")[0], box=[1, 1, 9, 9])
    assert judged(moved) == [(RED, "accepted", [1, 1, 9, 9])]


def test_tabs_that_edit_at_once_lose_nothing(server):
    stale = server.pictures()[0]
    drawn = [[4.0 + 15 * n, 4.0, 16.0 + 15 * n, 16.0] for n in range(12)]
    with ThreadPoolExecutor(6) as tabs:
        list(tabs.map(lambda box: server.edit(stale, "add", box=box, **{"class": RED}), drawn))
    assert sorted(box["box"] for box in boxes(server.pictures()[0], "accepted")) == drawn


def test_a_renamed_or_removed_class_takes_its_boxes_along(server):
    picture = server.pictures()[0]
    picture = server.edit(server.edit(picture, "add", box=BOX, **{"class": RED}), "finish")
    server.call("PATCH", "classes", {"name": RED, "rename": "ball"})
    renamed = server.pictures()[0]
    assert renamed["finished"] and len(boxes(renamed, name="ball")) == len(boxes(picture, name=RED)) >= 2
    assert judged(server.call("POST", "undo")["picture"]) == [("ball", "accepted", BOX)]
    server.call("POST", "redo")
    assert not server.call("DELETE", "classes", {"name": "ball"})["can_undo"]
    assert not server.export("yolo")["error"]
    assert {line[0] for line in Path("out/yolo/labels/a.txt").read_text().splitlines()} == {"0"}
    server.call("POST", "classes", {"name": "ball", "prompts": [RED]})
    assert judged(server.pictures()[0]) == judged(renamed) and server.pictures()[0]["finished"]
    server.kill()
    with serving(*FOLDER, CLASSES) as again:  # The same command doesn't bring the old name back.
        assert [entry["name"] for entry in again.settled()["classes"]] == [YELLOW, "ball"]


def test_a_correction_teaches_and_the_commands_see_the_same_folder(server):
    yellows = [[box["box"] for box in boxes(picture, name=YELLOW)] for picture in server.pictures()]
    server.call("PATCH", "classes", {"name": YELLOW, "prompts": ["orange circle"]})
    *examples, third = server.pictures()
    assert not boxes(third, name=YELLOW)
    for picture, drawn in zip(examples, yellows, strict=False):
        for box in drawn:
            picture = server.edit(picture, "add", box=box, **{"class": YELLOW})
        server.edit(picture, "finish")
    yellow = server.settled()["classes"][1]
    assert yellow["taught"] and yellow["quality"] is None  # Two pictures can't tell.
    third = server.pictures()[2]
    assert np.allclose(sorted(box["box"] for box in boxes(third, name=YELLOW)), sorted(yellows[2]), atol=8)
    for finds in (
        server.call("GET", "next")["finds"],
        server.call("GET", "finds", **{"class": YELLOW})["finds"],
    ):
        assert {find["picture"] for find in finds} == {third["id"]}
    Path("live.npz").write_bytes(server.http.get("/api/classes.npz").content)
    assert_page_shows(server, "--embeddings=live.npz")
    detected = server.http.post("/v1/detect", content=Path("in/sub/c.jpg").read_bytes()).json()["detections"]
    assert len(detected) == len(third["boxes"])
    assert json.loads(command("evaluate", "out", *TOY, "--embeddings=live.npz", "--json"))
    command("teach", "out", *TOY, SAVED, "--output=taught.npz")
    server.kill()
    with serving(*FOLDER, CLASSES) as again:
        Path("again.npz").write_bytes(again.http.get("/api/classes.npz").content)
    rows = [load_prompt_embeddings(name).embeddings for name in ("taught.npz", "again.npz")]
    assert np.allclose(*rows, atol=1e-4)


def test_quality_is_shown_once_enough_objects_are_finished_and_only_at_its_threshold():
    drawings(*(f"in/{number}.jpg" for number in range(72)))
    with serving(*FOLDER, f"--classes={RED}") as server:
        pictures = server.pictures()
        for picture in pictures[:4]:
            server.edit(picture, "finish")
        assert server.settled()["classes"][0]["quality"] is None
        for picture in pictures[4:]:
            server.edit(picture, "finish")
        quality = server.settled()["classes"][0]["quality"]
        assert (quality["pictures"], quality["objects"]) == (75, sum(len(boxes(p)) for p in pictures))
        assert min(quality["precision"], quality["recall"]) > 0.9  # Its own finds were confirmed.
        assert server.call("PATCH", "classes", {"name": RED, "conf": 0.6})["classes"][0]["quality"] is None


def test_an_edited_label_file_reaches_the_page(server):
    assert server.export("yolo")["files"] == ["yolo"]
    Path("out/yolo/labels/b.txt").write_text("1 0.5 0.5 0.1 0.1\n")
    command("detect", *FOLDER, CLASSES, "--format=yolo", "--resume")
    server.until(lambda state: state["finished"] == 1, 30)
    assert [(box["class"], box["state"]) for box in boxes(server.pictures()[1], "accepted")] == [
        (YELLOW, "accepted")
    ]


@pytest.mark.parametrize("only_finished", [False, True])
def test_exports_equal_detects_though_the_cache_holds_few_photos(only_finished):
    drawings(*(f"in/{number}.jpg" for number in range(12)))
    with serving(*FOLDER, CLASSES, "--image-budget=2MB") as server:
        first, second = server.pictures(limit=2)
        server.edit(first, "finish")
        server.edit(second, "reject", target=second["boxes"][0])
        assert not server.export("yolo-seg", "voc", "coco", only_finished=only_finished)["error"]
        Path("live.npz").write_bytes(server.http.get("/api/classes.npz").content)
    exported = files("out/yolo-seg/labels") | files("out/voc"), json.loads(Path("out/coco.json").read_text())
    assert len(exported[1]["images"]) == (1 if only_finished else 15)
    options = ["--format=yolo-seg", "--format=voc", "--format=coco"] + ["--only-reviewed"] * only_finished
    command("detect", *FOLDER, "--embeddings=live.npz", *options)
    assert files("out/yolo-seg/labels") | files("out/voc") == exported[0]
    assert json.loads(Path("out/coco.json").read_text())["annotations"] == exported[1]["annotations"]


def test_it_goes_on_from_detects_classes_or_from_an_npz():
    command("detect", *FOLDER, CLASSES, f"--class-conf={RED}=0.5", "--format=csv")
    with serving("in", "--save-dir=out") as server:
        assert [(c["name"], c["conf"]) for c in server.settled()["classes"]] == [(RED, 0.5), (YELLOW, 0.25)]
        assert_page_shows(server, CLASSES, f"--class-conf={RED}=0.5")
    shutil.rmtree("out")
    Detector("shapes").save_prompt_embeddings("own.npz", {"sun": [YELLOW, "yellow square"]})
    with serving(*FOLDER, "--embeddings=own.npz") as server:
        assert len(boxes(server.pictures()[0], name="sun")) >= 2
        assert_page_shows(server, "--embeddings=own.npz")


def test_a_changed_class_file_joins_the_pages_classes():
    Path("classes.yaml").write_text(f"ball: {RED}\n")
    with serving(*FOLDER, "--classes-file=classes.yaml") as server:
        server.call("PATCH", "classes", {"name": "ball", "conf": 0.5})
        Path("classes.yaml").write_text(f"sun: {YELLOW}\nball: {RED}\n")
        classes = server.until(lambda state: len(state["classes"]) == 2, 30)["classes"]
        assert [(entry["name"], entry["conf"]) for entry in classes] == [("ball", 0.5), ("sun", 0.25)]
        assert_page_shows(server, SAVED)


def test_bad_input_gets_its_cause_and_changes_nothing():
    Path("in/broken.jpg").write_bytes(b"no picture")
    Path("secret.jpg").write_bytes(Path("in/a.jpg").read_bytes())
    if sys.platform == "linux":
        shutil.copy("in/a.jpg", b"in/z\xff.jpg".decode(errors="surrogateescape"))
    with serving(*FOLDER, CLASSES) as server:
        before, pictures = server.settled(), server.pictures()
        assert [p["name"] for p in pictures if p["error"]] == ["broken.jpg"] and before["failed"] == 1
        edits, outside = f"pictures/{pictures[0]['id']}/edits", {"class": RED, "box": [0, 0, 1e9, 9]}
        for method, path, body, cause in [
            ("POST", "classes", {"name": RED}, "twice"),
            ("POST", "classes", {"name": " "}, "blank"),
            ("POST", "classes", {"name": "n/a"}, "placeholder"),
            ("PATCH", "classes", {"name": RED, "conf": 2}, "conf"),
            ("PATCH", "classes", {"name": RED, "rename": YELLOW}, "twice"),
            ("PATCH", "classes", {"name": RED, "prompts": []}, "no prompt"),
            ("DELETE", "classes", {"name": "cat"}, "no class 'cat'"),
            ("POST", edits, {"action": "add", "class": RED, "box": [9, 9, 1, 1]}, "A box is"),
            ("POST", edits, {"action": "add", "class": "cat", "box": BOX}, "no class 'cat'"),
            ("POST", edits, {"action": "accept"}, "target"),
            ("POST", edits, {"action": "accept", "target": outside}, "not inside"),
            ("POST", edits, {"action": "finish", "seen": [{"class": "cat", "box": BOX}]}, "have changed"),
            ("POST", edits, None, "truncated"),
            ("POST", "undo", None, "nothing to undo"),
            ("POST", "export", {"formats": ["pdf"]}, "no format"),
            ("GET", "next?limit=many", None, "limit"),
            ("GET", "pictures/secret.jpg/image", None, "no such picture"),
            ("GET", "pictures/..%2Fsecret.jpg/image", None, "Not Found"),
        ]:
            answer = server.http.request(method, f"/api/{path}", json=body)
            assert answer.status_code in (400, 404) and cause in answer.json()["error"], answer.text
        assert server.http.post("/api/undo", headers={"origin": "https://example.com"}).status_code == 403
        assert server.settled()["classes"] == before["classes"] and server.pictures() == pictures
        image = server.http.get(address := f"/api/pictures/{pictures[-1]['id']}/image?size=80")
        assert max(cv2.imdecode(np.frombuffer(image.content, np.uint8), cv2.IMREAD_COLOR).shape) == 80
        assert server.http.get(address, headers={"if-none-match": image.headers["etag"]}).status_code == 304


def test_a_token_is_asked_for_once_and_then_remembered():
    with serving(*FOLDER, "--token=sesame") as server:
        assert [server.http.get(path).status_code for path in ("/", "/api/state")] == [401, 401]
        assert [server.http.get(path).status_code for path in ("/?token=sesame", "/api/state")] == [200, 200]


def test_off_loopback_a_token_is_made_up(monkeypatch):
    started = []
    monkeypatch.setattr("cache_core.serving.run", lambda app, _, greeting: started.append((app, greeting)))
    monkeypatch.setattr("ipaddress.IPv4Address.is_loopback", False)  # The socket stays on loopback.
    command("serve", *FOLDER, "--port=0")
    ((app, greeting),) = started
    token = app._access.token
    assert len(token) >= 20 and f"/?token={token} " in greeting
