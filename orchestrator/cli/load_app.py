"""Finds the application that an APP argument names."""

import importlib
import importlib.util
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType

from orchestrator.app import operations
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.cli import terminal
from orchestrator.errors import InvalidInput, OrchestratorError, nearest
from orchestrator.observability import tracing
from orchestrator.observability.error_text import PROCESS
from orchestrator.saga.saga import Saga
from orchestrator.saga.trigger import Trigger
from orchestrator.saga.view import View


def load_app(target: str | None, db: str | None, policies: str | None = None) -> Orchestrator:
    """Without a target, it has no sagas. `policies` replace those that the application has itself."""
    # What an import prints must not mix with our own output.
    with redirect_stdout(sys.stderr):
        app = Orchestrator(db) if target is None else _find(target, db)
    app._runtime.registry.obey(policies)
    try:
        tracing.export_as_configured()
    except InvalidInput as lack:
        # The variable may be meant for other programs on this machine.
        terminal.complain(str(lack), "note")
    return app


def _find(target: str, db: str | None) -> Orchestrator:
    source, _, attribute = target.rpartition(":")
    if not source or not attribute.isidentifier():
        source, attribute = target, ""
    names = vars(_import(source))
    if attribute and attribute not in names:
        raise InvalidInput(f"{source} has no attribute {attribute!r}.{nearest(attribute, names)}")
    values = [names[attribute]] if attribute else list(names.values())
    if attribute and isinstance(values[0], list | tuple):
        values = list(values[0])
    apps = list(dict.fromkeys(value for value in values if isinstance(value, Orchestrator)))
    if len(apps) > 1:
        name = next(name for name, value in names.items() if value is apps[0])
        raise InvalidInput(f"{source} has {len(apps)} Orchestrators. Name one, as in {source}:{name}.")
    if apps:
        return apps[0] if db is None else operations.point_at(apps[0], db)
    sagas = [value for value in values if isinstance(value, Saga)]
    views = [value for value in values if isinstance(value, View)]
    triggers = [value for value in values if isinstance(value, Trigger)]
    if not (sagas or views or triggers):
        raise InvalidInput(f"{target} holds no Orchestrator and no Saga.")
    return Orchestrator(db, sagas=sagas, views=views, triggers=triggers)


def _import(source: str) -> ModuleType:
    is_file = source.endswith(".py") or "/" in source or "\\" in source
    if is_file and not Path(source).is_file():
        raise InvalidInput(f"There is no Python file at {source}.")
    _search_first(Path.cwd())
    try:
        return _import_file(Path(source).resolve()) if is_file else importlib.import_module(source)
    except OrchestratorError:
        raise
    except (Exception, SystemExit) as error:
        raise InvalidInput(f"{source} could not be imported: {_describe(error)}") from error


def _import_file(path: Path) -> ModuleType:
    """Under the name that the file's neighbours would import it by, so that it is loaded only once."""
    parts, root = [path.stem], path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        parts, root = [root.name, *parts], root.parent
    _search_first(root)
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


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _describe(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {PROCESS.message(error)}{place}"
