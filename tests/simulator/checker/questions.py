"""Questions: each gets one hook call, and at most one answer, which is its own and from an approver."""

from collections import Counter

from tests.simulator.checker.events import NEVER, first, micros
from tests.simulator.checker.queries import may_have_timed_out


class _Question:
    """`asker` is the task whose code has asked, and `end` the event that closed the question."""

    def __init__(self, task, begun):
        self.id, self.begun = f"{task.run.id}@q{begun.seq}", begun
        self.asker = task.of if task.role == "wait" else task
        self.end = first(task.all("WaitEnded", "TaskCancelled"), after=begun.pos)
        self.answer = getattr(self.end, "answer", None)
        self.subject, self.approvers = begun.question["subject"], begun.question.get("approvers")
        self.due = NEVER.at if begun.seconds is None else begun.at + micros(begun.seconds)


def an_answer_belongs_to_its_question(history, expect):
    asked = {}
    for run in history.runs:
        events = [each for each in run.of_kind["WaitStarted"] if each.kind == "question"]
        own = [_Question(run.tasks[each.task], each) for each in events]
        asked |= {each.id: each for each in own}
    in_order = sorted(asked.values(), key=lambda each: each.begun.pos)
    for run in history.runs:
        _check_hooks(run, [each for each in in_order if _run_to_tell(each.asker) is run], expect)
    calls = history.calls("answer")
    for question in asked.values():
        _check_question(question, [each for each in calls if each.id == question.id], expect)
    for task in history.tasks:
        _check_what_code_got(task, [each for each in asked.values() if each.asker is task], expect)
    for call in history.calls("list questions"):
        if call.outcome == "ok":
            surely = {
                id for id, each in asked.items() if each.begun.pos <= call.began and call.ended < each.end.pos
            }
            maybe = {
                id for id, each in asked.items() if each.begun.pos <= call.ended and call.began < each.end.pos
            }
            expect(
                surely <= {*call.answer} <= maybe, "the open questions are listed, and no others", None, call
            )


def _check_question(question, calls, expect):
    end, answer = question.end, question.answer
    if answer is not None:
        given = [each for each in calls if (each.value, each.by) == (answer["value"], answer["by"])]
        expect(given and type(answer["value"]) is str, "an answer was given to its own question", end)
        expect(answer["by"] in (question.approvers or [answer["by"]]), "only an approver answers", end)
        expect(end.at < question.due, "no answer counts after the timeout", end)
    elif end.what == "WaitEnded":
        expect(end.at >= question.due, "no question times out early", end)
    elif question.asker.closed:
        expect(
            end.is_with(question.asker.closed),
            "a question closes with the task that asked it",
            question.begun,
        )
    for call in calls:
        is_taken = answer is not None and answer["value"] == call.value
        if call.outcome == "ok":
            expect(is_taken, "of several answers, only the one that counts is accepted", question.begun, call)
        elif call.outcome in ("Refused", "NotFound", "InvalidInput"):
            is_over = end.pos <= call.ended or max(call.began_us, call.ended_us) >= question.due
            is_over |= may_have_timed_out(question.asker.run, call)
            is_unfit = type(call.value) is not str or call.by not in (question.approvers or [call.by])
            is_fair = (is_over or is_unfit) and not is_taken
            expect(is_fair, "an answer is refused only if it is late or unfit", question.begun, call)


def _check_what_code_got(task, questions, expect):
    for execution in task.executions():
        for note in execution.answers:
            own = [each for each in questions if each.subject == note.subject and each.answer]
            is_own = any((each.answer["value"], each.answer["by"]) == (note.value, note.by) for each in own)
            expect(is_own, "code gets the answer to the question that it has asked", task.enqueued, note)
            is_approver = note.by in (note.work["approvers"] or [note.by])
            expect(is_approver, "code gets an answer only from one of its approvers", task.enqueued, note)
    cancelled = {name for each in task.all("CallsCancelled") for name in each.names}
    answered = Counter(
        each.subject["at"] for each in questions if each.answer and each.begun.name not in cancelled
    )
    if answered:
        expect(
            max(answered.values()) == 1, "an answered question is not asked again", task.enqueued, answered
        )


def _run_to_tell(task):
    """Returns the run whose `on_question` is called for a question of this task, if any."""
    while task is not None and not task.is_of_hook:
        if "on_question" in task.run.spec["hooks"]:
            return task.run
        task = task.run.parent
    return None


def _check_hooks(run, questions, expect):
    hooks = run.of_step["on_question", "hook"]
    expect(len(hooks) == len(questions), "each question gets one call of on_question", run.start, len(hooks))
    for question, hook in zip(questions, hooks, strict=False):
        for execution in hook.executions():
            is_told = (execution.question, execution.about) == (question.id, question.subject)
            expect(is_told, "on_question is given its own question", hook.enqueued, execution.question)
