"""Holds the design's rules against a simulation's evidence.

It imports nothing from the engine. It reads the log's rows as JSON, the scenario, and what user code and
clients saw. It keeps no state machine either: each clause is a question about what came before an event.
"""

import traceback
from collections import Counter
from typing import NamedTuple

from tests.simulator.checker import (
    books,
    budgets,
    claims,
    continuity,
    entities,
    escalations,
    failures,
    families,
    final_status,
    forward,
    liveness,
    ownership,
    passes,
    pending_undos,
    progress,
    questions,
    record,
    replays,
    streams,
    undo_order,
    undoing,
    waiting,
)
from tests.simulator.checker.history import History
from tests.simulator.checker.policies import policies_hold

_OF_AGENTS = {
    "streams": streams.readers_get_what_has_succeeded,
    "budgets": budgets.spending_is_counted_once,
    "questions": questions.an_answer_belongs_to_its_question,
}
OF_GRAPHS = {
    "rule 1": forward.the_graph_gates_steps,
    "rule 2": claims.writes_are_fenced,
    "rule 3": claims.leases_last_as_long_as_their_holders,
    "rule 4": claims.attempts_are_counted_and_keys_kept,
    "rule 5": forward.workers_claim_what_they_can_run,
    "rule 6": forward.stale_versions_are_refused,
    "rule 7": failures.failures_follow_their_policy,
    "rule 8": undoing.an_undo_stops_and_then_unwinds,
    "rule 9": pending_undos.what_started_is_compensated,
    "rule 10": pending_undos.late_results_are_kept_and_undone,
    "rule 11": escalations.escalations_wait_for_a_person,
    "rule 12": families.a_pivot_forbids_an_undo,
    "rule 13": families.children_are_undone_first,
    "rule 14": waiting.a_wait_has_one_outcome,
    "rule 15": passes.a_later_pass_sees_the_same,
    "rule 16": passes.a_later_pass_repeats_nothing,
    "rule 17": passes.a_pass_that_differs_stops,
    "rule 18": progress.attempts_count_since_progress,
    "rule 19": progress.nothing_begins_after_a_cancel,
    "rule 20": ownership.a_task_owns_what_it_starts,
    "rule 21": final_status.what_ran_late_is_undone_again,
    **_OF_AGENTS,
    "policies": policies_hold,
    "log": record.the_log_is_whole,
    "liveness": liveness.all_comes_to_rest,
}
# For the seeds whose functions call steps.
OF_WORKFLOWS = {
    "rule 2": claims.calls_are_fenced,
    "rule 3": claims.leases_last_as_long_as_their_holders,
    "rule 4": claims.calls_count_their_attempts,
    "rule 22": undo_order.calls_are_undone_in_reverse_order,
    "rule 23": undo_order.committed_work_is_never_undone,
    "rule 24": replays.no_finished_call_is_repeated,
    "rule 25": replays.each_pass_gets_the_same_answers,
    "rule 26": entities.handlers_run_one_at_a_time,
    "rule 27": entities.a_failed_handler_changes_no_state,
    "rule 28": books.the_books_balance,
    "rule 29": continuity.a_run_keeps_its_input_and_signals,
    "rule 30": continuity.a_burst_gives_one_run,
    **_OF_AGENTS,
    "policies": policies_hold,
    "projections": record.projections_agree_with_the_log,
    "log": record.the_log_is_whole,
    "liveness": liveness.all_functions_come_to_rest,
}
CHECKS = OF_GRAPHS.keys() | OF_WORKFLOWS.keys()


class Violation(NamedTuple):
    """`stream` and `version` say where, if it is about an event."""

    check: str
    clause: str
    stream: str | None = None
    version: int | None = None
    detail: object = None


def judge(evidence):
    """Gives the violations, and how often each (check, clause) was put to the test."""
    violations, tested = [], Counter()
    try:
        history = History(evidence)
    except Exception:
        return [
            Violation("log", "the log can be read as runs and tasks", detail=traceback.format_exc())
        ], tested

    def expect(holds, clause, event=None, detail=None):
        tested[name, clause] += 1
        if not holds:
            violations.append(Violation(name, clause, event and event.stream, event and event.seq, detail))

    for name, check in (OF_WORKFLOWS if evidence.scenario["called"] else OF_GRAPHS).items():
        try:
            check(history, expect)
        except Exception:
            violations.append(Violation("checker", f"{name} can be judged", detail=traceback.format_exc()))
    return violations, tested
