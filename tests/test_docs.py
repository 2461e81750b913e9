import inspect
import os
import re
import shlex
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import pytest

from docs._build import reference
from orchestrator import Orchestrator, Queue, limits
from orchestrator.durations import MAX_SECONDS
from orchestrator.saga.step import AllStepOptions
from orchestrator.worker.settings import WorkOptions
from tests.helpers import PATIENCE_S, ROOT, write

PAGES = [ROOT / "README.md", ROOT / "events" / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES += sorted(ROOT.glob("sagas/*/README.md"))

SETTINGS = "reference/settings-and-limits.md"
TABLE = r"(?m)^\|---.*\n((?:\|.*\n)+)"
# What differs from one reader's terminal to the next: times, durations, keys and workers' default names.
VARYING = r"\d{4}-\d\d-\d\dT[\d:.]+Z|\b[\d.]+m?s\b|[\da-f]{8}-[\da-f-]{27}|(?<=worker ')[^']+"


def text_of(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def rows(name, heading):
    """The cells of the first table after that heading."""
    table = re.search(TABLE, text_of(name).partition(heading + "\n")[2])
    return [line[2:-2].split(" | ") for line in table[1].splitlines()]


def listed(name, column=0):
    """For each table of a page, the names in that column."""
    return [
        {
            word
            for line in table.splitlines()
            for word in re.findall(r"`(\w[\w-]*)`", line.split(" | ")[column])
        }
        for table in re.findall(TABLE, text_of(name))
    ]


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
    named = re.findall(
        r"`(\w+/test_\w+\.py)`", (ROOT / "docs/reference/guarantees.md").read_text(encoding="utf-8")
    )

    assert len(named) > 10
    assert [path for path in named if not (ROOT / "tests" / path).exists()] == []


def steadied(output):
    return "".join(" ".join(line.split()) + "\n" for line in re.sub(VARYING, "*", output).splitlines())


def test_the_tutorial_does_what_it_shows(cli, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    # Other plugins of this environment take seconds to load, and a reader has none of them.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "orchestrator.testing.plugin")

    def enter(line):
        if not (ours := re.fullmatch(r"(?:(\w+)=(\w+) )?orchestrator (.*)", line)):
            done = subprocess.run(line, shell=True, capture_output=True, text=True, timeout=PATIENCE_S)
            return done.stdout + done.stderr
        with monkeypatch.context() as once:
            if ours[1]:
                once.setenv(ours[1], ours[2])
            result = cli(*shlex.split(ours[3]))
        assert result.code in (0, 1), result
        return result.out + result.err

    blocks = re.findall(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', text_of("start/tutorial.md"), re.S | re.M)
    for language, name, body in blocks:
        if language == "python":
            with Path(name).open("a", encoding="utf-8") as file:
                file.write(body)
        elif language == "diff":
            old, new = (re.sub(r"(?m)^.", "", re.sub(rf"(?m)^[{sign}].*\n", "", body)) for sign in "+-")
            source = Path(name).read_text(encoding="utf-8")
            assert old in source
            write(name, source.replace(old, new))
        elif language == "console":
            for line, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", body, re.MULTILINE):
                pattern = r"(?:.*\n)*".join(map(re.escape, steadied(shown).split("...\n")))
                said = enter(line)
                assert re.fullmatch(pattern, steadied(said)), f"$ {line}\n{said}"

    assert {language for language, *_ in blocks} == {"sh", "python", "console", "diff"}


def test_the_commands_that_pages_show_have_those_flags():
    flags = {
        name: {flag for each in command.params for flag in each.opts}
        for name, command in reference.commands()
    }
    shown = [
        (page.name, " ".join(words.split()[:2]), set(re.findall(r"(?<= )--[\w-]+", words)))
        for page in PAGES
        for words in re.findall(
            r"(?m)(?:^|`|\$ )orchestrator ([a-z][^`#\n]*)", page.read_text(encoding="utf-8")
        )
    ]

    assert len(shown) > 100
    for page, words, used in shown:
        known = flags.get(words) or flags.get(words.split()[0])
        assert known and used <= known, (page, words, used)


@pytest.mark.parametrize("name", reference.PAGES)
def test_a_generated_page_is_up_to_date(name):
    assert text_of(name) == reference.updated(name), "Run: python -m docs._build.reference"


def test_every_command_has_a_purpose():
    assert {name.split()[0] for name, _ in reference.commands()} in listed("reference/cli.md", 1)


def test_the_api_page_has_every_public_name():
    modules = ["orchestrator", *(f"orchestrator.{name}" for name in ("testing", "http", "mcp"))]
    public = [f"{module}.{name}" for module in modules for name in import_module(module).__all__]

    assert sorted(re.findall(r"^::: (.*)", text_of("reference/python.md"), re.MULTILINE)) == sorted(public)


@pytest.mark.parametrize(
    ("page", "keywords"),
    [
        (SETTINGS, inspect.signature(Orchestrator).parameters),
        ("guide/sagas.md", ["name", *AllStepOptions.__annotations__]),
        ("guide/workers.md", WorkOptions.__annotations__),
        ("guide/queues.md", inspect.signature(Queue).parameters.keys() - {"name"}),
    ],
    ids=["application", "step", "worker", "queue"],
)
def test_a_table_of_keywords_has_them_all(page, keywords):
    assert set(keywords) in listed(page)


def test_the_settings_have_every_variable_and_extra():
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("orchestrator/**/*.py"))
    # The code makes these names from the keywords. The last is only a parent's word to its child.
    derived = {
        f"ORCHESTRATOR_{name}" for name in ("MAX_VALUE_BYTES", "MAX_RESULT_BYTES", "ARTIFACTS", "ARCHIVE")
    }
    variables = (set(re.findall(r"ORCHESTRATOR_[A-Z_]+", source)) | derived) - {"ORCHESTRATOR_CHILD_DB"}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]

    assert variables in listed(SETTINGS)
    assert set(project["optional-dependencies"]) in listed(SETTINGS)


# For each table of limits, the constants that its figures are, in order.
LIMITS = {
    "## Values": "DEFAULT_VALUE_BYTES DEFAULT_RESULT_BYTES MAX_VALUE_BYTES INLINE_RESULT_BYTES MAX_DEPTH "
    "MAX_MESSAGE_CHARS MAX_TRACEBACK_CHARS",
    "## Names and numbers": "MAX_NAME_CHARS MAX_KEY_BYTES MAX_SCHEDULE_CHARS MAX_ENTITY_NAME_CHARS "
    "MAX_TOKEN_NAME_CHARS MAX_TOKEN_NAMES MAX_LABELS MAX_TAGS MAX_PRIORITY MAX_SECONDS MAX_COUNT MAX_PAGE",
    "## Runs and workers": "MAX_STEPS MAX_CALLS MAX_ITEMS MAX_ITEMS_BYTES MAX_CHILDREN MAX_CHILD_DEPTH "
    "MAX_BUFFERED_SIGNALS MAX_KEPT_SIGNAL_IDS MAX_KEPT_CALL_AGE_S MAX_SELECTED_SIGNALS MAX_PUBLISHED "
    "MAX_EMITTED MAX_SNAPSHOT_BYTES MAX_CONCURRENCY MAX_PROCESSES",
    "## Streams, questions and budgets": "MAX_CHUNK_BYTES MAX_STREAM_CHUNKS MAX_STREAM_BYTES MAX_STREAMS "
    "MAX_STREAM_LINK_S MAX_QUESTION_CHARS MAX_SPENT_NAMES MAX_AMOUNT",
    "## Lists and files": "MAX_STARTS MAX_STARTS_BYTES MAX_RESOLVED MAX_LISTED MAX_POLICY_CHARS "
    "MAX_FILE_TO_VALUE MAX_EACH_FILE_BYTES MAX_EACH_FILE_PARTS MAX_HEADER_CHARS MAX_LINE_CHARS",
    "## Coordination": "MAX_FACTS_TOGETHER MAX_TRIGGER_DEPTH MAX_PARTIES MAX_CHOICE_BYTES MAX_PROPOSALS "
    "MAX_OFFERS MAX_TERMS",
}


def test_the_limits_are_those_of_the_code():
    units = {"": 1, " KiB": 2**10, " MiB": 2**20, " years": 365 * 86_400}
    values = {
        name: value for name, value in vars(limits).items() if name.isupper() and isinstance(value, int)
    }
    values |= {"MAX_SECONDS": MAX_SECONDS, "MAX_POLICY_CHARS": limits.MAX_POLICY_CHARS}

    for heading, names in LIMITS.items():
        cells = " ".join(limit for _, limit in rows(SETTINGS, heading))
        figures = re.findall(r"(\d[\d,]*)( KiB| MiB| years)?", cells)
        stated = [int(number.replace(",", "")) * units[unit] for number, unit in figures]
        assert stated == [values.pop(name) for name in names.split()], heading
    assert f"{values.pop('MAX_WAITERS'):,} at a time" in text_of("operate/server.md")
    assert f"of up to {values.pop('MAX_WAIT_S')} seconds" in text_of("reference/http.md")
    # Nothing that the engine writes can reach this.
    assert set(values) == {"MAX_POSITION"}
