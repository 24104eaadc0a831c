"""The review page with synthetic records of 10,000 images and 1,203 classes, in Chromium.

python -m benchmarks.review_page
"""

import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

import cv2
import numpy as np
from playwright.sync_api import Page, sync_playwright

from yoloe_cache.bundled import PICTURE
from yoloe_cache.labelling.folder import OutputFolder
from yoloe_cache.labelling.journal import Journal
from yoloe_cache.labelling.records import Detection, Record
from yoloe_cache.labelling.writers.base import Dataset
from yoloe_cache.labelling.writers.page import PageWriter
from yoloe_cache.media.sources import Source

IMAGES, CLASSES, OBJECTS_PER_IMAGE = 10_000, 1203, 20

# Each step lasts until the frame after its input has been drawn.
DRAG = """async slider => {
  const times = [];
  for (slider.value = 20; slider.value < 60; slider.stepUp()) {
    const start = performance.now();
    slider.dispatchEvent(new Event("input"));
    await new Promise(done => requestAnimationFrame(() => setTimeout(done)));
    times.push(performance.now() - start);
  }
  return times;
}"""

SCROLL = """async gallery => {
  const times = [];
  while (times.length < 40) {
    const start = performance.now();
    gallery.scrollTop += 120;
    await new Promise(done => requestAnimationFrame(() => setTimeout(done)));
    times.push(performance.now() - start);
  }
  return times;
}"""


def write_page(path: Path) -> None:
    rng, names = np.random.default_rng(0), {number: f"class {number}" for number in range(CLASSES)}
    large = np.asarray(cv2.imread(str(PICTURE)))
    for kind, pixels in (("large", large), ("thumbnails", cv2.resize(large, (320, 240)))):
        (path / "review" / kind).mkdir(parents=True)
        cv2.imwrite(str(path / f"{kind}.jpg"), pixels)
        for number in range(IMAGES):
            (path / "review" / kind / f"{number}.jpg.0.jpg").hardlink_to(path / f"{kind}.jpg")

    def detection() -> Detection:
        class_id, (x, y) = (int(rng.zipf(1.3)) - 1) % CLASSES, rng.uniform(0, 400, 2).tolist()
        return Detection(names[class_id], class_id, rng.uniform(0.1, 1), [x, y, x + 60, y + 60])

    sources = (Source(*[f"{number}.jpg"] * 3) for number in range(IMAGES))
    records = [
        Record(source, None, None, 640, 480, [detection() for _ in range(OBJECTS_PER_IMAGE)])
        for source in sources
    ]
    start = time.perf_counter()
    with Journal(path) as journal:
        PageWriter(OutputFolder(journal), Dataset(names, {"conf": 0.1})).finish(records)
    megabytes = (path / "index.html").stat().st_size / 1e6
    print(f"Writing index.html: {time.perf_counter() - start:.1f} s, {megabytes:.0f} MB")


def drag(page: Page, name: str) -> None:
    times = page.get_by_role("slider", name=name, exact=True).evaluate(DRAG)
    print(f"A step of {name!r}: median {median(times):.0f} ms, longest {max(times):.0f} ms")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as driver:
        write_page(Path(folder))
        offline = "--host-resolver-rules=MAP * ~NOTFOUND"
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=[offline])
        page = browser.new_page(offline=True)
        start = time.perf_counter()
        page.goto(Path(folder, "index.html").as_uri())
        page.locator(".cell").first.wait_for()
        print(f"Loading: {time.perf_counter() - start:.1f} s")
        times = page.locator("#gallery").evaluate(SCROLL)
        print(f"A step of scrolling: median {median(times):.0f} ms, longest {max(times):.0f} ms")
        drag(page, "Default threshold")
        page.get_by_role("button", name="class 0", exact=True).click()
        print(page.locator("#shown").text_content())
        drag(page, "class 0")


if __name__ == "__main__":
    main()
