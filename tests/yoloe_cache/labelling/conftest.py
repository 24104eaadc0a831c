"""A real browser that can't reach the network."""

import shutil
from pathlib import Path

import pytest

LOCAL_SCHEMES = "file:", "data:", "blob:"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=[offline])


@pytest.fixture
def opened(browser):
    context, faults = browser.new_context(offline=True), []
    page = context.new_page()
    page.set_default_timeout(15_000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url.startswith(LOCAL_SCHEMES) or faults.append(request))

    def open_page(file="out/index.html"):
        page.goto(Path(file).absolute().as_uri())
        return page

    yield open_page
    context.close()
    assert not faults
