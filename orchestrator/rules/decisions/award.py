"""What an auction makes of the lone task that it has pinned to its winner."""

from orchestrator.durations import in_words
from orchestrator.events.decisions import AuctionOpened, AwardAccepted, AwardEnded, AwardLost
from orchestrator.events.types import Payload
from orchestrator.rules.decisions.state import Award, DecisionState
from orchestrator.rules.state import RunState


def hear(
    state: DecisionState, auction: AuctionOpened, award: Award, run: RunState, now_us: int
) -> list[Payload]:
    """The task has one attempt, so its run is undone when its holder fails or dies."""
    [task], bidder = run.tasks.values(), award.bidder
    if task.starts and not award.accepted:
        return [AwardAccepted(bidder=bidder)]
    if run.undone == "compensated" and run.error is not None:
        return [AwardLost(bidder=bidder, why=f"Its task failed: {run.error.type}: {run.error.message}")]
    if run.ended_us is not None:
        return [AwardEnded(bidder=bidder, status=run.outcome)]
    if task.phase == "ready" and task.fence:
        return [AwardLost(bidder=bidder, why="It handed its task back.")]
    if state.is_due(now_us):
        why = f"It did not claim its task within {in_words(auction.accept_within)}."
        return [AwardLost(bidder=bidder, why=why)]
    return []
