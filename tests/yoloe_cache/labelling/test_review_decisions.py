"""Correcting on the review page, and what it remembers, in a real browser."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support.outputs import output_folder
from tests.yoloe_cache.labelling.test_labelling import detect, files_in, pictures
from tests.yoloe_cache.labelling.test_review_page import HTML, button, captions, counts, pasted, slider
from yoloe_cache.labelling.records import Detection, Record
from yoloe_cache.labelling.writers.base import Dataset
from yoloe_cache.labelling.writers.mistakes import Compared, write_mistakes
from yoloe_cache.labelling.writers.page import PageWriter
from yoloe_cache.media.frames import Frame
from yoloe_cache.media.pictures import Picture
from yoloe_cache.media.sources import Source

pytestmark = [pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium"), pytest.mark.slow]
NAMES = {0: "a", 1: "b"}
PHONE = {"width": 390, "height": 760}


def box(place):
    return [20 + 60 * place, 20, 60.5 + 60 * place, 60]


def record(name, objects, number=None):
    found = [Detection(NAMES[id_], id_, score, box(n)) for n, (id_, score) in enumerate(objects)]
    seconds = None if number is None else number / 30
    return Record(Source(name, name, name), number, seconds, 640, 480, found, digest=f"of {name}")


def write(frames, folder="out", **provenance):
    records = [one if isinstance(one, Record) else record(f"{n}.jpg", one) for n, one in enumerate(frames)]
    with output_folder(folder) as opened:
        PageWriter(opened, Dataset(NAMES, {"conf": 0.1, **provenance})).finish(records)


def saved(page, file="corrections.json"):
    """Each frame's confirmation, with its objects' former and new classes."""
    with page.expect_download() as download:
        button(page, "Save decisions").click()
    assert download.value.suggested_filename == "corrections.json"
    download.value.save_as(file)
    return {
        frame["source"]: (frame["confirmed"], [(one["was"], one["class"]) for one in frame["objects"]])
        for frame in json.loads(Path(file).read_text())["frames"]
    }


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def focused(page):
    return page.evaluate("document.activeElement.title")


def test_keys_and_clicks_judge_and_undo(opened):
    write([[(0, 0.9)], [(0, 0.8)], [(0, 0.7)], [(0, 0.6)], [(0, 0.2)]])
    page = opened()
    button(page, "a").click()
    slider(page, "a").fill("50")
    page.locator(".cell").first.focus()
    press(page, "a", "r", "2", "l", "b", "Enter")
    button(page, "Accept").last.dblclick()
    judged = ["accepted 0.900", "rejected 0.800", "b: accepted 0.700", "b: accepted 0.600"]
    assert captions(page) == [*judged, "cut: accepted 0.200"] and counts(page) == {"a": 2, "b": 2}
    assert page.locator("#saving").text_content() == "Unsaved decisions on 5 images"
    assert saved(page)["1.jpg"] == (False, [("a", None)]) and page.title() == "Detections"
    page.reload()
    press(page, "u", "Control+z")
    assert captions(page)[3:] == ["0.600", "cut: 0.200"] and page.title() == "● Detections"
    assert [saved(page)[f"{n}.jpg"][1] for n in (2, 3)] == [[("a", "b")], []]


def test_confirming_takes_just_the_boxes_in_sight(opened):
    write([[(0, 0.9), (1, 0.8), (0, 0.2)]] * 3)
    page = opened()
    page.locator("#conf").fill("50")
    button(page, "Confirm").first.dblclick()
    button(page, "a").click()
    button(page, "Images").click()
    button(page, "Confirm").first.click()  # The card hides class b, so the whole picture is shown first.
    assert page.locator("#viewer-hint").is_visible() and page.locator("#stage .box").count() == 2
    press(page, "Escape")
    button(page, "Crops").click()
    page.locator(".cell").last.click()  # It is under the threshold, and the viewer zooms in on it.
    press(page, "b", "c")
    assert page.locator("#stage .box:visible").count() == 2
    assert page.locator("#saving").text_content() == "Unsaved decisions on 1 image"
    press(page, "c", "Escape")
    both = True, [("a", "a"), ("b", "b")]
    for conf, expected in (("10", {"a": 4, "b": 3}), ("100", {"a": 2, "b": 2})):
        page.locator("#conf").fill(conf)
        assert counts(page) == expected and saved(page) == {"0.jpg": both, "2.jpg": both}


def test_a_later_runs_page_keeps_the_work_and_another_folders_has_none(opened):
    frames = [[(0, 0.9 - n / 1000), (1, 0.5)] for n in range(300)]
    write(frames), write(frames, "other")
    page = opened()
    button(page, "a").click()
    slider(page, "b").fill("70")
    page.locator(".cell").first.focus()
    press(page, "r", "a", "PageDown", "PageDown", "PageDown", "Enter")
    title = page.locator("#viewer-title").text_content()
    page = opened("other/index.html")
    assert counts(page) == {"a": 300, "b": 300} and button(page, "Save decisions").is_disabled()
    renamed = record("0.jpg", frames[0])._replace(source=Source(*["new.jpg"] * 3))
    write([renamed, [], *frames[2:]], conf=0.2)
    page.go_back()
    assert page.locator("#viewer-title").text_content().split()[0] == title.split()[0]
    press(page, "Escape")
    assert focused(page) == title.split()[0]
    assert pasted(page) == ["--conf", "0.2", "--class-conf", "b=0.7"]
    assert saved(page) == {"new.jpg": (False, [("a", None)]), "1.jpg": (False, [("a", "a")])}


def test_a_changed_photo_has_no_decisions_and_tabs_share_theirs(opened):
    write([[(0, 0.9)]] * 2)
    page = opened()
    other = page.context.new_page()
    other.goto(page.url)
    button(other, "Confirm").first.click()
    button(page, "Confirmed").wait_for()
    button(page, "Confirm").click()
    write([record("0.jpg", [(0, 0.9)])._replace(digest="new"), [(0, 0.9)]])
    page.reload()
    assert list(saved(page)) == ["1.jpg"]


def test_detect_reads_the_saved_file_and_later_decisions_add_to_it(opened):
    pictures("in/a.jpg")
    run = "in", *HTML, "--format=csv", "--resume"
    detect(*run, classes="red circle,yellow circle")
    page = opened()
    button(page, "yellow circle").click()
    page.locator(".cell").first.focus()
    press(page, "1")
    after = {"red circle": 2, "yellow circle": 1}
    assert counts(page) == after
    saved(page, "out/corrections.json")
    detect(*run, classes="red circle,yellow circle")
    page.reload()
    assert counts(page) == after and button(page, "Save decisions").is_disabled()
    button(page, "yellow circle").click()
    page.locator(".cell").first.focus()
    press(page, "r")
    saved(page, "out/corrections (1).json")
    detect(*run, classes="red circle,yellow circle")
    table = Path("out/detections.csv").read_text()
    assert (table.count("red circle"), table.count("yellow circle")) == (2, 0)


def test_a_browser_that_cannot_remember_says_so_and_still_saves(opened):
    write([[(0, 0.9)]])
    page = opened()
    page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error('full') } }")
    button(page, "Confirm").click()
    assert page.locator("#storage-note").is_visible() and saved(page) == {"0.jpg": (True, [("a", "a")])}


def test_the_suggested_crops_are_sure_and_doubtful_ones_and_stay_put(opened):
    write([[(0, (n + 10.5) / 100)] for n in range(89)])
    page = opened()
    button(page, "Teach most").click()
    assert [round(float(one[3:]), 1) for one in captions(page)[:3]] == [1, 0.2, 0.3]
    first = page.locator(".cell").first.get_attribute("title")
    press(page, "ArrowRight", "a", "r")
    page.reload()
    assert page.locator("#shown").text_content() == "2 of 30 judged"
    button(page, "Teach most").click()
    assert page.locator("#shown").text_content() == "0 of 30 judged" and not page.get_by_title(first).count()


def test_closing_the_viewer_keeps_the_thresholds_and_the_place(opened):
    write([[(0, 0.9), (1, 0.8)]] * 200, class_conf={"b": 0.3})
    page = opened()
    page.locator("#conf").fill("50")
    page.locator(".cell").first.click()
    press(page, *["ArrowRight"] * 40)
    close = button(page, "Close (Esc)").bounding_box()
    page.evaluate("addEventListener('click', ({ target }) => window.last = target.textContent)")
    page.mouse.dblclick(close["x"] + 5, close["y"] + 9)
    assert page.evaluate("last") == "Close (Esc)" and focused(page) == "40.jpg"
    press(page, "PageDown", "PageDown", "PageDown", "Enter")
    page.go_back()
    assert page.locator("#viewer").is_hidden() and int(focused(page).split(".")[0]) >= 55
    slider(page, "a").fill("70")
    for name in "ab":
        button(page, f"Use the default threshold for {name}").click()
    assert pasted(page) == ["--conf", "0.5", "--class-conf", "b=0.5"]
    button(page, "Reset").click()
    press(page, "u")
    assert pasted(page) == ["--conf", "0.5", "--class-conf", "b=0.5"]
    button(page, "Copy flags").click()
    assert button(page, "Copied").is_visible()


def test_a_phone_has_the_slider_by_its_bar_and_pinches(opened):
    write([[(0, 0.2 + n / 200)] for n in range(100)])
    page = opened()
    page.set_viewport_size(PHONE)
    button(page, "a").click()
    slider(page, "This class's threshold").fill("40")
    for part in (page.locator(".first-dropped"), slider(page, "This class's threshold")):
        assert 0 < part.bounding_box()["y"] < PHONE["height"] - 20
    page.locator(".first-dropped").click()
    assert page.locator("#viewer-object").text_content().startswith("a: 0.40")
    width = float(page.locator("#stage svg").get_attribute("viewBox").split()[2])
    touch = page.context.new_cdp_session(page)
    for kind, reach in (("touchStart", 40), ("touchMove", 60), ("touchMove", 80)):
        points = [{"x": 195 + side * reach, "y": 330} for side in (-1, 1)]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    page.wait_for_function(
        f"() => document.querySelector('#stage svg').viewBox.baseVal.width < {width * 0.55}"
    )


def test_whatever_a_videos_slider_counts_has_a_crop(opened):
    scores = {3: 0.3, 4: 0.2, 7: 0.8, 8: 0.8}
    write([record("a.mp4", [(0, scores[n])] if n in scores else [], n) for n in range(29)])
    page = opened()
    button(page, "a").click()
    assert counts(page)["a"] == 4 and captions(page) == ["0.800", "0.300"]


def test_an_evaluations_mistakes_are_marked_and_follow_the_sliders(opened):
    right, wrong, missed = record("", [(0, 0.9), (0, 0.3), (1, 1)]).detections
    picture = Picture(np.zeros((480, 640, 3), np.uint8))
    frames = [Frame(Source(name, name, name), picture) for name in ("gone.jpg", "0.jpg", "1.jpg")]
    write_mistakes(Path("out"), NAMES, [Compared(frames[0], [], [], [])], {})
    compared = [Compared(frames[1], [right], [wrong], [missed]), Compared(frames[2], [right], [], [])]
    page = opened(write_mistakes(Path("out"), NAMES, compared, {"conf": 0.1}))
    assert len(files_in("out/review/large")) == 2 and not button(page, "Save decisions").count()
    button(page, "With mistakes 1").click()
    assert page.locator(".label").first.text_content() == "a wrong 0.300"  # A mistake gets its place first.
    page.locator(".card").click()
    assert set(page.locator("#stage .label").all_text_contents()) == {"a 0.900", "a wrong 0.300", "b missed"}
    page.keyboard.press("Escape")
    assert page.locator(".class .count").all_text_contents() == ["3 found", "0 found"]
    button(page, "Wrong").click()
    assert captions(page) == ["a: wrong 0.300"]
    page.locator("#conf").fill("95")
    assert captions(page) == []
    button(page, "Missed").click()
    assert captions(page) == ["a: missed 0.900", "a: missed 0.900", "b: missed"]


def test_an_evaluation_leaves_a_labelled_folders_page_alone():
    pictures("a.jpg")
    detect("a.jpg", *HTML)
    with pytest.raises(ValueError, match="holds labels"):
        write_mistakes(Path("out"), NAMES, [], {})
