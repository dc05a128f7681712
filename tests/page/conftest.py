import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.servers import in_thread
from tests.support.talkers import scripted_service

expect.set_options(timeout=20_000)


@pytest.fixture
def server(tiny_folders):
    service = scripted_service(tiny_folders["e2b"])
    with ExitStack() as stack:
        client = stack.enter_context(in_thread(lambda: service))
        stack.callback(service.engine.model.gate.set)
        client.model, client.engine = service.engine.model, service.engine
        yield client


@pytest.fixture(scope="module")  # not for the session: Playwright keeps an event loop running on this thread
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser, server):
    """The page, which must raise no error, break none of its policy, and ask nothing of another server."""
    faults = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith((server.url, "data:")) or faults.append(request.url))
        page.goto(server.url)
        expect(page.locator("#model")).to_have_text("fake")
        yield page
    assert not faults
