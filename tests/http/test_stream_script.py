"""The manual's script reads a stream's link in a real browser, from a page on another origin."""

import re

from playwright.sync_api import expect

from tests.console.conftest import browser  # noqa: F401
from tests.helpers import ROOT, eventually
from tests.http.servers import waiters
from tests.http.test_streams import END, FAIL, link_of, speaking

MANUAL = (ROOT / "docs/reference/http.md").read_text(encoding="utf-8")
[SCRIPT] = re.findall(r"```js\n(function showStream.*?)```", MANUAL, re.DOTALL)


def test_the_script_follows_a_retry_and_a_lost_connection(browser, serve, app):  # noqa: F811
    http = serve(app, mount="/sagas")
    with speaking(app) as say, browser.new_context() as context:
        page = context.new_page()
        # This page of the outer application has another origin, since its host's name differs.
        page.goto(http.root.replace("127.0.0.1", "localhost").replace("/sagas", "/own"))
        page.add_script_tag(content=SCRIPT)
        page.evaluate("link => showStream(link, document.body)", link := link_of(http))
        page.evaluate("link => { window.neverClosed = new EventSource(link) }", link)
        body = page.locator("body")
        say("Yes", " your")
        expect(body).to_have_text("Yes your")

        eventually(lambda: waiters(http) == 2)
        http.service.close()
        say(FAIL, "<b>No</b>", " refund")
        expect(body).to_have_text("<b>No</b> refund")
        say(".", END)
        expect(body).to_have_text("<b>No</b> refund.")
        page.wait_for_function("neverClosed.readyState === EventSource.CLOSED")
