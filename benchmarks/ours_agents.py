"""The counting agent with `SagaDurability`. Its tool is a "plain" function or a "step"."""

import asyncio
import sys

from sqlalchemy import text

from benchmarks.agent_conversations import PROMPT, add_one, added_ms, check_recorded, counting_agent
from benchmarks.contender import check_durable, serve
from orchestrator import Context, Orchestrator, step, workflow
from orchestrator.integrations.pydantic_ai import SagaDurability, tool
from orchestrator.store.statement_builders import Statement


@step(name="add_one")
async def add_one_step(ctx: Context, value: int) -> int:
    return value + 1


url, kind = sys.argv[1:]
plain = counting_agent()
durable = counting_agent(tool(add_one_step) if kind == "step" else add_one, SagaDurability())


@workflow
async def converse(ctx: Context) -> str:
    return (await durable.run(PROMPT)).output


def latency(count: int) -> float:
    return added_ms(
        count, lambda: app.start(converse).result(), lambda: loop.run_until_complete(plain.run(PROMPT)).output
    )


def ask(sql: str) -> object:
    return app._runtime.database.write(lambda writer: writer.rows(Statement(text(sql)))[0][0])


app, loop = Orchestrator(url, sagas=[converse]), asyncio.new_event_loop()
check_durable(url, ask)
check_recorded(sum(each.type in ("Checkpointed", "StepCalled") for each in app.run(converse).events()), 2)
with app.worker():
    serve(latency)
app.close()
