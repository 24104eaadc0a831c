"""Detection over HTTP, with the toy model."""

import io
import json
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx2
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from cache_core.serving import Access
from tests.support.proxies import app_in_thread
from tests.support.servers import wait_until
from yoloe_cache import Detections, Detector
from yoloe_cache.bundled import PICTURE
from yoloe_cache.cli import main
from yoloe_cache.server import detection
from yoloe_cache.server.app import create_app
from yoloe_cache.server.engine import Engine

JPEG = PICTURE.read_bytes()
NAMES = ["red circle", "blue square"]
CORNERS = ("x_min", "y_min", "x_max", "y_max")


@pytest.fixture
def detector():
    return Detector("shapes", cache_images=True)


@contextmanager
def serving(detector, given=NAMES, token=None, own=None, **settings):
    app = create_app(Engine(detector, settings, None, given, own), None, Access("127.0.0.1", 10**6, token))
    with (
        app_in_thread(app) as server,
        httpx2.Client(base_url=server.url, trust_env=False, verify=False, timeout=30) as client,
    ):
        yield client


def detect(client, image=JPEG, **query):
    return client.post("/v1/detect", content=image, params=query)


def names(reply):
    return sorted(row["name"] for row in reply.json()["detections"])


def saved(image, kind):
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


def test_the_answer_is_the_commands_line_for_a_body_or_a_form(detector):
    Path("é.jpg").write_bytes(JPEG)
    command = ["detect", "é.jpg", "--model", "shapes", "--classes", ",".join(NAMES), "--json"]
    line = CliRunner().invoke(main, command).stdout
    with serving(detector, None) as client:
        form = client.post("/v1/detect", files={"image": ("é.jpg", JPEG)}, data={"classes": ",".join(NAMES)})
        as_curl = {"content-type": "application/x-www-form-urlencoded"}
        body = client.post("/v1/detect?classes=red circle, blue square,", content=JPEG, headers=as_curl)
        assert "has no classes" in detect(client).json()["error"]
    assert form.text == line and names(form) == sorted(NAMES)
    assert body.json() == json.loads(line) | {"source": "upload"}


def test_a_request_changes_the_servers_settings_for_itself_alone(detector):
    with serving(detector, class_conf={"blue square": 1.0}) as client:
        assert names(detect(client, conf=1)) == []
        assert names(detect(client, classes="green triangle")) == ["green triangle"]
        assert detect(client, classes="red circle,green triangle", max_det=1).json()["truncated"]
        small = detector.detect(JPEG, NAMES, imgsz=256, class_conf={"blue square": 1.0})
        assert detect(client, imgsz=256).json()["detections"] == small.to_rows()
        assert names(detect(client)) == ["red circle"]


def test_with_photos_the_classes_are_the_pages(detector):
    page = [(detector.vocabulary(NAMES), {}), (detector.vocabulary({"taught": "red circle"}), {})]
    with serving(detector, own=page.pop) as client:
        assert [names(detect(client)) for _ in range(2)] == [["taught"], sorted(NAMES)]


def test_a_seen_upload_skips_the_network_and_leaves_nothing_in_the_folders_cache(detector, monkeypatch):
    with serving(detector) as client:
        detect(client)
        monkeypatch.setattr(detector.model.backbone, "features", None)
        assert names(detect(client, classes="green triangle")) == ["green triangle"]
    assert detector.image_cache.stats.misses == 0


