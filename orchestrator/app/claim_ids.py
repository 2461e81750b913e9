"""A claim's id says where its TaskClaimed is, and has a secret whose hash that event holds.

So any process can act on one, and nobody can make one up, even with the whole log to read.
"""

import json
import re
import secrets
from hashlib import sha256

from orchestrator.app.held import Held, Hold
from orchestrator.app.runtime import Runtime
from orchestrator.errors import NotFound
from orchestrator.events.envelope import Record
from orchestrator.events.types import TaskClaimed
from orchestrator.events.upcasting import decode
from orchestrator.store import heartbeats, log
from orchestrator.store.connection import Connection
from orchestrator.store.database import Database
from orchestrator.workers.settings import for_agent

_ID = re.compile(r"([0-9]{1,18})-([1-9][0-9]{0,8})-([0-9a-f]{32})")


def new_secret() -> str:
    return secrets.token_hex(16)


def proof_of(secret: str) -> str:
    return sha256(secret.encode()).hexdigest()[:32]


def written(origin: int, version: int, secret: str) -> str:
    return f"{origin}-{version}-{secret}"


def find(runtime: Runtime, database: Database, claim_id: str) -> Held:
    """One that was lost is found too, so that its late result is kept."""
    unknown = NotFound("No claim has this id. Use the `id` that came with the claim, exactly as it was.")
    if (match := _ID.fullmatch(claim_id)) is None:
        raise unknown
    version = int(match[2])

    def read(connection: Connection) -> tuple[Record | None, str]:
        record = log.in_stream_of(connection, int(match[1]), version)
        worker = record and getattr(decode(record), "worker", None)
        beat = heartbeats.latest(connection, worker) if worker else None
        return record, beat.tags if beat else "[]"

    record, tags = database.read(read)
    if record is not None and record.version > version:
        record = runtime.host.storage.archive.covered_by(record)[version - 1]
    event = None if record is None else decode(record)
    if record is None or not isinstance(event, TaskClaimed) or event.proof != proof_of(match[3]):
        raise unknown
    hold = Hold(record.stream, event.task, event.step, event.fence, event.attempt, record.at_us, record.actor)
    return Held(runtime, for_agent(event.worker, event.queue, event.lease, json.loads(tags)), hold)
