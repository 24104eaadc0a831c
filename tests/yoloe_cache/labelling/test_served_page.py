"""Labelling in a real browser, against a real `yoloe-cache serve` with the toy model."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.serving import serving
from tests.yoloe_cache.labelling.test_labelling import detect
from tests.yoloe_cache.labelling.test_review_page import button, captions, slider

pytestmark = [pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium"), pytest.mark.slow]
ODD = "<img src=x onerror=document.title=1> #?%41"
PICTURES = 6
SERVE = "in", "--save-dir=out", "--model=shapes"


@pytest.fixture
def server():
    """It serves pictures that each have a red circle on the left and a blue square on the right."""
    Path("in").mkdir()
    for number in range(PICTURES):
        pixels = np.full((480, 640, 3), 120 + 5 * number, np.uint8)
        cv2.circle(pixels, (160, 200 + 10 * number), 50, (30, 30, 220), cv2.FILLED)
        cv2.rectangle(pixels, (400, 200), (500, 300), (220, 60, 30), cv2.FILLED)
        cv2.imwrite(f"in/{number}{ODD if number == 1 else ''}.jpg", pixels)
    with serving(*SERVE) as served:
        yield served


@pytest.fixture
def restart(server):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(serving(*SERVE, f"--port={server.http.base_url.port}"))


@pytest.fixture
def new_tab(browser, server):
    contexts, faults, address = [], [], str(server.http.base_url)

    def open_tab(**options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda sent: sent.url.startswith(address) or faults.append(sent))
        page.goto(address)
        return page

    expect.set_options(timeout=20_000)
    yield open_tab
    for context in contexts:
        context.close()
    assert not faults


def add_class(page, name):
    page.get_by_label("New class").fill(name)
    page.keyboard.press("Enter")
    expect(slider(page, name)).to_be_visible()


def on_screen(page, x, y):
    moved = "(svg, [x, y]) => new DOMPoint(x, y).matrixTransform(svg.getScreenCTM()).toJSON()"
    point = page.locator("#stage svg").evaluate(moved, [x, y])
    return point["x"], point["y"]


def drag(page, start, end):
    page.mouse.move(*on_screen(page, *start))
    page.mouse.down()
    page.mouse.move(*on_screen(page, *end), steps=3)
    page.mouse.up()


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def boxes(page, state):
    return page.locator(f"#stage .box[data-state={state}] .outline")


def saved_boxes(page):
    """A person's boxes from left to right, to the nearest ten pixels, once the server has them."""
    expect(page.locator("#saving")).to_have_text("Saved")
    sides = """[...document.querySelectorAll("#stage [data-state=accepted] .outline")]
        .map(rect => rect.getBBox()).map(({ x, y, width, height }) => [x, y, x + width, y + height])"""
    return sorted(np.round(page.evaluate(sides), -1).tolist())


