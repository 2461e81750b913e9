"""What a task is called in a sentence."""

from orchestrator.events.types import Role, TaskEvent

NOUNS: dict[Role, str] = {
    "do": "step",
    "undo": "compensation",
    "prepare": "preparation",
    "fallback": "fallback",
    "hook": "hook",
    "deadline": "run",
}


def task_name(step: str, role: Role, index: int | None) -> str:
    if role == "deadline":
        return "the run's timeout"
    item = "" if index is None else f" (item {index})"
    return (
        f"{NOUNS[role]} {step!r}{item}"
        if role in ("do", "hook")
        else f"the {NOUNS[role]} of step {step!r}{item}"
    )


def name_of(event: TaskEvent) -> str:
    return task_name(event.step, event.role, event.index)