def test_bad_requests_get_their_cause_and_names_are_never_paths(detector):
    Path("classes.txt").write_text("red circle")
    bomb, tiff = saved(Image.new("1", (9000, 9000)), "PNG"), saved(Image.new("L", (9, 9)), "TIFF")
    with serving(detector) as client:
        broken = {"content-type": "multipart/form-data; boundary=x"}
        refusals = [
            (detect(client, b""), 400, "Send the picture"),
            (client.post("/v1/detect", files={"photo": JPEG}), 400, "named image"),
            (client.post("/v1/detect", files={"image": (None, str(PICTURE))}), 400, "named image"),
            (client.post("/v1/detect", content=b"no form", headers=broken), 400, ""),
            (detect(client, os.fsencode(PICTURE)), 415, "not a JPEG"),
            (detect(client, tiff), 415, "not a JPEG"),
            (detect(client, JPEG[:2000]), 400, "damaged"),
            (detect(client, bomb), 413, "9,000 x 9,000"),
            (detect(client, JPEG * 100), 413, "--max-body"),
            (detect(client, classes=",".join(map(str, range(2001)))), 400, "2,000 classes"),
            (detect(client, classes="a" * 201), 400, "200 characters"),
            (detect(client, classes="a,,b"), 400, "blank"),
            (detect(client, classes="a,a"), 400, "Duplicate"),
            (detect(client, classes=["a", "b"]), 400, "given twice"),
            (detect(client, conf="high"), 400, "conf"),
            (detect(client, conf="nan"), 400, "conf"),
            (detect(client, imgsz=8192), 400, "imgsz"),
            (detect(client, url=str(client.base_url)), 400, "unknown field `url`"),
            (client.post("/v1/vision/detection?min_confidence=45", content=JPEG), 400, "min_confidence"),
            (client.post("/v1/vision/custom/dog", content=JPEG), 404, "'dog'"),
        ]
        for reply, status, cause in refusals:
            assert (reply.status_code, reply.json()["success"]) == (status, False), cause
            assert cause in reply.json()["error"]
        assert client.get("/v1/vision/labelmap?classes=classes.txt").text == "0 classes.txt\n"


def test_a_changed_class_file_is_taken_up_once_it_is_whole_and_good(detector, advance, monkeypatch):
    monkeypatch.setattr(detection, "SETTLE_SECONDS", 100)
    (file := Path("classes.txt")).write_text("red circle\n")
    with serving(detector, file) as client:
        file.write_text("blue square\ngreen tri")
        assert names(detect(client)) == ["red circle"]
        file.write_text("blue square\ngreen triangle\n")
        advance(200)
        assert names(detect(client)) == ["blue square", "green triangle"]
        file.write_text("")
        with pytest.warns(UserWarning, match="former classes stay"):
            assert names(detect(client)) == ["blue square", "green triangle"]
        file.unlink()
        assert names(detect(client)) == ["blue square", "green triangle"]


def test_so_is_a_changed_npz(detector, advance):
    file = detector.save_prompt_embeddings("taught.npz", ["red circle"])
    advance(10)
    with serving(detector, file) as client:
        file.write_bytes(file.read_bytes()[:500])
        with pytest.warns(UserWarning, match="cut short"):
            assert names(detect(client)) == ["red circle"]
        detector.save_prompt_embeddings(file, ["blue square"])
        assert names(detect(client)) == ["blue square"]


def test_fifty_clients_each_get_their_own_answer(detector):
    picture = Image.open(PICTURE)
    asked = [(saved(picture.rotate(90 * (n % 3), expand=True), "JPEG"), NAMES[n % 2]) for n in range(6)]
    expected = [detector.detect(image, [name]).to_rows() for image, name in asked]
    with serving(detector) as client, ThreadPoolExecutor(50) as pool:
        replies = list(
            pool.map(lambda n: detect(client, asked[n % 6][0], classes=asked[n % 6][1]), range(50))
        )
    assert all(expected) and [reply.json()["detections"] for reply in replies] == (expected * 9)[:50]


def test_a_full_queue_gives_429_and_an_abandoned_request_costs_nothing(detector, monkeypatch):
    monkeypatch.setattr(detection, "WORKERS", 1)
    monkeypatch.setattr(detection, "MAX_QUEUE", 2)
    may_finish, calls, real = threading.Event(), [], Detector.detect

    def held(*arguments, **settings):
        calls.append(arguments)
        assert may_finish.wait(30)
        return real(*arguments, **settings)

    monkeypatch.setattr(Detector, "detect", held)
    with serving(detector) as client, ThreadPoolExecutor() as pool:
        first = pool.submit(detect, client)
        wait_until(lambda: calls)
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as impatient:
            head = f"POST /v1/detect HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(JPEG)}\r\n\r\n"
            impatient.sendall(head.encode() + JPEG)
            assert [client.get("/health").status_code for _ in range(3)] == [200] * 3
            refused = detect(client)
        client.get("/health")
        may_finish.set()
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert first.result().status_code == detect(client).status_code == 200
    assert len(calls) == 2


