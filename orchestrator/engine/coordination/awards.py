"""Gives an auction's winner a lone task, and takes it away again."""

import os

from orchestrator.engine.runs import unused_stream
from orchestrator.engine.transaction import Transaction
from orchestrator.events.decisions import AuctionOpened, AwardOffered
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.events.types import Payload, Source
from orchestrator.rules.commands import Cancel, Start
from orchestrator.rules.decisions import award
from orchestrator.rules.decisions.state import Award, DecisionState
from orchestrator.saga.program import lone_task
from orchestrator.saga.retry import Retry

# A second attempt is the runner-up's.
_ONCE = Retry(max_attempts=1)


def follow_up(transaction: Transaction, state: DecisionState, actor: str) -> list[Payload]:
    auction = state.opening
    if not isinstance(auction, AuctionOpened) or auction.task is None or state.choice is None:
        return []
    if state.award is None:
        graph = lone_task(auction.task, auction.queue, _ONCE, "compensate", (), state.choice).graph
        stream_id = unused_stream(transaction, f"{state.id}:award:{state.awards + 1}")
        start = Start(
            auction.task, os.urandom(16).hex(), auction.subject, {}, source=Source(auction=state.id)
        )
        transaction.execute(transaction.get_or_begin(stream_id, graph, actor), start, actor)
        return [AwardOffered(bidder=state.choice, run=stream_id.removeprefix(RUN_PREFIX))]
    if state.award.ended:
        return []
    run = transaction.get(RUN_PREFIX + state.award.run).state
    return award.hear(state, auction, state.award, run, transaction.now_us)


def cancel(transaction: Transaction, state: DecisionState, lost: Award, actor: str) -> None:
    stream = transaction.get(RUN_PREFIX + lost.run)
    if stream.state.ended_us is None:
        if state.phase == "withdrawn":
            reason = f"The {state.name} is withdrawn. {state.why}"
        else:
            reason = f"The award of {state.name} has passed from {lost.bidder!r}."
        transaction.execute(stream, Cancel(reason), actor)
