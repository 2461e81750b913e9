import hashlib
import json
import shutil
import threading
from pathlib import Path

import fsspec
import pytest
from pydantic import BaseModel

from orchestrator import InvalidInput, Orchestrator, Saga, StoreError
from tests.helpers import declined, drained, one_step

TEXT = "é" * 200_000


class Report(BaseModel):
    text: str


@pytest.fixture(autouse=True)
def _named_folders():
    """Each of these tests names its own, or none."""


def log_bytes(sql):
    return sum(len(data) for (data,) in sql("SELECT data FROM orchestrator_events"))


def test_a_large_result_is_a_file_and_reaches_every_reader_whole(make_app, sql):
    saga, seen = Saga("saga"), []

    @saga.step
    async def write(ctx) -> Report:
        return Report(text=TEXT)

    write.compensate(lambda ctx, result: seen.append(result))
    saga.step(lambda ctx: TEXT if ctx.item else "small", name="items", each=lambda ctx: [0, 1])
    parent = one_step(lambda ctx: seen.append(ctx.call("child", saga)), name="parent")
    parent.step(declined)
    app = make_app(saga, parent, artifacts="large")

    run = drained(app, saga)
    drained(app, parent)

    reference = run.status().steps["write"].result
    content = next(Path("large").glob(f"*/{reference['$artifact']}.json")).read_bytes()
    assert reference == {"$artifact": hashlib.sha256(content).hexdigest(), "bytes": len(content)}
    assert json.loads(content) == make_app().artifact(reference) == {"text": TEXT}
    assert (run.result(of=write), make_app().get(run.id).result()) == (Report(text=TEXT), ["small", TEXT])
    assert seen == [["small", TEXT], Report(text=TEXT)]
    assert len(list(Path("large").glob("*/*"))) == 2
    assert log_bytes(sql) < 20_000


def test_outside_agents_give_and_get_large_results_through_any_file_system(make_app, sql, tmp_path):
    saga = Saga("saga")
    saga.remote("first", compensate=True)
    saga.remote("second")
    make_app(saga).start(saga)

    first = make_app(artifacts=f"memory://{tmp_path.name}").claim(worker="agent")
    first.complete(TEXT)
    first.complete(TEXT)
    second = make_app().claim(worker="agent")
    second.fail("no", permanent=True)

    assert second.results["first"] == make_app().claim(worker="agent").result == TEXT
    assert len(fsspec.filesystem("memory").find(tmp_path.name)) == 1
    assert log_bytes(sql) < 10_000


@pytest.mark.parametrize("result", [{"$artifact": "a" * 64, "bytes": 1}, [1, {"$artifact": "a" * 64}]])
def test_a_result_that_looks_like_a_reference_stays_itself(make_app, result):
    app = make_app()
    assert app.run(one_step(lambda ctx: result)).result() == result
    with Orchestrator(":memory:") as copy:
        app.export("all.jsonl")
        copy.import_("all.jsonl")
        assert copy.get(app.runs()[0].id).result() == result
    drained(app, one_step(declined, name="stuck", on_failure="escalate"))

    with pytest.raises(InvalidInput, match="cannot have the key"):
        app.escalations()[0].resolve("complete", by="ana", reason="by hand", result=result)
    assert app.verify().faults == []


def test_a_missing_artifact_escalates_until_it_is_back(make_app):
    saga = one_step(lambda ctx: TEXT)
    saga.step(lambda ctx: ctx.wait_for("go") or len(ctx.result("step")), name="measure")
    app = make_app(saga, artifacts="large")
    run = drained(app, saga)
    Path("large").rename("away")

    run.signal("go")
    app.drain()
    assert run.status().status == "escalated"
    assert "is missing or damaged" in run.status().error.message

    Path("away").rename("large")
    app.escalations()[0].resolve("retry", by="ana", reason="restored")
    app.drain()
    assert run.result(0) == len(TEXT)
    shutil.rmtree("large")
    with pytest.raises(StoreError, match="ORCHESTRATOR_ARTIFACTS"):
        run.result(of="step")


def test_where_no_file_can_be_written_a_result_goes_into_the_log(make_app):
    Path("file").touch()
    app = make_app(artifacts="file/large")
    saga = one_step(lambda ctx: "x" * ctx.input)

    for size in (300_000, 5_000_000):
        assert app.run(saga, size).status().steps["step"].result == "x" * size


def test_a_server_keeps_every_result_in_the_log_until_a_folder_is_named(app, make_app, backend):
    saga = one_step(lambda ctx: "x" * ctx.input)

    sizes = [300_000, 5_000_000]
    runs = [app.run(saga, size) for size in sizes]

    assert {type(run.status().steps["step"].result) for run in runs} == {dict if backend == "sqlite" else str}
    assert [len(make_app().get(run.id).result()) for run in runs] == sizes
    assert not Path("orchestrator-artifacts").exists()
    make_app(artifacts="large").run(saga, 300_000)
    make_app().run(saga, 5_000_001)
    assert len(list(Path("large").glob("*/*"))) == 2


def test_a_short_outage_of_the_folder_is_sat_out(make_app):
    saga = one_step(lambda ctx: TEXT)

    @saga.step
    def measure(ctx):
        [file] = Path("large").glob("*/*")
        file.rename("away")
        # A link to itself fails as an unreachable folder does: with an error, and not as absent.
        file.symlink_to(file.name)
        threading.Timer(0.05, Path("away").replace, [file]).start()
        return len(ctx.result("step"))

    status = make_app(artifacts="large").run(saga).status()

    assert (status.status, status.steps["measure"].result) == ("completed", len(TEXT))
