"""Runs a step's `when`, `each`, `key` and `affinity`."""

from collections.abc import AsyncIterable, Callable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from orchestrator.events.plan import StepPlan
from orchestrator.limits import check_route
from orchestrator.rules.state import Route
from orchestrator.saga.function import Function, Preparation
from orchestrator.saga.items import Pages
from orchestrator.saga.program import Program
from orchestrator.workers.context.outcomes import StoredDataMismatch, checking
from orchestrator.workers.context.values import Values, decode

# Waits for a value, if it is awaitable.
Settle = Callable[[Any], Any]


@dataclass(slots=True)
class Prepared:
    """`result` says whether to run the step, or how many items it has."""

    result: bool | int
    pages: list[list[Any]] = field(default_factory=list)
    model: str | None = None
    routes: list[Route] = field(default_factory=list)


def prepare(
    function: Preparation, plan: StepPlan, context: Values, program: Program, max_bytes: int, settle: Settle
) -> Prepared:
    if plan.each != (function.each is not None):
        raise StoredDataMismatch(f"Step {plan.name!r} has gained or lost its each= since this run started.")
    if function.when is not None and not settle(function.when.call(context)):
        return Prepared(False)
    routers = function.key, function.affinity

    def route() -> Route:
        key, affinity = (_name(each, settle(each.call(context))) if each else None for each in routers)
        return key, affinity

    if function.each is None:
        return Prepared(True, routes=[route()] if any(routers) else [])
    pages, items = Pages(plan.name, program, max_bytes), settle(function.each.call(context))
    with checking():
        if isinstance(items, AsyncIterable):
            settle(pages.aread(items))
        else:
            pages.read(items)
    prepared = Prepared(pages.count, pages.pages, pages.model)
    if any(routers):
        decoder = program.item_codec(plan.name, pages.model).decode
        for stored in chain.from_iterable(pages.pages):
            context.item = decode(decoder, stored, "An item")
            prepared.routes.append(route())
    return prepared


def _name(function: Function, value: object) -> str | None:
    with checking():
        return check_route(value, f"The result of {function.what}")
