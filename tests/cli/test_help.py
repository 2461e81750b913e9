"""What `--help` shows, and what the command line's code may import."""

import ast
import re
import shlex
from importlib.metadata import version
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

import orchestrator.cli
from orchestrator.cli.command_registration import Panel
from orchestrator.cli.main import cli_for


def walk(command, path=()):
    yield path, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from walk(inner, (*path, name))


COMMANDS = dict(walk(get_command(cli_for())))
every_command = pytest.mark.parametrize("path", COMMANDS, ids=" ".join)


def examples(command):
    """Each example as its arguments, without the remark or the redirection that may follow it."""
    lines = re.findall(r"(?m)^  orchestrator (.*)", re.sub(r"\\\n +", "", command.epilog or ""))
    return [shlex.split(re.split("  | > ", line)[0]) for line in lines]


@every_command
def test_every_command_has_an_example_that_parses(path):
    assert examples(COMMANDS[path])
    for words in examples(COMMANDS[path]):
        assert tuple(words[: len(path)]) == path
        name = tuple(words[:2]) if tuple(words[:2]) in COMMANDS else tuple(words[:1])
        assert not hasattr(COMMANDS[name], "commands")
        context = COMMANDS[name].make_context(name[-1], words[len(name) :])
        # A command that takes negative numbers would take a misspelt flag for an argument.
        known = {flag for each in context.command.params for flag in each.opts}
        assert {word for word in words if word.startswith("--")} <= known


@every_command
def test_help_fits_80_columns_and_shows_no_type_for_an_on_off_flag(path):
    shown = CliRunner().invoke(cli_for(*path[:1]), [*path, "--help"], env={"COLUMNS": "80"}).output

    assert "--help" in shown
    assert "<bool>" not in shown
    assert "…" not in shown
    for line in COMMANDS[path].epilog.splitlines():
        assert line in shown, "A wrapped example cannot be copied."
    assert all(each.help for each in COMMANDS[path].params if not each.hidden)


def test_every_command_is_in_a_panel():
    assert {each.rich_help_panel for each in COMMANDS[()].commands.values()} == set(Panel)


def test_version(cli):
    result = cli("--version")

    assert (result.code, result.out) == (0, f"orchestrator {version('saga-orchestrator')}\n")


def test_commands_reach_the_engine_only_through_the_facade():
    package = Path(orchestrator.__file__).parent
    packages = {each.parent.name for each in package.glob("*/__init__.py")}
    forbidden = packages - {"app", "cli", "http", "mcp"}
    for file in Path(orchestrator.cli.__file__).parent.rglob("*.py"):
        tree = ast.parse(file.read_text(encoding="utf-8"))
        tree.body = [each for each in tree.body if not ast.unparse(each).startswith("if TYPE_CHECKING")]
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module != "orchestrator.events.descriptions":
                for name in node.names:
                    root, first, *_ = f"{node.module}.{name.name}".split(".")
                    assert root != "orchestrator" or first not in forbidden, (file.name, node.module)
            elif isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
                assert ast.unparse(node.value) == "self", (file.name, node.attr)
