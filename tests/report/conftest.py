import os
import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    """The machine's Chromium, with its background requests turned off."""
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not path and not os.environ.get("CI"):
        pytest.skip("no chromium on PATH")
    from playwright.sync_api import sync_playwright

    no_network_flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-quic",
        "--disable-sync",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=no_network_flags)


@pytest.fixture
def visit(browser):
    """Opens a file at a phone's width; it must cause no message, dialog, request or sideways scrolling."""
    page = browser.new_page(viewport={"width": 360, "height": 740})
    events = []
    for kind in ("console", "pageerror", "dialog", "request"):
        page.on(kind, lambda event: events.append(getattr(event, "url", event)))

    def visit(path):
        page.goto(path.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert events == [path.as_uri()]
        assert page.locator("script").count() == 0
        return page

    yield visit
    page.close()
