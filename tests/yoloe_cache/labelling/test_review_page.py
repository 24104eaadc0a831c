"""The page that `detect` and `evaluate` write, in a real browser that can't reach the network."""

import json
import os
import shutil
import subprocess
from collections import Counter
from itertools import combinations
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests.support.outputs import output_folder
from tests.support.videos import write_video
from tests.yoloe_cache.labelling.test_labelling import detect, files_in, pictures
from training.shapes import NAMES, draw_scene
from yoloe_cache.bundled import PICTURE
from yoloe_cache.labelling.records import Detection, Record
from yoloe_cache.labelling.writers import page as page_module
from yoloe_cache.labelling.writers.base import Dataset
from yoloe_cache.labelling.writers.mistakes import Compared, write_mistakes
from yoloe_cache.media.frames import Frame
from yoloe_cache.media.pictures import Picture
from yoloe_cache.media.sources import Source

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
HTML = "--save-dir=out", "--format=html"


def write_page(names, frames, corrected=(), size=(64, 48), **provenance):
    """A page without pictures, from each frame's class ids and scores."""
    records = [
        Record(Source(*[f"{n}.jpg"] * 3), None, None, *size, [detection(names, *one) for one in frame])
        for n, frame in enumerate(frames)
    ]
    records = [one._replace(is_corrected=n in corrected) for n, one in enumerate(records)]
    with output_folder() as folder:
        page_module.PageWriter(folder, Dataset(names, provenance)).finish(records)


def detection(names, class_id, score, box=(8, 8, 24, 24)):
    return Detection(names[class_id], class_id, float(np.float32(score)), list(box))


def button(page, name):
    return page.get_by_role("button", name=name, exact=True).first


def slider(page, name):
    return page.get_by_role("slider", name=name, exact=True)


def captions(page, cells=".cell"):
    return page.locator(f"{cells} .name").all_text_contents()


def verdicts(page):
    return page.locator(".cell .verdict").all_text_contents()


def counts(page):
    names, shares = (page.locator(f".class .{part}").all_text_contents() for part in ("chip", "count"))
    return Counter({name: int(share.split()[0]) for name, share in zip(names, shares, strict=True)})


def pasted(page):
    """The flags, as a shell hands them on."""
    command = f"printf '%s\\0' {page.locator('#flags').input_value()}"
    return subprocess.check_output(["sh", "-c", command], text=True).split("\0")[:-1]


def found(lines):
    return Counter(one["name"] for line in lines for one in line["detections"])


def viewed_width(page):
    """Of the topmost picture in the viewer, in its own pixels."""
    return page.locator("#stage image").last.evaluate(
        "async one => { const i = new Image(); i.src = one.href.baseVal; await i.decode(); return i.width }"
    )


@pytest.mark.slow
def test_it_filters_and_shows_names_as_text(opened):
    odd = "<img src=x onerror=document.title=1> #?%41\\"
    label = "</script><!--<b>it's $HOME `id` {{ 1 }}=人"
    pictures(f"in/{odd}.jpg")
    cv2.imwrite("in/left.jpg", cv2.imread(str(PICTURE))[:, :240])
    cv2.imwrite("in/blank.jpg", np.zeros((64, 64, 3), np.uint8))
    Path("labels.json").write_text(json.dumps({label: "red circle", "sun": "yellow circle"}))
    detect("in", "--classes-file=labels.json", *HTML, classes=None)
    page = opened()

    def visible():
        return captions(page), page.locator("#gallery .box").count()

    assert visible() == ([f"{odd}.jpg", "blank.jpg", "left.jpg"], 4)
    assert counts(page) == {label: 2, "sun": 2}
    button(page, "sun").click()
    button(page, "Pictures").click()
    assert visible() == ([f"{odd}.jpg"], 2)
    page.locator(".cell").click()
    assert viewed_width(page) == 640
    page.keyboard.press("Escape")
    page.locator("#filter").click()
    button(page, "Nothing found").click()
    assert visible() == (["blank.jpg"], 0)
    slider(page, label).fill("100")
    assert visible() == (["blank.jpg", "left.jpg"], 0)
    assert pasted(page) == ["--conf", "0.25", "--class-conf", f"{label}=1"]
    assert page.title().startswith("Detections") and not page.locator("img, b").count()
    assert "yoloe-cache serve" in page.locator("aside").inner_text()


