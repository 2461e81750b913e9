import shutil
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.helpers import PATIENCE_S
from tests.http.conftest import (
    _replayed_migration,  # noqa: F401
    behind_nginx,  # noqa: F401
    http,  # noqa: F401
    serve,  # noqa: F401
)
from tests.http.servers import TOKEN
from tests.servers.fixtures import missing


# Not for the session, since Playwright keeps an event loop running in this thread.
@pytest.fixture(scope="module")
def browser():
    if (program := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        missing("Chromium is not installed")
    expect.set_options(timeout=PATIENCE_S * 500)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as launched:
        yield launched


@pytest.fixture
def visit(browser, serve):  # noqa: F811
    """Gives a signed-in page. A script's error, a breach of the policy or a call elsewhere fails the test."""
    contexts, faults = [], []

    def open_page(server, place="", token=TOKEN, **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda said: _is_fault(said) and faults.append(said.text))
        page.on("request", lambda sent: sent.url.startswith(server.root) or faults.append(sent.url))
        link = f"sign-in?{urlencode({'token': token})}" if token else ""
        page.goto(f"{server.root}/{link}#/{place}")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []


def _is_fault(said):
    return said.type in ("error", "warning") and "Failed to load" not in said.text


def go(page, place):
    page.evaluate("place => { location.hash = place }", f"#/{place}")


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def confirm(page, verb, **fields):
    dialog = page.get_by_role("dialog")
    for name, text in fields.items():
        dialog.locator(f"[name={name}]").fill(text)
    press(dialog, verb)
    return dialog
