"""This module calls a saga's `on_escalation` hook for a consensus that has escalated to an operator.

The hook is that of the run which opened the decision, or else that of the first run which waits for it.
"""

from orchestrator.coordination import wake_ups
from orchestrator.coordination.decisions.state import DecisionState
from orchestrator.engine.transaction import Transaction
from orchestrator.events.envelope import DECISION_PREFIX, RUN_PREFIX
from orchestrator.rules.escalations import ReportDecisionEscalation

# The most waiting tasks whose runs are checked for a hook.
_MAX_CHECKED = 100


def report(transaction: Transaction, state: DecisionState, actor: str) -> None:
    """Has one run's hook called for a decision's open escalation, if it has one. It may raise `Busy`."""
    if state.escalation is None:
        return
    if transaction.changed:
        transaction.flush()
    waiting = wake_ups.waiting_tasks(transaction.connection, DECISION_PREFIX + state.id, 1, _MAX_CHECKED)
    candidates = [(RUN_PREFIX + state.opening.run, 0)] if state.opening.run else []
    candidates += [(each.stream, each.task) for each in waiting]
    transaction.load({stream for stream, _ in candidates}, lock=False)
    with_hooks = [
        (run, task)
        for stream, task in candidates
        if (run := transaction.peek(stream)) and "on_escalation" in run.state.graph.hooks
    ]
    if with_hooks and not any(
        (state.id, state.escalation) in run.state.reported_decisions for run, _ in with_hooks
    ):
        run, task = with_hooks[0]
        step = run.state.tasks[task].node.name if task in run.state.open else state.opening.step
        command = ReportDecisionEscalation(state.id, state.escalation, step, state.why)
        transaction.execute(transaction.get(run.id), command, actor)
