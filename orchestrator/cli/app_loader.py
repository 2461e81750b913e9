"""This module gives a command its `Orchestrator`.

That is the one in the user's module that the APP argument names, or else one without any sagas.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from orchestrator.cli import terminal
from orchestrator.errors import InvalidInput, OrchestratorError, did_you_mean

if TYPE_CHECKING:
    from orchestrator import Orchestrator


def open_database(db: str | None, archive: str | None = None, artifacts: str | None = None) -> Orchestrator:
    """Returns an application without sagas, on a database that must already exist."""
    from orchestrator.app import internal_api

    return internal_api.open_existing(db, archive, artifacts)


def load_app(
    target: str | None, db: str | None, policies: str | None = None, *, must_exist: bool = False
) -> Orchestrator:
    """Imports the user's `Orchestrator` from the file or module `target`, or builds one without sagas.

    `db` and `policies` replace the application's own database and policy file. With `must_exist`, a missing
    database is an error instead of being created.
    """
    from orchestrator import Orchestrator
    from orchestrator.app import internal_api

    # Whatever the user's module prints on import must not mix with the command's output.
    with redirect_stdout(sys.stderr):
        app = Orchestrator(db) if target is None else _find_app(target, db)
    internal_api.use_policies(app, policies)
    try:
        internal_api.export_traces()
    except InvalidInput as error:
        # OpenTelemetry's variables may be meant for other programs on this machine, so this is not fatal.
        terminal.print_note(str(error))
    return internal_api.limit_access(app, "upgrade") if must_exist else app


def _find_app(target: str, db: str | None) -> Orchestrator:
    """Imports the user's file or module `target`, and returns the one `Orchestrator` that it defines.

    If it defines none, this builds one from the sagas, workflows, entities, views and triggers that it has.
    """
    from orchestrator import Entity, Orchestrator, Saga, Trigger, View
    from orchestrator.app import internal_api

    source, _, attribute = target.rpartition(":")
    if not source or not attribute.isidentifier():
        source, attribute = target, ""
    names = vars(_import(source))
    if attribute and attribute not in names:
        raise InvalidInput(f"{source} has no attribute {attribute!r}.{did_you_mean(attribute, names)}")
    values = [names[attribute]] if attribute else list(names.values())
    if attribute and isinstance(values[0], list | tuple):
        values = list(values[0])
    apps = list(dict.fromkeys(value for value in values if isinstance(value, Orchestrator)))
    if len(apps) > 1:
        name = next(name for name, value in names.items() if value is apps[0])
        raise InvalidInput(f"{source} has {len(apps)} Orchestrators. Name one, as in {source}:{name}.")
    if apps:
        return apps[0] if db is None else internal_api.use_database(apps[0], db)
    sagas = [value for value in values if isinstance(value, Saga)]
    entities = [value for value in values if isinstance(value, Entity)]
    views = [value for value in values if isinstance(value, View)]
    triggers = [value for value in values if isinstance(value, Trigger)]
    if not (sagas or entities or views or triggers):
        raise InvalidInput(f"{target} holds no Orchestrator and no Saga, @workflow or Entity.")
    return Orchestrator(db, sagas=sagas, entities=entities, views=views, triggers=triggers)


def _import(source: str) -> ModuleType:
    is_file = source.endswith(".py") or "/" in source or "\\" in source
    if is_file and not Path(source).is_file():
        raise InvalidInput(f"There is no Python file at {source}.")
    _prepend_to_path(Path.cwd())
    try:
        return _import_file(Path(source).resolve()) if is_file else importlib.import_module(source)
    except OrchestratorError:
        raise
    except (Exception, SystemExit) as error:
        raise InvalidInput(f"{source} could not be imported: {_describe_import_error(error)}") from error


def _import_file(path: Path) -> ModuleType:
    """Imports a file under the name that the modules beside it would use, so that it is loaded only once."""
    parts, root = [path.stem], path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        parts, root = [root.name, *parts], root.parent
    _prepend_to_path(root)
    name = ".".join(parts)
    if len(parts) > 1:
        return importlib.import_module(name)
    if name in sys.modules:
        name = f"_orchestrator_app_{name}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise InvalidInput(f"{path} is not a Python file.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _prepend_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _describe_import_error(error: BaseException) -> str:
    """Describes an error from importing the user's module: its type, its message and the line behind it."""
    from orchestrator.app import internal_api

    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    location = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {internal_api.redacted_message(error)}{location}"