@pytest.mark.slow
def test_the_flags_give_what_the_sliders_show(opened):
    rng, names = np.random.default_rng(6), NAMES[:4]
    Path("in").mkdir()
    for number in range(12):
        cv2.imwrite(f"in/{number}.jpg", draw_scene(rng, NAMES, 640, 480).image)
    Path("labels.json").write_text(json.dumps(names))
    run = "in", "--classes-file=labels.json"
    before = found(detect(*run, "--conf=0.005", f"--class-conf={names[0]}=0.02", *HTML, classes=None)[0])
    page = opened()
    assert counts(page) == before
    assert pasted(page) == ["--conf", "0.005", "--class-conf", f"{names[0]}=0.02"]
    page.locator("#conf").fill("90")
    slider(page, names[1]).fill("97")
    slider(page, names[2]).fill("30")
    after = found(detect(*run, *pasted(page), classes=None)[0])
    assert counts(page) == after and 0 < after.total() < before.total()


@pytest.mark.slow
@pytest.mark.parametrize("percent", [29, 30, 50, 57])  # float32 rounds these down, up or not at all.
def test_a_score_must_exceed_its_threshold(opened, percent):
    at = np.float32(percent / 100)
    write_page({7: "a"}, [[(7, np.nextafter(at, np.float32(to)))] for to in (0, 1, at)], conf=0.1)
    page = opened()
    button(page, "a").click()
    slider(page, "a").fill(str(percent))
    assert counts(page) == {"a": 1} and slider(page, "a").input_value() == str(percent)
    assert verdicts(page) == [f"0.{percent}1", f"0.{percent}0", f"0.{percent}0"]
    assert captions(page)[1] == "The cut" and page.locator(".cell[data-state=dropped]").count() == 2


@pytest.mark.slow
def test_a_persons_labels_are_marked_and_no_threshold_hides_them(opened):
    write_page({0: "a"}, [[(0, 1)], [(0, 1)], []], corrected={1, 2}, conf=0.1)
    page = opened()
    slider(page, "a").fill("100")
    assert counts(page) == {"a": 1} and page.locator("#gallery .label").all_text_contents() == ["a"]
    assert page.locator("#subtitle").text_content() == "Model-labelled, with a person's corrections"
    button(page, "Finished").click()
    assert captions(page) == captions(page, "[data-state=finished]") == ["1.jpg", "2.jpg"]
    button(page, "a").click()
    button(page, "Crops").click()
    assert verdicts(page) == ["accepted", "1.000"]


@pytest.mark.slow
def test_sliders_stop_at_what_the_run_kept(opened):
    write_page({0: "a", 1: "b"}, [[(0, 0.1251), (1, 0.9)]], conf=0.125, class_conf={"b": 0.5})
    page = opened()
    for one in page.get_by_role("slider").all():
        one.press("Home")
    assert pasted(page) == ["--conf", "0.125", "--class-conf", "b=0.5", "--class-conf", "a=0.125"]
    assert counts(page) == {"a": 1, "b": 1}
    slider(page, "a").press("ArrowRight")
    assert pasted(page)[-1] == "a=0.13" and counts(page)["a"] == 0
    button(page, "Reset").click()
    assert pasted(page) == ["--conf", "0.125", "--class-conf", "b=0.5"]


