"""Requests to `yoloe-cache serve` beside `Detector.detect` on the same bytes, with a seeded 11s."""

import http.client
import io
import itertools
import json
import re
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from benchmarks.measure import duration, report, steady_seconds, timed, workplace

MODEL = "yoloe-11s-seg.pt"
DETECTIONS, CLIENTS, SAMPLES = 20, 50, 100


@contextmanager
def server(*options: str) -> Iterator[Callable[[], http.client.HTTPConnection]]:
    command = [sys.executable, "-m", "yoloe_cache.cli", "serve", "--model", MODEL, "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            port = next(
                found[1] for line in process.stderr if (found := re.search(r"http://\S+:(\d+)", line))
            )
            yield partial(http.client.HTTPConnection, "127.0.0.1", int(port), timeout=30)
        finally:
            process.terminate()


def post(connection: http.client.HTTPConnection, path: str, body: bytes, kind: str, **query: Any) -> Any:
    connection.request("POST", f"{path}?{urlencode(query)}", body, {"content-type": kind})
    reply = connection.getresponse()
    assert reply.status == 200, reply.read()
    return json.load(reply)


def spread(title: str, work: Callable[[], object], samples: int = SAMPLES) -> None:
    seconds = [timed(work)["seconds"] for _ in range(samples + 3)][3:]
    median, high = statistics.median(seconds), statistics.quantiles(seconds, n=20)[-1]
    print(f"{title:<62} median {duration(median):>9}  95th percentile {duration(high):>9}", flush=True)


def main() -> None:
    import numpy as np
    from PIL import Image

    from tests.support import seeded
    from yoloe_cache import Detector

    warnings.filterwarnings("ignore", "An image has more objects")
    seeded.write_full_size_encoders(Path())
    detector, coco = Detector(seeded.write_checkpoint(MODEL), "onnx"), seeded.dataset_names("coco")
    classes = detector.vocabulary(coco)
    photo, counter = Image.open(seeded.PHOTOS[0]), itertools.count()

    def unseen(size: tuple[int, int], count: int) -> Iterator[bytes]:
        """Each differs from all others, so that none is in the image cache."""
        files = [io.BytesIO() for _ in range(count)]
        for file in files:
            number, frame = next(counter), photo.resize(size)
            frame.paste((number % 32 * 8, number // 32 * 8, 0), (0, 0, 16, 16))
            frame.save(file, "JPEG")
        return iter([file.getvalue() for file in files])

    def threshold(image: bytes, imgsz: int) -> float:
        scores = detector.detect(image, classes, 0.01, imgsz=imgsz, max_det=10_000).scores
        return float(scores[DETECTIONS - 1 : DETECTIONS + 1].mean())

    with server("--classes", ",".join(coco)) as connect:
        connection, seen = connect(), next(unseen(photo.size, 1))
        conf, photos = threshold(seen, 640), unseen(photo.size, 150)
        detect = partial(post, connection, "/v1/detect", kind="image/jpeg", conf=conf)
        times = steady_seconds(
            {"call": lambda: detector.detect(seen, classes, conf), "request": lambda: detect(next(photos))}
        )
        report("a new 810 x 1080 JPEG; the peer is Detector.detect", times["call"], times["request"])

        lists = itertools.cycle(",".join(coco[n : n + 10]) for n in range(0, 80, 10))
        spread("a seen picture, 10 other classes", lambda: detect(seen, classes=next(lists)))

        def as_frigate(crops: Iterator[bytes], **query: Any) -> None:
            """It connects anew for each crop, and sends a form."""
            head = b'--edge\r\nContent-Disposition: form-data; name="image"; filename="image"\r\n\r\n'
            form = head + next(crops) + b"\r\n--edge--\r\n"
            post(connect(), "/v1/vision/detection", form, "multipart/form-data; boundary=edge", **query)

        for imgsz, samples in ((320, SAMPLES), (640, SAMPLES // 2)):
            crops = unseen((320, 320), samples + 4)
            ask = partial(as_frigate, crops, imgsz=imgsz, conf=threshold(next(crops), imgsz))
            spread(f"a new 320 x 320 crop, as Frigate sends it, imgsz {imgsz}", ask, samples)

        asked = [(crop, coco[n : n + 10]) for n, crop in enumerate(unseen((320, 320), CLIENTS))]

        def client(image: bytes, names: list[str]) -> Any:
            query = {"classes": ",".join(names), "imgsz": 320, "conf": 0.01, "max_det": DETECTIONS}
            return post(connect(), "/v1/detect", image, "image/jpeg", **query)["detections"]

        with ThreadPoolExecutor(CLIENTS) as pool:
            start = time.perf_counter()
            answers = list(pool.map(client, *zip(*asked, strict=True)))
            seconds = time.perf_counter() - start

    def is_right(rows: list[dict[str, Any]], image: bytes, names: list[str]) -> bool:
        found = detector.detect(image, names, 0.01, imgsz=320, max_det=DETECTIONS)
        is_alike = bool(rows) and [row["name"] for row in rows] == found.names.tolist()
        numbers = [[*row["box"], row["confidence"]] for row in rows]
        return is_alike and np.allclose(numbers, np.column_stack([found.boxes, found.scores]), atol=1e-4)

    right = sum(is_right(rows, *request) for rows, request in zip(answers, asked, strict=True))
    print(f"{CLIENTS} clients, each with its own crop and classes: {right} right, all in {duration(seconds)}")


if __name__ == "__main__":
    with workplace():
        main()
