"""Screen a payment: three assessors vote within 500 ms, or a person reviews it.

    orchestrator run sagas/fraud.py screening --each sagas/payments.csv --id 'payment-{payment_id}'

One of those payments waits for a review. See why, and let compliance settle it:

    orchestrator decision show review/payment-3
    orchestrator decision override review/payment-3 compliance approve --reason "the customer called"
    orchestrator worker sagas/fraud.py --until-idle
"""

import time
from collections.abc import Callable
from decimal import Decimal
from typing import NamedTuple

from pydantic import BaseModel, Field

from orchestrator import Context, Orchestrator, Permanent, Saga

BUDGET_S = 0.5
SANCTIONED = {"Volcano Holdings"}
# From this risk on, an assessor is against the payment, and from the second for freezing its account.
REJECT_AT, FREEZE_AT = 50, 80


class Payment(BaseModel):
    payment_id: str = Field(min_length=1)
    account: str = Field(min_length=1)
    payee: str
    amount: Decimal = Field(gt=0, max_digits=12, decimal_places=2)
    country: str
    tries_today: int = Field(ge=0)


class Assessment(BaseModel):
    risk: int
    reason: str


class Assessor(NamedTuple):
    weight: int
    assess: Callable[[Payment], Assessment]


def by_amount(payment: Payment) -> Assessment:
    return Assessment(risk=min(int(payment.amount / 100), 100), reason=f"the amount is {payment.amount}")


def by_pace(payment: Payment) -> Assessment:
    return Assessment(risk=min(payment.tries_today * 10, 100), reason=f"{payment.tries_today} tries today")


def by_place(payment: Payment) -> Assessment:
    risk = {"DE": 5, "FR": 5, "XX": 95}.get(payment.country)
    if risk is None:
        # Stands in for a look-up that takes longer than the vote does.
        time.sleep(2 * BUDGET_S)
    return Assessment(risk=risk or 30, reason=f"it comes from {payment.country}")


ASSESSORS = {"amount": Assessor(2, by_amount), "pace": Assessor(1, by_pace), "place": Assessor(1, by_place)}

screening = Saga("screening", input=Payment)
Screening = Context[Payment]


@screening.step
def open_review(ctx: Screening) -> str:
    if ctx.facts.get(f"frozen/{ctx.input.account}").value:
        raise Permanent(f"account {ctx.input.account} is frozen")
    return ctx.decisions.vote(
        f"review/{ctx.run_id}",
        voters={name: assessor.weight for name, assessor in ASSESSORS.items()},
        choices=["approve", "reject"],
        timeout=BUDGET_S,
        default="escalate",
        authorities=["compliance"],
        subject=ctx.input,
    ).id


@screening.step(each=lambda ctx: list(ASSESSORS), on_failure="skip")
def assess(ctx: Screening) -> Assessment:
    found = ctx.checkpoint("found", lambda: ASSESSORS[ctx.item].assess(ctx.input), Assessment)
    choice = "reject" if found.risk >= REJECT_AT else "approve"
    ctx.decisions.get(ctx.result(open_review)).cast(ctx.item, choice, reason=found.reason)
    return found


@screening.step(after=[open_review])
def check_sanctions(ctx: Screening) -> None:
    if ctx.input.payee in SANCTIONED:
        review = ctx.decisions.get(ctx.result(open_review))
        review.override("compliance", "reject", reason=f"{ctx.input.payee} is under sanctions")


@screening.step
def verdict(ctx: Screening) -> str:
    """Until this has read the outcome, compliance can override it."""
    return "approve" if ctx.decision(ctx.result(open_review)).choice == "approve" else "reject"


def looks_stolen(ctx: Screening) -> bool:
    risks = [found.risk for found in ctx.result(assess) if found]
    return ctx.result(verdict) == "reject" and max(risks, default=0) >= FREEZE_AT


@screening.step(after=[assess, verdict], when=looks_stolen)
def agree_to_freeze(ctx: Screening) -> bool:
    freezing = ctx.decisions.consensus(
        f"freeze/{ctx.run_id}", members=list(ASSESSORS), proposal="freeze", timeout=30, subject=ctx.input
    )
    for name, found in zip(ASSESSORS, ctx.result(assess), strict=True):
        if found:
            freezing.cast(name, found.risk >= FREEZE_AT, reason=found.reason)
    return bool(ctx.decision(freezing.id).choice == "freeze")


@screening.step(when=lambda ctx: bool(ctx.result(agree_to_freeze)), pivot=True)
def freeze_account(ctx: Screening) -> None:
    ctx.facts.update(f"frozen/{ctx.input.account}", lambda _: True)


@screening.step(after=[verdict, freeze_account])
def answer(ctx: Screening) -> str:
    return ctx.result(verdict) + (", and the account is frozen" if ctx.result(agree_to_freeze) else "")


app = Orchestrator(sagas=[screening], facts={"frozen/*": bool})
