import json
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

from orchestrator import Permanent, Saga
from orchestrator.app import start
from orchestrator.clock import steady
from orchestrator.saga.compiler import standalone_task

ROOT = Path(__file__).parents[1]
PATIENCE_S = 60


class Result(NamedTuple):
    code: int
    out: str
    err: str

    def json(self):
        assert self.code in (0, 1), self.err
        return json.loads(self.out)

    def refused(self, code, *phrases):
        """One line on standard error, nothing on standard output."""
        assert (self.code, self.out, len(self.err.splitlines())) == (code, "", 1), self
        for phrase in phrases:
            assert phrase in self.err


def eventually(condition, timeout=PATIENCE_S):
    deadline = steady() + timeout
    while not (value := condition()):
        assert steady() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def write(name, source):
    Path(name).write_text(textwrap.dedent(source), encoding="utf-8")
    return name


def writer(app):
    """The driver's connection that the application commits on."""
    return app._runtime.database.write(lambda connection: connection.raw)


def types(run):
    return [event.type for event in run.events()]


def saga_of(*functions, name="saga", input=None, **options):
    saga = Saga(name, input=input)
    for function in functions:
        saga.step(function, **options)
    return saga


def recording(calls, after, fail=(), name="saga", **options):
    """A saga of the graph `after` whose steps and undos append ("do" | "undo", step) to `calls`."""
    saga = Saga(name)
    for step, earlier in after.items():

        def do(ctx, step=step):
            calls.append(("do", step))
            if step in fail:
                raise Permanent(f"{step} says no")
            return step

        def undo(ctx, result, step=step):
            calls.append(("undo", step))

        saga.step(do, name=step, after=earlier, **options).compensate(undo)
    return saga


def chain(names):
    return {name: list(names[max(index - 1, 0) : index]) for index, name in enumerate(names)}


def one_step(function, name="saga", saga=None, **options):
    """A saga whose only step is named `step`."""
    made = Saga(name, **(saga or {}))
    made.step(function, name="step", **options)
    return made


def declined(ctx):
    raise Permanent("declined")


def drained(app, saga, input=None, **options):
    run = app.start(saga, input, **options)
    app.drain()
    return run


def agrees_with_its_log(run):
    """The status, once a replay is seen to give the same."""
    status = run.status()
    assert run.replay() == status
    return status


def statuses(run):
    return {name: step.status for name, step in agrees_with_its_log(run).steps.items()}


def taken(app, worker="agent", queue="default", **options):
    """The input of the task that an agent gets, and then holds."""
    claim = app.claim(queue, worker=worker, **options)
    return claim and claim.input


def served(app, count=1_000, worker="agent", queue="default"):
    """The inputs of the tasks that an agent completes, one after another."""
    inputs = []
    while len(inputs) < count and (claim := app.claim(queue, worker=worker)):
        inputs.append(claim.input)
        claim.complete()
    return inputs


def data_of(app, kind, *fields):
    return [tuple(event.data[field] for field in fields) for event in app.events() if event.type == kind]


def flood_under_policies(app, count):
    """Tasks that the agent "agent" must pass over in queue "default": pinned, of a full key, or another's."""
    for routing in ({"pin": "other"}, {"key": "full"}, {"assign": "other"}):
        program = standalone_task("flood", "default", None, "compensate", (), routing.get("pin"))
        prepared = start.prepare(app._runtime, program, start.batch_requests(range(count), None), priority=9)
        for run in prepared.new:
            run.command.key, run.command.assign = routing.get("key"), routing.get("assign")
        prepared.start()


def plant(sql, stream, version, kind, data="{}", schema_version=1):
    """Appends an event as a later release would, or as damage does."""
    sql(
        "INSERT INTO orchestrator_events (stream, version, type, schema_version, at_us, actor, data, hash) "
        "VALUES (:stream, :version, :kind, :schema_version, 0, 'x', :data, :hash)",
        stream=stream,
        version=version,
        kind=kind,
        schema_version=schema_version,
        data=data,
        hash=b"",
    )
