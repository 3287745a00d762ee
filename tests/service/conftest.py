import os
import shutil
from urllib.parse import urlsplit

import pytest


@pytest.fixture
def page():
    """A page in headless Chromium that can reach only this machine."""
    from playwright.sync_api import sync_playwright

    def only_loopback(route):
        return (
            route.continue_()
            if urlsplit(route.request.url).hostname in ("127.0.0.1", None)
            else route.abort()
        )

    with sync_playwright() as playwright:
        path = os.environ.get("CHROMIUM") or shutil.which("chromium")
        browser = playwright.chromium.launch(
            executable_path=path, args=["--disable-quic", "--disable-gpu"]
        )
        opened = browser.new_page(viewport={"width": 1360, "height": 900})
        opened.route("**/*", only_loopback)
        opened.set_default_timeout(90_000)
        yield opened
        browser.close()
