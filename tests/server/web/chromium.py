"""Real Chromium, which reaches nothing but 127.0.0.1."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 60_000
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@contextlib.contextmanager
def open_page(*flags, program=CHROMIUM):
    if CHROMIUM is None:
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        offline = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=program, args=[*offline, *flags])
        page = browser.new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.errors, page.requested = [], []
        page.on("pageerror", lambda error: page.errors.append(error.message))
        page.on("console", lambda message: page.errors.append(message.text))
        page.on("request", lambda request: page.requested.append(request.url))
        yield page
        browser.close()
