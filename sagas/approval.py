"""Set money aside for an expense, and keep it only if every approver agrees.

The approvers are asked side by side, and each is reminded until they answer. One refusal, or one approver who
never answers, undoes the run and so gives the money back.

    orchestrator run sagas/approval.py approval --id desk \\
        --input '{"what": "a desk", "account": "Alder Bakery", "cents": 45000, "approvers": ["ana", "bo"]}'
    orchestrator signal desk 'verdict of ana' --payload '{"approved": true}'
    orchestrator signal desk 'verdict of bo' --payload '{"approved": false, "reason": "we have one"}'
    orchestrator worker sagas/approval.py --until-idle
"""

import asyncio
from datetime import timedelta

from pydantic import BaseModel, Field

from orchestrator import Context, Orchestrator, Permanent, workflow
from sagas.back_office import back_office, charge, mail

PATIENCE = timedelta(days=2)
REMINDERS = 2


class Expense(BaseModel):
    what: str = Field(min_length=1)
    account: str = Field(min_length=1)
    cents: int = Field(gt=0)
    approvers: set[str] = Field(min_length=1)


class Verdict(BaseModel):
    approved: bool
    reason: str = "no reason given"


@workflow
async def approval(ctx: Context, expense: Expense) -> str:
    await charge.acall(ctx, expense.account, expense.cents)
    approvers = sorted(expense.approvers)
    await asyncio.gather(*(ask(ctx, approver, expense.what) for approver in approvers))
    return f"approved by {' and '.join(approvers)}"


async def ask(ctx: Context, approver: str, what: str) -> None:
    """Returns once this approver has agreed, and otherwise raises."""
    for text in (f"Please approve {what}.", *[f"Reminder: please approve {what}."] * REMINDERS):
        await mail.acall(ctx, approver, text)
        try:
            verdict = await ctx.await_for(f"verdict of {approver}", timeout=PATIENCE, type=Verdict)
        except TimeoutError:
            continue
        if verdict.approved:
            return
        raise Permanent(f"{approver} refused: {verdict.reason}")
    raise Permanent(f"{approver} did not answer")


app = Orchestrator(sagas=[approval], lifespan=back_office)