@pytest.mark.slow
def test_keys_and_mouse_zoom_into_a_small_object_at_full_resolution(opened):
    Path("in").mkdir()
    wide = np.full((320, 1920, 3), 128, np.uint8)
    cv2.imwrite("in/b.png", wide)
    cv2.circle(wide, (900, 160), 24, (30, 30, 220), cv2.FILLED)
    cv2.imwrite("in/a.png", wide)
    detect("in", "--tile=320", *HTML, classes="red circle")
    page = opened()

    def view():
        return [float(number) for number in page.locator("#stage svg").get_attribute("viewBox").split()]

    button(page, "red circle").press("Enter")
    page.locator(".cell").first.press("Enter")
    x, y, width, height = view()
    assert (x + width / 2, y + height / 2, width) == pytest.approx((900, 160, 200), rel=0.1)
    assert viewed_width(page) == 1920
    page.keyboard.press("+")
    page.keyboard.press("Shift+ArrowDown")
    assert view()[2] == pytest.approx(width / 1.5) and view()[1] > y + height / 6 + 1
    page.keyboard.press("0")
    assert view() == [0, 0, 1920, 320]
    page.locator("#stage").dispatch_event("wheel", {"deltaY": -300})
    left, _, width, _ = view()
    page.mouse.move(600, 300), page.mouse.down(), page.mouse.move(500, 300), page.mouse.up()
    on_screen = page.locator("#stage svg").bounding_box()["width"]
    assert width == 960 and view()[0] - left == pytest.approx(100 * 960 / on_screen, rel=0.01)
    page.keyboard.press("Escape")
    page.locator("#filter").press("Enter")
    page.locator(".cell").first.press("Enter")
    page.keyboard.press("ArrowRight")
    assert page.locator("#viewer-title").text_content() == "b.png (2 of 2)" and viewed_width(page) == 960


@pytest.mark.slow
def test_the_folder_can_move_and_the_page_alone_keeps_the_thumbnails_that_fit(opened, monkeypatch):
    pictures("in/a.jpg", os.fsdecode(b"in/b\xe9.jpg"))
    detect("in", "--save-dir=first", "--format=html")
    size = Path("first/review/thumbnails/a.jpg.0.jpg").stat().st_size
    monkeypatch.setattr(page_module, "MAX_EMBEDDED_BYTES", 2 * size)
    detect("in", *HTML)
    Path("out").rename("moved")
    page = opened("moved/index.html")
    page.locator(".cell").last.click()
    assert viewed_width(page) == 640 and page.locator("#missing-note").is_hidden()
    page = opened(shutil.copy("moved/index.html", "mailed.html"))
    page.locator("#missing-note").wait_for()
    assert [cell.locator("image").count() for cell in page.locator(".cell").all()] == [1, 0]
    page.locator(".cell").first.click()
    page.locator("#stage image").nth(1).wait_for(state="detached")
    assert viewed_width(page) == 320 and page.locator("#stage .box").count() == 3


@pytest.mark.slow
def test_a_video_shows_a_frame_a_second_and_counts_them_all(opened):
    write_video("a.avi", 40)
    fps = cv2.VideoCapture("a.avi").get(cv2.CAP_PROP_FPS)
    lines, _ = detect("a.avi", "--stride=7", *HTML)
    seconds = sorted({int(line["frame"] / fps) for line in lines})
    page = opened()
    assert captions(page) == [f"a.avi at 0:{second:02}" for second in seconds]
    assert 1 < len(seconds) == len(files_in("out/review/large")) < len(lines)
    assert counts(page) == found(lines)


@pytest.mark.slow
def test_only_what_is_in_view_is_rendered(opened):
    names = {number: f"class {number}" for number in range(1203)}
    write_page(names, [[(0, 0.2 + n / 12_500), (n % 1203, 0.15)] for n in range(10_000)], conf=0.1)
    page = opened()
    page.locator("#gallery").evaluate("grid => grid.scrollTop = grid.scrollHeight")
    page.get_by_title("9999.jpg").wait_for()
    button(page, "class 0").click()
    slider(page, "class 0").fill("60")
    assert page.locator("#shown").text_content() == "4,999 of 10,009 crops are above 0.6"
    assert 0 < page.locator(".first-dropped").bounding_box()["y"] < page.viewport_size["height"]
    assert page.locator("*").count() < 1500
    page.get_by_label("Find a class").fill("1202")
    assert counts(page) == {"class 1202": 8}


@pytest.mark.slow
def test_a_class_files_thresholds_reach_the_sliders_and_the_provenance(opened):
    pictures("a.jpg")
    Path("labels.yaml").write_text("red circle: {conf: 0.5}\nyellow circle: {conf: 0.2}\nblue square:")
    job = "a.jpg", "--classes-file=labels.yaml", "--conf=0.1", "--class-conf=yellow circle=0.3"
    detect(*job, "--save-dir=out", "--format=html", "--format=coco", classes=None)
    own = {"red circle": 0.5, "yellow circle": 0.3}
    assert json.loads(Path("out/coco.json").read_text())["info"]["class_conf"] == own
    page = opened()
    assert sorted(one for one in pasted(page) if "=" in one) == ["red circle=0.5", "yellow circle=0.3"]


