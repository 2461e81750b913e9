"""The entry point. It turns every refusal into one line and an exit code."""

import gc
import sys
from importlib import import_module
from typing import NoReturn

import typer

from orchestrator.cli import terminal
from orchestrator.cli.commands.root import cli_for
from orchestrator.errors import (
    Conflict,
    LeaseLost,
    OrchestratorError,
    QueueFull,
    Refused,
    StoreError,
    WaitTimeout,
)


def main() -> NoReturn:
    terminal.prepare()
    arguments = sys.argv[1:] or ["--help"]
    if "--help" not in arguments:
        _import_for_good()
    try:
        code = cli_for(arguments[0])(arguments, prog_name="orchestrator", standalone_mode=False)
    except typer.TyperException as error:
        terminal.complain(f"{error.format_message()} See --help.")
        code = 2
    except OrchestratorError as error:
        terminal.complain(str(error))
        code = exit_code(error)
    except WaitTimeout as error:
        terminal.complain(str(error))
        code = 1
    except Exception as error:
        from orchestrator.observability.error_text import PROCESS

        # A fault in the user's lifespan, or in this package: the traceback is the useful message.
        print(terminal.safe_lines(PROCESS.traceback(error, error.__traceback__)), end="", file=sys.stderr)
        code = 1
    if "--help" not in arguments:
        from orchestrator.worker.shutdown import bound_exit

        bound_exit(code or 0)
    sys.exit(code or 0)


def _import_for_good() -> None:
    """Imports make no garbage, and looking for some among them takes a fifth of a short command's time."""
    gc.disable()
    import_module("orchestrator.app.orchestrator")
    gc.freeze()
    gc.enable()


def exit_code(error: OrchestratorError) -> int:
    if isinstance(error, StoreError):
        return 4
    return 3 if isinstance(error, Conflict | Refused | LeaseLost | QueueFull) else 2
