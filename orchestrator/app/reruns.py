"""Starts many runs again, each at most once however often that is asked for."""

from collections.abc import Sequence

from orchestrator.app import starting
from orchestrator.app.runtime import Runtime
from orchestrator.app.starting import Prepared
from orchestrator.projections import reruns


def prepare(runtime: Runtime, ids: Sequence[str]) -> dict[str, Prepared]:
    """By the id of the run that each repeats.

    It leaves out a run that has been rerun, and one that is itself a rerun and is open or has completed.
    """
    passed_over = runtime.read(lambda connection, _: reruns.done_or_under_way(connection, ids))
    return {run: starting.again(runtime, run, once=True) for run in ids if run not in passed_over}
