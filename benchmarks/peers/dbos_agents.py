"""The counting agent with `DBOSDurability`, in a workflow that is called directly, which is DBOS's fastest.

DBOS does not record a "plain" tool, so a recovery calls it again. It records a tool that is a "step".
"""

import asyncio
import sqlite3
import sys
from contextlib import closing

from dbos import DBOS, SetWorkflowID
from dbos._dbos import _get_dbos_instance
from pydantic_ai.durable_exec.dbos import DBOSDurability

from benchmarks.agent_conversations import PROMPT, add_one, added_ms, check_recorded, counting_agent
from benchmarks.contender import check_durable, serve

url, kind = sys.argv[1:]
if url.startswith("sqlite"):
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
DBOS(config={"name": "benchmark", "system_database_url": url, "enable_otlp": False, "log_level": "ERROR"})
plain = counting_agent()
durable = counting_agent(DBOS.step()(add_one) if kind == "step" else add_one, DBOSDurability())


@DBOS.workflow()
async def converse() -> str:
    return (await durable.run(PROMPT)).output


def latency(count: int) -> float:
    return added_ms(
        count,
        lambda: loop.run_until_complete(converse()),
        lambda: loop.run_until_complete(plain.run(PROMPT)).output,
    )


loop = asyncio.new_event_loop()
DBOS.launch()
with _get_dbos_instance()._sys_db.engine.connect() as own:
    check_durable(url, lambda sql: own.exec_driver_sql(sql).scalar())
with SetWorkflowID("first"):
    loop.run_until_complete(converse())
check_recorded(len(DBOS.list_workflow_steps("first")), 2 if kind == "step" else 1)
serve(latency)
DBOS.destroy()