def rectangles(page, selector):
    """Left, top, right and bottom on the screen."""
    sides = "all => all.map(e => e.getBoundingClientRect()).map(r => [r.left, r.top, r.right, r.bottom])"
    return np.array(page.locator(selector).evaluate_all(sides))


def do_overlap(first, second):
    """By more than a box's line."""
    return (np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2]) > 2).all()


@pytest.mark.slow
def test_labels_in_a_crowd_hide_nothing_and_a_zoom_shows_more(opened):
    crowd = [(0, 0.9 - n / 100, [260 + 12 * n, 230, 270 + 12 * n, 245]) for n in range(10)]
    write_page({0: "person"}, [[*crowd, (0, 0.5, [560, 2, 640, 90])]], size=(640, 480), conf=0.1)
    page = opened()
    page.locator(".card").click()
    labels, boxes, (whole,) = (
        rectangles(page, f"#stage {part}") for part in (".label rect", ".outline", "svg")
    )
    assert 2 < len(labels) < 11 and not any(do_overlap(*pair) for pair in combinations(labels, 2))
    assert not any(do_overlap(label, small) for label in labels for small in boxes[1:])
    assert (labels[:, :2] > whole[:2] - 1).all() and (labels[:, 2:] < whole[2:] + 1).all()
    for _ in range(4):
        page.keyboard.press("+")
    assert page.locator("#stage .label").count() == 10


@pytest.mark.slow
def test_a_tiny_objects_crop_shows_its_surroundings_and_stays_in_the_picture(opened):
    write_page({0: "kite"}, [[(0, 0.9, [300, 200, 306, 204]), (0, 0.8, [630, 0, 640, 8])]], size=(640, 480))
    page = opened()
    button(page, "kite").click()
    views = [crop.get_attribute("viewBox") for crop in page.locator(".crop svg").all()]
    assert views == ["271 170 64 64", "576 0 64 64"]


@pytest.mark.slow
def test_a_class_with_only_weak_scores_has_a_finer_slider_and_an_empty_one_is_dimmed(opened):
    names = {0: "absent", 1: "cell", 2: "bus"}
    write_page(names, [[(1, 0.0035), (1, 0.0075), (2, 0.6)]], conf=0.002)
    page = opened()
    slider(page, "cell").fill("5")
    slider(page, "bus").fill("5")
    assert pasted(page)[2:] == ["--class-conf", "cell=0.005", "--class-conf", "bus=0.05"]
    assert counts(page)["cell"] == 1 and page.locator(".empty .chip").all_text_contents() == ["absent"]
    write_page(names, [[(1, 0.0035)]], conf=0.002)
    opened().locator("#conf").press("ArrowRight")
    assert pasted(page)[:2] == ["--conf", "0.003"]


@pytest.mark.slow
def test_a_long_name_leaves_room_for_the_verdict(opened):
    names = {0: "a left-handed baseball glove of brown leather"}
    frame = Frame(Source(*["a.jpg"] * 3), Picture(np.zeros((48, 64, 3), np.uint8)))
    page = opened(
        write_mistakes(Path("out"), names, [Compared(frame, [], [detection(names, 0, 0.5)], [])], {})
    )
    button(page, "Wrong").click()
    assert verdicts(page) == ["wrong 0.500"]
    assert page.locator(".caption").evaluate("caption => caption.scrollWidth <= caption.clientWidth")


@pytest.mark.slow
def test_closing_the_viewer_keeps_the_thresholds_and_the_place(opened):
    write_page({0: "a", 1: "b"}, [[(0, 0.9), (1, 0.8)]] * 200, conf=0.1, class_conf={"b": 0.3})
    page = opened()
    page.locator("#conf").fill("50")
    page.locator(".cell").first.click()
    for _ in range(40):
        page.keyboard.press("ArrowRight")
    button(page, "Close").dblclick()
    assert page.evaluate("document.activeElement.title") == "40.jpg"
    page.keyboard.press("Enter")
    page.go_back()
    assert page.locator("#viewer").is_hidden() and page.get_by_title("40.jpg").is_visible()
    button(page, "Use the default threshold for b").click()
    assert pasted(page) == ["--conf", "0.5", "--class-conf", "b=0.5"]
    button(page, "Copy flags").click()
    assert button(page, "Copied").is_visible()


