"""What each tool needs of a token. A tool that is not listed here refuses a narrowed one."""

from typing import NamedTuple

from orchestrator.serving.access import Access


class Needs(NamedTuple):
    """The token needs one of `scopes`. A tool that `narrows` holds it to its sagas and queues."""

    narrows: bool = False
    scopes: tuple[str, ...] = ("work",)


NEEDS = {
    **dict.fromkeys(
        ("list_sagas", "start_run", "enqueue_task", "read_brief", "read_value"), Needs(narrows=True)
    ),
    **dict.fromkeys(("claim_task", "heartbeat_task", "complete_task", "fail_task"), Needs(narrows=True)),
    **dict.fromkeys(("release_task", "read_task"), Needs(narrows=True)),
    **dict.fromkeys(("list_decisions", "read_decision", "vote", "bid"), Needs(narrows=True)),
    "signal_run": Needs(narrows=True, scopes=("signal", "operate")),
    **dict.fromkeys(("read_fact", "write_fact", "list_facts"), Needs(narrows=False)),
}


def admit(tool: str, access: Access) -> None:
    needs = NEEDS.get(tool, Needs())
    access.caller.require(needs.scopes)
    if not needs.narrows:
        access.require_all(f"use {tool}, which belongs to no one saga or queue")
