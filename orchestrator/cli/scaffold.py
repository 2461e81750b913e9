"""This module holds the `init` command, which writes a starter project."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument

from orchestrator.cli import flags, terminal
from orchestrator.cli.command_registration import CommandSet, Panel
from orchestrator.errors import InvalidInput
from orchestrator.text import printable

_STARTER_FILES = ("checkout.py", "test_checkout.py")

commands = CommandSet(Panel.START)


@commands.add("orchestrator init")
def init(
    folder: Annotated[Path, Argument(metavar="[DIR]", help="The folder to write the files to.")] = Path(),
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Write a starter saga and its test.

    The files are checkout.py and test_checkout.py. The examples of the other commands use this saga.
    """
    from importlib.resources import files

    paths, written = [folder / name for name in _STARTER_FILES], []
    try:
        for path in paths:
            if path.exists():
                raise InvalidInput(f"{path} exists already, so nothing was written. Name another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        for path in paths:
            source = (files(__package__) / "starter" / f"{path.name}.txt").read_text(encoding="utf-8")
            if db is not None:
                source = source.replace("Orchestrator(sagas=", f"Orchestrator({db!r}, sagas=")
            written.append(path)
            path.write_text(source, encoding="utf-8")
    except OSError as error:
        for path in written:
            with suppress(OSError):
                path.unlink()
        raise InvalidInput(f"{folder} cannot be written to: {error.strerror}.") from error
    if as_json:
        terminal.print_json([str(path) for path in paths])
        return
    saga, test = (shlex.quote(str(path)) for path in paths)
    for line in (
        f"Wrote {saga} and {test}. Try:",
        f"""  orchestrator run {saga} checkout --input '{{"item": "book", "cents": 1200}}'""",
        f"""  orchestrator run {saga} checkout --input '{{"item": "piano", "cents": 900000}}'""",
        f"  pytest {test}",
    ):
        print(printable(line))
