"""Our one kind of message, and the Dramatiq queues that carry it."""

import re
from hashlib import sha256

from dramatiq import Broker, Message

ACTOR = "orchestrator.wake"

_PLAIN = re.compile(r"[A-Za-z0-9_-]{1,100}")


def queue_for(queue: str) -> str:
    """Never a user's own Dramatiq queue, whose consumers discard the messages of actors that they lack."""
    return f"orchestrator.{queue if _PLAIN.fullmatch(queue) else sha256(queue.encode()).hexdigest()[:16]}"


def send(broker: Broker, queue: str) -> None:
    broker.declare_queue(queue_for(queue))
    broker.enqueue(Message(queue_name=queue_for(queue), actor_name=ACTOR, args=(), kwargs={}, options={}))
