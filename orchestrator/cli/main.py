"""This module is the entry point of the command line. It runs one command and picks the exit code."""

import gc
import sys
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from orchestrator.cli import (
    database,
    decisions,
    entities,
    escalations,
    facts,
    history,
    markers,
    questions,
    queues,
    runs,
    scaffold,
    schedules,
    serve,
    start,
    streams,
    terminal,
    tokens,
    views,
    workers,
)
from orchestrator.cli.command_registration import CommandGroup
from orchestrator.errors import (
    Conflict,
    LeaseLost,
    OrchestratorError,
    QueueFull,
    Refused,
    RunFailed,
    StoreError,
    WaitTimeout,
)

# `--help` lists the commands in this order.
_MODULES = (
    scaffold,
    start,
    runs,
    streams,
    questions,
    escalations,
    history,
    workers,
    queues,
    schedules,
    entities,
    facts,
    markers,
    decisions,
    views,
    serve,
    tokens,
    database,
)
_DESCRIPTION = """\
Run sagas, undo them when they fail, and find out what happened.

A saga is a workflow of steps, written in Python. A run is one execution of a saga.

For a command's flags and an example, run: orchestrator COMMAND --help"""
_EPILOG = """\
Examples:
  orchestrator init                   Write a starter saga, checkout.py
  orchestrator runs --since 1h        List the runs of the last hour
  orchestrator explain order-7        Say why a run is in its current state
  orchestrator worker checkout.py     Execute tasks until Ctrl-C
  orchestrator fact get stock/book    Read a shared value
  orchestrator serve checkout.py      Serve the web console and the HTTP API
  orchestrator doctor checkout.py     Check a deployment

Exit codes:
  0  The command succeeded.
  1  The run did not complete, a wait timed out, or a check failed.
  2  The arguments or the input are invalid.
  3  There was a conflict, or the current state does not allow the command.
  4  The database failed."""


def main() -> NoReturn:
    """Runs the command in `sys.argv` and exits. An expected error is printed as one line."""
    terminal.prepare()
    arguments = sys.argv[1:] or ["--help"]
    needs_engine = "--help" not in arguments and arguments[0] != "--version"
    if needs_engine:
        _import_engine()
    try:
        code = cli_for(arguments[0])(arguments, prog_name="orchestrator", standalone_mode=False)
    except typer.TyperException as error:
        terminal.print_error(f"{error.format_message()} See --help.")
        code = 2
    except OrchestratorError as error:
        terminal.print_error(str(error))
        code = _exit_code(error)
    except WaitTimeout as error:
        terminal.print_error(str(error))
        code = 1
    except Exception as error:
        from orchestrator.app import internal_api

        # This is a bug in the user's lifespan or in this package, so the traceback is the useful message.
        print(terminal.safe_lines(internal_api.redacted_traceback(error)), end="", file=sys.stderr)
        code = 1
    if needs_engine:
        from orchestrator.app import worker_processes

        worker_processes.exit_promptly(code or 0)
    sys.exit(code or 0)


def cli_for(command: str | None = None) -> typer.Typer:
    """Builds the Typer application, loading only the module that defines `command`.

    If no module does, all are loaded. Typer inspects every command that it is given, so leaving the other
    modules out starts a command sooner.
    """
    cli = typer.Typer(
        cls=CommandGroup,
        callback=_root_flags,
        help=_DESCRIPTION,
        epilog=_EPILOG,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    command_sets = [module.commands for module in _MODULES]
    for command_set in [each for each in command_sets if command in each.names] or command_sets:
        cli.add_typer(command_set.typer)
    return cli


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"orchestrator {version('saga-orchestrator')}")
        raise typer.Exit


def _root_flags(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Declares the flags that go before any command's name."""


def _import_engine() -> None:
    """Imports the engine with the garbage collector off.

    Imports leave no garbage, and collecting during them would take a fifth of a short command's time.
    """
    gc.disable()
    import_module("orchestrator.app.orchestrator")
    gc.freeze()
    gc.enable()


def _exit_code(error: OrchestratorError) -> int:
    if isinstance(error, StoreError):
        return 4
    if isinstance(error, RunFailed):
        return 1
    return 3 if isinstance(error, Conflict | Refused | LeaseLost | QueueFull) else 2