def test_deepstacks_own_client(detector, monkeypatch):
    from deepstack_sdk import Detection, ServerConfig

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    found = detector.detect(JPEG, NAMES)
    with serving(detector, token="secret") as client:
        config = ServerConfig(str(client.base_url), api_key="secret")
        objects = list(Detection(config).detectObject(JPEG))
        (model,) = client.post("/v1/vision/custom/list", data={"api_key": "secret"}).json()["models"]
        assert len(Detection(config, model).detectObject(JPEG)) == 2
        assert [item.label for item in Detection(config, "Red Circle").detectObject(JPEG)] == ["red circle"]
        assert len(Detection(config).detectObject(JPEG, min_confidence=objects[0].confidence)) == 1
        with pytest.raises(Exception, match="Invalid image"):
            Detection(config).detectObject(JPEG[:2000])
    assert [item.label for item in objects] == found.names.tolist()
    assert [[getattr(item, side) for side in CORNERS] for item in objects] == found.boxes.round().tolist()


def as_frigate(client, api_key="", model=None):
    path = f"/v1/vision/custom/{model}" if model else "/v1/vision/detection"
    return client.post(path, data={"api_key": api_key}, files={"image": JPEG})


def finding(monkeypatch, scored):
    """Make the detector find these names with these scores."""
    labels, scores = zip(*scored, strict=True)
    columns = np.array(scores, np.float32), np.zeros(len(scores), np.int64), np.array(labels, object)
    found = Detections(np.tile(np.float32([0.4, 9.6, 20, 30]), (len(scores), 1)), *columns, (320, 320))
    monkeypatch.setattr(Detector, "detect", lambda *_, **__: found)


def test_frigate_can_send_the_token_only_as_a_field(detector):
    with serving(detector, token="secret") as client:
        assert [as_frigate(client, key).status_code for key in ("secret", "", "wröng")] == [200, 401, 401]
        broken = {"content-type": "multipart/form-data; boundary=x"}
        assert client.post("/v1/detect", content=b"secret", headers=broken).status_code == 401
        assert client.post("/v1/detect", files={"api_key": b"secret"}).status_code == 401
        assert detect(client).status_code == 401 and detect(client, token="secret").status_code == 200


def test_frigate_stops_at_a_score_under_its_own_threshold(detector, monkeypatch):
    finding(monkeypatch, [("cat", 0.81), ("dog", 0.5), ("dog", 0.2501), ("fox", 0.011)])
    with serving(detector, ["cat", "dog", "fox"], class_conf={"cat": 0.8, "fox": 0.01}) as client:
        predictions = as_frigate(client).json()["predictions"]
    assert [row["label"] for row in predictions] == ["dog", "fox", "cat", "dog"]
    assert [row["confidence"] for row in predictions] == pytest.approx([0.75, 0.524, 0.516, 0.5], abs=1e-3)
    assert json.dumps([predictions[0][side] for side in CORNERS]) == "[0, 10, 20, 30]"


def test_frigate_stops_at_a_label_that_its_map_lacks(detector, monkeypatch):
    labels = ["Truck", "car", "Fire  Engine", "7 up"]
    finding(monkeypatch, [(label, 0.9) for label in labels])
    with serving(detector, labels) as client:
        assert client.get("/v1/vision/labelmap").text == "0 car\n1 fire engine\n2 7 up\n"
        sent = [row["label"] for row in as_frigate(client).json()["predictions"]]
        pinned = [row["label"] for row in as_frigate(client, model="car,fire engine").json()["predictions"]]
    assert sent == ["Truck", "car", "Fire Engine", "7 up"] and pinned == ["car", "Fire Engine"]


def test_frigate_has_room_for_twenty_objects(detector, monkeypatch):
    finding(monkeypatch, [("red circle", 0.9 - n / 100) for n in range(30)])
    with serving(detector) as client:
        every = client.post("/v1/vision/detection", files={"image": JPEG}, data={"min_confidence": "0.45"})
        assert len(every.json()["predictions"]) == 30
        assert as_frigate(client).json()["predictions"] == every.json()["predictions"][:20]
