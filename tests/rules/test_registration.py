"""Every command and every event type of a run has its rule, and the machine loads all the rules."""

import pkgutil
import subprocess
import sys
from importlib import import_module

from orchestrator import rules
from orchestrator.events import decisions, entities
from orchestrator.events.decoding import EVENT_TYPES
from orchestrator.maintenance.import_checks import EVENT_NAME_PREFIXES
from orchestrator.rules import handler_registry


def import_all_rules():
    for module in pkgutil.iter_modules(rules.__path__, "orchestrator.rules."):
        import_module(module.name)


def test_every_command_has_a_rule():
    import_all_rules()
    # By name, because `dataclass(slots=True)` leaves a discarded copy of each class among the subclasses.
    defined = {command.__name__ for command in handler_registry.Command.__subclasses__()}
    assert defined == {command.__name__ for command in handler_registry.DECIDE}


def test_every_event_type_of_a_run_has_an_evolve_function_and_an_import_check():
    import_all_rules()
    of_other_streams = ("ArchiveWritten", *filter(None, EVENT_NAME_PREFIXES.values()))
    of_other_modules = decisions.__name__, entities.__name__
    of_runs = {
        event_type
        for name, event_type in EVENT_TYPES.items()
        if event_type.of_task
        or not (name.startswith(of_other_streams) or event_type.__module__ in of_other_modules)
    }
    assert set(handler_registry.EVOLVE) == set(handler_registry.IMPORT_CHECKS) == of_runs


def test_importing_the_machine_registers_every_rule():
    import_all_rules()
    code = (
        "from orchestrator.rules import handler_registry as d, state_machine;"
        "print(len(d.DECIDE), len(d.EVOLVE))"
    )
    counts = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert counts.split() == [str(len(handler_registry.DECIDE)), str(len(handler_registry.EVOLVE))]
