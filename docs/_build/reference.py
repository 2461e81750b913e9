"""Writes the lists of commands and events from the code: `python -m docs._build.reference`.

Each list replaces all that follows the notice on its page. A test checks that the pages are up to date.
"""

import inspect
import re
import textwrap
from pathlib import Path
from typing import get_args

import typer.main

from orchestrator.cli.main import cli_for
from orchestrator.events.decoding import EVENT_TYPES
from orchestrator.events.types import TaskEvent

DOCS = Path(__file__).resolve().parents[1]
NOTICE = "<!-- The rest of this page is written from the code by `python -m docs._build.reference`. -->"
EVERYWHERE = "--db", "--json"
# An event goes in the first section whose pattern its name begins with.
SECTIONS = {
    "Runs": "Plan|Run|Undo|Signal|Input|Descendant|DecisionEscalationReported",
    "Tasks": "Task|Lease|Escalation|Step|Late|Result|Items|Routes|Answers|Checkp|Owner|Emitted|Wait|Child"
    "|Timeout|Stop|Calls|WorkCommitted|Labels|Value|State|Chunks|Spent",
    "Entities and debounced starts": "Entity|Burst",
    "Queues, workers, breakers and schedules": "Queue|Worker|Breaker|Schedule",
    "Facts, markers and triggers": "Fact|Marker|Trigger",
    "Decisions": "Vote|Consensus|Auction|Proposal|Ballot|Bid|Term|Decision|Outcome|Award",
    "Others": "",
}


def commands(group=None, path=()):
    """Each command's full name, with the command."""
    for name, command in (group or typer.main.get_command(cli_for())).commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, (*path, name))
        else:
            yield " ".join((*path, name)), command


def commands_list():
    lines = []
    for name, command in sorted(commands()):
        shown = [each for each in command.params if not each.hidden and each.opts[0] not in EVERYWHERE]
        arguments = [_usage(each) for each in shown if each.param_type_name == "argument"]
        usage = " ".join(["orchestrator", name, *arguments])
        lines += [f"### {name}", f"`{usage}`", _one_line(command.help)]
        if rows := [(f"`{_usage(each)}`", _meaning(each)) for each in shown if _is_told(each)]:
            lines.append(_table(("takes", "meaning"), rows))
        examples = textwrap.dedent(inspect.cleandoc(command.epilog).partition("\n")[2])
        lines.append(f"```text\n{examples}\n```")
    return "\n\n".join(lines) + "\n"


def events_list():
    lines = []
    left = dict(EVENT_TYPES)
    for title, pattern in SECTIONS.items():
        lines.append(f"## {title}")
        kinds = [left.pop(name) for name in list(left) if re.match(pattern, name)]
        if shared := [*TaskEvent.model_fields] if all(issubclass(k, TaskEvent) for k in kinds) else []:
            lines.append(f"Each of these also has {_names(shared)}.")
        rows = [
            (
                f"`{kind.__name__}`",
                _one_line(kind.__doc__),
                _names(field for field in kind.model_fields if field not in shared),
            )
            for kind in kinds
        ]
        lines.append(_table(("type", "means", "fields"), rows))
    return "\n\n".join(lines) + "\n"


def _is_told(parameter):
    return parameter.param_type_name == "option" or parameter.help


def _usage(parameter):
    choices = [each for each in get_args(parameter.type_descriptor.annotation) if isinstance(each, str)]
    value = parameter.metavar or "|".join(choices) or parameter.opts[0].lstrip("-").upper()
    if parameter.param_type_name == "argument":
        return value
    flags = ", ".join([*parameter.opts, *parameter.secondary_opts])
    return flags if parameter.is_flag else f"{flags} {value}"


def _meaning(parameter):
    said = [_one_line(parameter.help or "")]
    if parameter.param_type_name == "option":
        if parameter.required:
            said.append("Required.")
        elif parameter.default and not parameter.is_flag:
            said.append(f"Default: {parameter.default}.")
    return " ".join(said).strip()


def _one_line(text):
    return " ".join(inspect.cleandoc(text).split())


def _names(names):
    return ", ".join(f"`{name}`" for name in names)


def _table(header, rows):
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


PAGES = {"reference/cli.md": commands_list, "reference/events.md": events_list}


def updated(page):
    """Returns the page's text, with a fresh list after its notice."""
    before, _ = (DOCS / page).read_text(encoding="utf-8").split(NOTICE)
    return f"{before}{NOTICE}\n\n{PAGES[page]()}"


if __name__ == "__main__":
    for name in PAGES:
        (DOCS / name).write_text(updated(name), encoding="utf-8")
