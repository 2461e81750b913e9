"""`docs/internals/known-faults.md` names real tests, and leaves out no known fault."""

import re

import pytest

from tests.helpers import ROOT

PAGE, REPORTED = ROOT / "docs/internals/known-faults.md", ROOT.parent / "shared" / "cases.md"


def rows(page):
    """By heading, without each table's own two lines."""
    sections = page.read_text(encoding="utf-8").split("\n## ")[1:]
    return {each.partition("\n")[0]: re.findall(r"(?m)^\|.*", each)[2:] for each in sections}


def test_each_row_names_tests_that_exist():
    for row in (row for section in rows(PAGE).values() for row in section):
        named = re.findall(r"`(?:(\w+)/)?(\w+)::(\w+)`", row)
        assert len(named) == row.count("::") > 0, row
        for folder, file, name in named:
            assert f"def test_{name}(" in (ROOT / "tests" / folder / f"test_{file}.py").read_text("utf-8")


@pytest.mark.skipif(
    not REPORTED.exists(), reason="the list of reported faults, ../shared/cases.md, is absent"
)
def test_each_reported_fault_has_a_row():
    ours, reported = ({name: len(found) for name, found in rows(page).items()} for page in (PAGE, REPORTED))

    assert ours == reported
