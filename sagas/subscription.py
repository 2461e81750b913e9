"""Bill a customer every month, for as many years as they stay, under one run id.

A payment that fails is tried again after a reminder, three times, and then the subscription lapses. The
signal `card` changes the account to charge, and `stop` ends the subscription.

    orchestrator start sagas/subscription.py subscription --id ana \\
        --input '{"email": "ana@example.com", "account": "Dogwood Deli", "cents": 30000}'
    orchestrator worker sagas/subscription.py &
    orchestrator published ana standing
    orchestrator signal ana card --payload '"Alder Bakery"'
"""

from calendar import monthrange
from datetime import datetime, timedelta
from typing import Literal

from pydantic import AwareDatetime, BaseModel, Field

from orchestrator import Context, Orchestrator, StepFailed, workflow
from sagas.back_office import back_office, charge, mail

# How long the customer has after each reminder.
DUNNING = timedelta(days=3), timedelta(days=5), timedelta(days=7)


class Plan(BaseModel):
    email: str = Field(min_length=1)
    account: str = Field(min_length=1)
    cents: int = Field(gt=0)
    since: AwareDatetime | None = None
    months_paid: int = Field(default=0, ge=0)


@workflow
def subscription(ctx: Context, plan: Plan) -> str:
    plan.since = plan.since or ctx.now()
    standing = collect(ctx, plan)
    if standing == "paid":
        # From here on, not even an operator's cancel refunds this month.
        ctx.commit()
        plan.months_paid += 1
        renews = months_after(plan.since, plan.months_paid)
        ctx.set_labels(months_paid=plan.months_paid, renews=renews)
        ctx.publish("standing", "paid")
        mail(ctx, plan.email, f"Thank you. Month {plan.months_paid} is paid.")
        while (heard := listen(ctx, plan, renews - ctx.now())) == "card":
            pass
        if heard is None:
            ctx.continue_as_new(plan)
        standing = "stopped"
    ctx.publish("standing", standing)
    mail(ctx, plan.email, f"Your subscription has {standing}.")
    return standing


def collect(ctx: Context, plan: Plan) -> Literal["paid", "stopped", "lapsed"]:
    """Charges for one month. A new card is tried at once."""
    for patience in (*DUNNING, None):
        try:
            charge(ctx, plan.account, plan.cents)
        except StepFailed as failed:
            if patience is None:
                break
            ctx.publish("standing", "overdue")
            mail(ctx, plan.email, f"Your payment failed: {failed.error.message}.")
        else:
            return "paid"
        if listen(ctx, plan, patience) == "stop":
            return "stopped"
    return "lapsed"


def listen(ctx: Context, plan: Plan, patience: timedelta) -> str | None:
    """Returns the name of the customer's next signal, or None if there is none in that time."""
    try:
        heard = ctx.select("card", "stop", timeout=patience, types={"card": str})
    except TimeoutError:
        return None
    if heard.source == "card":
        plan.account = heard.value
    return str(heard.source)


def months_after(since: datetime, months: int) -> datetime:
    """Counts from the first day, so a plan of 31 January renews on 28 February and then on 31 March."""
    year, month = divmod(since.year * 12 + since.month - 1 + months, 12)
    return since.replace(year=year, month=month + 1, day=min(since.day, monthrange(year, month + 1)[1]))


app = Orchestrator(sagas=[subscription], lifespan=back_office)
