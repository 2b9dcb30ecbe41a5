import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.conftest import absent

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def open_report():
    """Open a report in Chromium, and assert that it logs nothing and fetches nothing."""
    if not (chromium := shutil.which("chromium")):
        absent("chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)

        def open_report(report):
            page, errors = browser.new_page(offline=True), []
            page.on("console", errors.append)
            page.on("pageerror", errors.append)
            page.goto(f"file://{report.output}")
            assert not errors
            assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
            links = page.locator("[src], [href]").evaluate_all(
                "nodes => nodes.map(node => node.getAttribute('src') ?? node.getAttribute('href'))"
            )
            assert all(link.startswith(("data:", "#")) for link in links)
            return page

        yield open_report
