"""Fixtures that open pages in a real browser, and checks that every page must pass."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

BROWSER = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
DESKTOP, PHONE = 1200, 360
NASTY = "</script><b>bold</b><img src=x onerror=alert(1)>&amp; $x^$"


@pytest.fixture(scope="module")
def browser():
    if BROWSER is None:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def visit(browser):
    """Open a file, and afterwards assert that it made no request and logged no error."""
    problems, page = [], browser.new_page()
    page.on(
        "console", lambda line: line.type in ("error", "warning") and problems.append(line.text)
    )
    page.on("pageerror", problems.append)
    page.on(
        "request", lambda request: request.is_navigation_request() or problems.append(request.url)
    )

    def open_page(path, width=DESKTOP):
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-ready]")
        return page

    yield open_page
    page.close()
    assert problems == []


def check_layout(page):
    """Assert no horizontal overflow, alt text on every chart, and a cue on scrolling tables."""
    page.evaluate(
        """async () => {
          document.querySelectorAll("details").forEach((details) => { details.open = true; });
          const images = [...document.images].filter((image) => image.src);
          await Promise.all(images.map((image) => image.decode()));
          for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame);
        }"""
    )
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
    images = "images => images.map((i) => [i.alt.length, i.width / i.naturalWidth])"
    for alt_length, scale in page.eval_on_selector_all("img:visible", images):
        assert alt_length > 30
        assert 0.9 < scale < 1.3  # so text keeps its size
    tables = """boxes => boxes.map((box) =>
        [box.scrollWidth > box.clientWidth + 1, box.previousElementSibling.checkVisibility()])"""
    for scrolls, has_cue in page.eval_on_selector_all(".scroll", tables):
        assert scrolls == has_cue
