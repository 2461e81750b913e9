"""The `init` command."""

import shlex
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

from orchestrator.cli import terminal
from orchestrator.errors import InvalidInput
from orchestrator.text import safe

_FILES = ("checkout.py", "test_checkout.py")


def init(folder: Path, db: str | None, as_json: bool) -> None:
    paths, written = [folder / name for name in _FILES], []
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
        print(safe(line))