def test_the_whole_job(server, restart, new_tab):
    page = new_tab()
    expect(page.locator(".card .name").nth(1)).to_have_text(f"1{ODD}.jpg")
    expect(page.locator("#search")).to_be_focused()
    add_class(page, "red circle")
    expect(page.locator("#gallery .box")).to_have_count(PICTURES)
    slider(page, "red circle").press("End")
    expect(page.locator("#gallery .box")).to_have_count(0)
    slider(page, "red circle").fill("33")
    expect(page.locator(".class output")).to_have_text("0.25")
    expect(page.locator("#gallery .box")).to_have_count(PICTURES)

    # Draw, resize and move a box of a class that the model doesn't know, and undo and redo that.
    add_class(page, ODD)
    page.locator(".card").first.click()
    held = []
    page.route("**/edits", lambda route: held.append(route), times=1)
    drag(page, (380, 180), (460, 260))
    expect(page.locator("#saving")).to_have_text("Saving…")
    while not held:
        page.wait_for_timeout(10)
    held[0].continue_()
    page.mouse.click(*on_screen(page, 420, 220))
    drag(page, (460, 260), (480, 280))
    drag(page, (430, 230), (450, 250))
    assert saved_boxes(page) == [[400, 200, 500, 300]]
    press(page, "Control+z")
    assert saved_boxes(page) == [[380, 180, 480, 280]]
    button(page, "Redo").click()
    assert saved_boxes(page) == [[400, 200, 500, 300]]

    # Reject, accept, relabel, and finish.
    page.mouse.click(*on_screen(page, 160, 200))
    button(page, "Reject").click()
    expect(page.locator("#stage .label", has_text="red circle")).to_have_count(0)
    page.mouse.click(*on_screen(page, 160, 200))
    expect(page.locator("#viewer-object")).to_have_text("red circle: rejected")
    press(page, "a")
    assert len(saved_boxes(page)) == 2
    page.mouse.click(*on_screen(page, 160, 200))
    press(page, "2")
    expect(page.locator("#stage .label[data-state=accepted]")).to_have_text([ODD, ODD])
    press(page, "u")
    expect(page.locator("#stage .label[data-state=accepted]", has_text="red circle")).to_have_count(1)
    press(page, "f")
    expect(page.locator("#viewer-title")).to_have_text(f"1{ODD}.jpg (2 of {PICTURES})")
    expect(page.locator("#stage .label[data-state=suggested]", has_text=ODD)).to_have_count(
        1
    )  # It was taught.

    # The keyboard alone makes a box and deletes it, and a second tab follows.
    other = new_tab()
    press(page, "n", "Shift+ArrowUp", "Alt+ArrowRight", "Enter")
    ((left, top, right, bottom),) = saved_boxes(page)
    assert left == 270 and top < 240 - 48 < bottom and right > 320 + 48
    expect(other.locator(".card .verdict").nth(1)).to_have_text("1 yours")
    page.reload()
    expect(boxes(page, "accepted")).to_have_count(1)
    page.mouse.click(*on_screen(page, 320, 240))
    press(page, "Delete")
    expect(other.locator("#gallery [data-state=accepted].box")).to_have_count(2)
    other.close()

    # What teaches most stays in its place while it is judged.
    button(page, "Close").click()
    button(page, "Teach most").click()
    page.locator(".crop").first.focus()
    offered = page.locator(".crop svg").evaluate_all("all => all.map(svg => svg.getAttribute('viewBox'))")
    press(page, "a")
    expect(page.locator(".crop").first).to_have_attribute("data-state", "accepted")
    press(page, "u")
    expect(page.locator(".crop").first).to_have_attribute("data-state", "suggested")
    assert (
        page.locator(".crop svg").evaluate_all("all => all.map(svg => svg.getAttribute('viewBox'))")
        == offered
    )

    # A renamed class keeps its boxes, and a refusal stays in the form.
    button(page, f"Edit {ODD}").click()
    page.get_by_label("Name").fill("red circle")
    button(page, "Save").click()
    expect(page.locator("#class-form .error")).to_contain_text("red circle")
    page.get_by_label("Name").fill("tile")
    page.get_by_label("Prompts").fill("blue square\nsquare")
    button(page, "Save").click()
    expect(page.locator("#class-dialog")).to_be_hidden()
    add_class(page, "green triangle")
    button(page, "Edit green triangle").click()
    button(page, "Remove class").click()
    expect(page.locator(".class .chip")).to_have_text(["red circle", "tile"])
    assert "onerror" not in page.title() and not page.locator("img").count()

    # The page says that the server has gone, and carries on when it is back.
    button(page, "Finished").click()
    page.locator(".card").click()
    kept = saved_boxes(page)
    server.kill()
    expect(page.locator("#gone")).to_be_visible()
    drag(page, (20, 20), (90, 90))
    expect(page.locator("#saving")).to_have_text("Not saved")
    expect(boxes(page, "accepted")).to_have_count(2)
    restart()
    expect(page.locator("#gone")).to_be_hidden()
    button(page, "Reopen").click()
    page.wait_for_timeout(500)  # Until then, a click in the same place is half of a double click.
    button(page, "Finish").click()
    assert saved_boxes(page) == kept and captions(page) == ["0.jpg"]

    button(page, "Export").click()
    page.get_by_label("coco").check()
    page.get_by_label("Only the 1 finished").check()
    button(page, "Export labels").click()
    expect(page.locator("#export-status")).to_contain_text("Last export")
    coco = json.loads(Path("out/coco.json").read_text())
    names = {category["id"]: category["name"] for category in coco["categories"]}
    exported = {names[row["category_id"]]: np.round(row["bbox"], -1).tolist() for row in coco["annotations"]}
    assert exported == {"red circle": [110, 150, 100, 100], "tile": [400, 200, 100, 100]}
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the taught classes").click()
    download.value.save_as("classes.npz")
    (line,), _ = detect("in/5.jpg", "--embeddings=classes.npz", classes=None)
    assert sorted(found["name"] for found in line["detections"]) == ["red circle", "tile"]


def test_on_a_phone_one_finger_draws_and_two_zoom(new_tab):
    page = new_tab(viewport={"width": 390, "height": 760}, has_touch=True, is_mobile=True)
    add_class(page, "red circle")
    page.locator(".card").first.tap()
    expect(boxes(page, "suggested")).to_have_count(1)
    screen = page.context.new_cdp_session(page)

    def swipe(*steps):
        points = [[dict(zip("xy", on_screen(page, *at), strict=True)) for at in step] for step in steps]
        for kind, touches in zip(("touchStart", "touchMove", "touchEnd"), (*points, []), strict=True):
            screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": touches})

    swipe([(300, 350)], [(420, 440)])
    assert saved_boxes(page) == [[300, 350, 420, 440]]
    page.touchscreen.tap(*on_screen(page, 160, 200))
    button(page, "Accept").tap()
    assert len(saved_boxes(page)) == 2
    swipe([(280, 240), (360, 240)], [(240, 240), (400, 240)])
    expect(page.locator("#stage svg")).not_to_have_attribute("viewBox", "0 0 640 480")
    button(page, "Finish").tap()  # A part was out of sight, so the whole is shown first.
    expect(page.locator("#stage svg")).to_have_attribute("viewBox", "0 0 640 480")
    assert len(saved_boxes(page)) == 2 and page.locator("#subtitle").text_content().startswith(
        "0 of 6 finished"
    )

    button(page, "Next").tap()
    expect(boxes(page, "suggested")).not_to_have_count(0)
    button(page, "Finish with mine").tap()
    expect(page.locator("#viewer-title")).to_contain_text("2.jpg")
    button(page, "Previous").tap()
    assert saved_boxes(page) == [] and page.locator("#viewer-object").text_content() == "✓ Finished"
