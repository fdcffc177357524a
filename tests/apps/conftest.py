"""Fixtures for the web apps. They import the optional packages only when a test uses them."""

import os
import shutil
import threading
from contextlib import ExitStack

import pytest

HOST = "127.0.0.1"


@pytest.fixture
def start_server():
    """Return a function that serves an app on loopback in a thread, and returns its URL."""
    from waitress import wasyncore

    from dakb_mm.apps.web.server import create_server, open_listener

    def start(app, listener=None):
        listener = listener or open_listener(HOST, 0)
        server = create_server(app, listener)
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        stack.callback(thread.join, 5)
        stack.callback(server.trigger.pull_trigger, lambda: wasyncore.close_all(server._map))
        stack.callback(server.task_dispatcher.shutdown)
        return f"http://{HOST}:{listener.getsockname()[1]}"

    with ExitStack() as stack:
        yield start


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    names = os.environ.get("DAKB_TEST_BROWSER", "chromium"), "chromium-browser", "google-chrome"
    executable = next(filter(None, map(shutil.which, names)), None)
    if not executable:
        pytest.skip("no Chromium on PATH: install it, or set DAKB_TEST_BROWSER")
    api.expect.set_options(timeout=30_000)
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-gpu"])


@pytest.fixture
def page(browser):
    """A page that fails the test on a script error, a dialog, or a request to another host."""

    def check_request(request):
        if not request.url.startswith((f"http://{HOST}:", "data:")):
            errors.append(request.url)

    errors = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("dialog", errors.append)
        page.on("request", check_request)
        yield page
    assert not errors