@pytest.mark.slow
def test_a_phone_shows_the_slider_with_its_cut_and_pinches(opened):
    write_page({0: "a"}, [[(0, 0.2 + n / 200)] for n in range(100)], size=(640, 480))
    page = opened()
    page.set_viewport_size({"width": 390, "height": 760})
    button(page, "a").click()
    slider(page, "a").fill("40")
    for part in (page.locator(".first-dropped"), slider(page, "a")):
        assert 0 < part.bounding_box()["y"] < 740
    page.locator(".first-dropped").click()
    assert page.locator("#viewer-object").text_content().startswith("a: 0.40")
    width = float(page.locator("#stage svg").get_attribute("viewBox").split()[2])
    touch = page.context.new_cdp_session(page)
    for kind, reach in (("touchStart", 40), ("touchMove", 60), ("touchMove", 80)):
        points = [{"x": 195 + side * reach, "y": 230} for side in (-1, 1)]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    page.wait_for_function(
        f"() => document.querySelector('#stage svg').viewBox.baseVal.width < {width * 0.55}"
    )


@pytest.mark.slow
def test_whatever_a_videos_slider_counts_has_a_crop(opened):
    names, source = {0: "a"}, Source(*["a.mp4"] * 3)
    scores = {3: [0.3], 4: [0.2], 7: [0.8], 8: [0.8]}
    records = [
        Record(source, n, n / 30, 64, 48, [detection(names, 0, score) for score in scores.get(n, [])])
        for n in range(29)
    ]
    with output_folder() as folder:
        page_module.PageWriter(folder, Dataset(names, {})).finish(records)
    page = opened()
    button(page, "a").click()
    assert counts(page)["a"] == 4 and verdicts(page) == ["0.800", "0.300"]


@pytest.mark.slow
def test_an_evaluations_mistakes_are_marked_and_follow_the_sliders(opened):
    names, picture = {0: "a", 1: "b"}, Picture(np.zeros((480, 640, 3), np.uint8))
    right, wrong, missed = (
        detection(names, class_id, score, (left, 40, left + 80, 120))
        for class_id, score, left in [(0, 0.9, 20), (0, 0.3, 220), (1, 1, 420)]
    )
    frames = [Frame(Source(name, name, name), picture) for name in ("gone.jpg", "0.jpg", "1.jpg")]
    write_mistakes(Path("out"), names, [Compared(frames[0], [], [], [])], {})
    compared = [Compared(frames[1], [right], [wrong], [missed]), Compared(frames[2], [right], [], [])]
    page = opened(write_mistakes(Path("out"), names, compared, {"conf": 0.1}))
    assert len(files_in("out/review/large")) == 2 and verdicts(page) == ["1 wrong · 1 missed", "No mistakes"]
    tallies = page.locator(".class .count")
    assert tallies.all_text_contents() == ["2 right · 1 wrong · 0 missed", "0 right · 0 wrong · 1 missed"]
    button(page, "With mistakes").click()
    page.locator(".card").click()
    assert set(page.locator("#stage .label").all_text_contents()) == {"a 0.90", "a wrong 0.30", "b missed"}
    page.keyboard.press("Escape")
    button(page, "Wrong").click()
    assert (captions(page), verdicts(page)) == (["a"], ["wrong 0.300"])
    page.locator("#conf").fill("95")
    assert captions(page) == [] and tallies.first.text_content() == "0 right · 0 wrong · 2 missed"
    button(page, "Missed").click()
    assert verdicts(page) == ["missed 0.900", "missed 0.900", "missed"]


def test_an_evaluation_leaves_a_labelled_folders_page_alone():
    pictures("a.jpg")
    detect("a.jpg", *HTML)
    with pytest.raises(ValueError, match="holds labels"):
        write_mistakes(Path("out"), {0: "a"}, [], {})
