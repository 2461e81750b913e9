"""Requests made up from the OpenAPI document."""

import os

import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error

from tests.helpers import declined, drained, one_step
from tests.http.carts import carts
from tests.http.servers import TOKEN, for_agents

EXAMPLES = int(os.environ.get("ORCHESTRATOR_TEST_SEEDS", 10))


def test_no_request_gets_a_5xx(serve, make_app, monkeypatch):
    monkeypatch.setattr("orchestrator.http.parameters.MAX_WAIT_S", 0)
    http = serve(app := make_app(for_agents(name="x"), entities=[carts("x")]))
    drained(app, one_step(declined, on_failure="escalate"), id="x")
    app.decisions.vote("x", voters=["admin", "x"], timeout=3600, default="x", authorities=["admin"])
    app.enqueue("x")
    app.run(one_step(lambda ctx: ctx.ask("x", type=list[int]).value, name="asking"))
    # Made-up ids would all be 404, so every other request names what is there.
    there = {"claims": http.do("/claims")["id"], "escalations": app.escalations()[0].id}
    there["questions"] = app.questions()[0].id
    schema = schemathesis.openapi.from_dict(http.read(f"{http.root}/openapi.json"))
    operations, statuses = [each.ok() for each in schema.get_all_operations()], set()
    assert len(operations) > 50

    for operation in operations:

        @seed(8)
        @settings(
            max_examples=EXAMPLES,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(
            st.one_of(*(operation.as_strategy(generation_mode=mode) for mode in GenerationMode)),
            st.booleans(),
        )
        def ask(case, is_there):
            if is_there and case.path_parameters:
                real = there.get(case.path.split("/")[3], "x")
                case.path_parameters = dict.fromkeys(case.path_parameters, real)
            answer = case.call(base_url=http.root, headers={"Authorization": f"Bearer {TOKEN}"})
            case.validate_response(answer, checks=[not_a_server_error])
            statuses.add(answer.status_code)

        ask()

    assert {200, 201, 404, 422} <= statuses
    assert app.verify().ok
