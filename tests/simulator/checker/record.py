"""The log: nothing in it is changed, lost or skipped, and all else can be derived from it."""

from hashlib import sha256

from tests.simulator.checker.events import NEVER, first, last


def the_log_is_whole(history, expect):
    evidence = history.evidence
    expect(history.rows == evidence.tape, "the log and its archive hold all that was ever committed")
    _check_chains(history.rows, expect)
    for call in history.calls("start"):
        if call.outcome == "ok":
            run = history.by_id.get(call.run)
            expect(run and run.start.pos <= call.ended, "an accepted start is in the log", None, call)
        expect(call.outcome != "Conflict", "the same start again gives the same run", None, call)
    for call in history.calls("verify", "inspect", "rebuild", "rebuild from nothing"):
        if call.outcome == "ok":
            expect(not call.answer, "a replay gives the projections that are stored", None, call)
    if "follow" in history.scenario["features"]:
        positions = [row[0] for row in evidence.tape]
        wanted = positions[: len(evidence.followed)]
        is_whole = evidence.followed == wanted and len(wanted) >= history.calls("follow")[-1].began
        expect(is_whole, "a follower skips no event", None, sorted({*wanted} - {*evidence.followed}))
    if "view" in history.scenario["features"]:
        results = [row[0] for row in evidence.tape if row[3] == "TaskCompleted"]
        expect(evidence.viewed == results, "a view is given each event once, in order", None, evidence.viewed)
    live = {row[0] for row in evidence.rows}
    for run in history.runs:
        _check_run(run, evidence.statuses.get(run.start.stream), live, expect)


def projections_agree_with_the_log(history, expect):
    for call in history.calls("read values"):
        if call.outcome == "ok":
            run = history.by_id[call.run]
            labels = getattr(run.start, "labels", {})
            for event in run.of_kind["LabelsSet"]:
                labels = labels | event.labels
            expect(
                call.labels == labels and call.found, "a run is found by its latest labels", run.start, call
            )
            latest = last(run.of_kind["ValuePublished"])
            is_latest = call.published == (latest.value if latest else None)
            expect(is_latest, "a reader gets the latest published value", run.start, call)


def _check_chains(rows, expect):
    heads, broken = {}, []
    for _, stream, version, kind, schema, at_us, actor, cause, data, stored in rows:
        before, previous = heads.get(stream, (0, b""))
        fields = stream, version, kind, schema, at_us, actor, "" if cause is None else cause, data
        if (
            version != before + 1
            or sha256(previous + "\0".join(map(str, fields)).encode()).digest() != stored
        ):
            broken.append((stream, version))
        heads[stream] = version, stored
    expect(not broken, "each stream is one unbroken chain", None, broken)


def _check_run(run, shown, live, expect):
    status = run.status_before(NEVER.pos)
    is_open = shown in ("running", "compensating", "escalated")
    expect(shown == status or (is_open and status is None), "a run's status is the log's", run.start, shown)
    for snapshot in run.of_kind["RunSnapshot"]:
        tasks = [task for task in run.tasks.values() if task.enqueued.pos < snapshot.pos]
        at_rest = run.status_before(snapshot.pos) and all(task.closed.pos < snapshot.pos for task in tasks)
        expect(at_rest, "compaction spares a run with work under way", snapshot)
        if run.parent:
            continued = first(run.parent.run.of_kind["RunContinued"], after=run.spawned.pos)
            expect(
                min(first(run.parent.run.turns).pos, continued.pos) < snapshot.pos,
                "compaction spares the children of open runs",
                snapshot,
            )
    covered = run.of_kind["RunSnapshot"][-1].pos if run.of_kind["RunSnapshot"] else 0
    kept = all(event.pos in live for event in run.events if event.pos >= covered or event is run.start)
    expect(kept, "only what a snapshot covers leaves the log", run.start)
