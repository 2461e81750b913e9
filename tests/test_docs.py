import re

import pytest

from tests.helpers import PATIENCE_S, ROOT, write

PAGES = [ROOT / "README.md", ROOT / "events" / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(launcher, spawn, page):
    script = write("example.py", "\n".join(examples(page)))
    code, *_, said = launcher.run([], script) if launcher else (spawn(script).wait(PATIENCE_S), "")

    assert code == 0, said


def test_links_lead_somewhere():
    links = [
        (page.parent / path if path else page, anchor)
        for page in PAGES
        for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text(encoding="utf-8"))
    ]

    assert len(links) > 10
    assert [
        (to, anchor) for to, anchor in links if not to.exists() or (anchor and anchor not in anchors(to))
    ] == []


def test_the_tests_that_the_guarantees_name_exist():
    named = re.findall(r"`(\w+/test_\w+\.py)`", (ROOT / "docs" / "guarantees.md").read_text(encoding="utf-8"))

    assert len(named) > 10
    assert [path for path in named if not (ROOT / "tests" / path).exists()] == []
