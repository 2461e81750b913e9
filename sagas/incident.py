"""Three peers mend a broken service, with no manager. An alert is a marker, and that alone sets them off.

    python -m sagas.incident [crash|hang|upstream|config]

That starts a real process, and breaks it. The peers restart it after a crash or a hang. They cannot agree
when only its upstream is gone, and a restart fails on a bad config: both go to `orchestrator escalations`.
The service's folder is `INCIDENT_DIR` (default: `incident-data`).
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel

from orchestrator import Context, Fact, Orchestrator, Retry, Saga, Trigger
from sagas.storefront import FAULTS, Storefront

AGREE_WITHIN_S = 30
# Longer than all the attempts of a restart, so that no second peer begins one meanwhile.
RESTART_TTL_S = 300


class Finding(BaseModel):
    restart: bool
    reason: str


def storefront() -> Storefront:
    return Storefront(Path(os.environ.get("INCIDENT_DIR", "incident-data")))


def from_outside(service: Storefront) -> Finding:
    complaint = service.complaint()
    return Finding(restart=complaint is not None, reason=complaint or "it answers")


def by_its_pulse(service: Storefront) -> Finding:
    if service.has_pulse():
        return Finding(restart=False, reason="its process is alive and working")
    return Finding(restart=True, reason="its process hangs" if service.pid() else "its process is gone")


def by_its_log(service: Storefront) -> Finding:
    line = service.last_logged()
    return Finding(restart="upstream" not in line, reason=f"its log ends with: {line}")


PEERS = {"prober": from_outside, "medic": by_its_pulse, "reader": by_its_log}

watch = Saga("watch")


@watch.step
def probe(ctx: Context) -> str | None:
    """It only leaves a marker. Schedule it, or write `alerts/storefront` from any monitor."""
    if complaint := ctx.checkpoint("complaint", storefront().complaint):
        ctx.facts.update("alerts/storefront", lambda _: complaint)
    return complaint


def incident_of(alert: Fact[str]) -> str:
    return f"incidents/{alert.key.removeprefix('alerts/')}/{alert.version}"


def peer(name: str, examine: Callable[[Storefront], Finding]) -> Saga:
    saga = Saga(name, input=Fact[str])

    @saga.step
    def diagnose(ctx: Context[Fact[str]]) -> Finding:
        # Whichever peer comes first opens it, and so starts the clock.
        agreement = ctx.decisions.consensus(
            incident_of(ctx.input),
            members=list(PEERS),
            proposal="restart",
            timeout=AGREE_WITHIN_S,
            subject=ctx.input.value,
        )
        found = ctx.checkpoint("found", lambda: examine(storefront()), Finding)
        agreement.cast(name, found.restart, reason=found.reason)
        return found

    # A peer that has won the marker must not drop out unnoticed: the others have stood back.
    @saga.step(on_failure="escalate")
    def volunteer(ctx: Context[Fact[str]]) -> bool:
        incident = incident_of(ctx.input)
        if ctx.decision(incident).choice != "restart":
            return False
        is_first = ctx.markers.claim(incident, name, ttl=RESTART_TTL_S).winner == name
        return is_first and ctx.facts.get(incident).value is None

    @saga.step(
        when=lambda ctx: ctx.result(volunteer),
        pivot=True,
        retry=Retry(2, initial_delay=0.2),
        on_failure="escalate",
    )
    def restart(ctx: Context[Fact[str]]) -> None:
        ctx.checkpoint("restarted", storefront().restart)
        ctx.facts.update(incident_of(ctx.input), lambda _: f"restarted by {name}")

    return saga


app = Orchestrator(
    sagas=[watch],
    triggers=[Trigger(peer(name, examine), on="alerts/*") for name, examine in PEERS.items()],
    facts={"alerts/*": str},
)


def drill(fault: str) -> None:
    service = storefront()
    service.install()
    try:
        service.restart()
        service.suffer(fault)
        print(f"Alert: {app.run(watch).result()}")
        app.work(until_idle=True)
        incident = incident_of(app.facts.get("alerts/storefront"))
        for remark in app.decisions.get(incident).explain():
            print(f"  {remark.by or '*'} {remark.what}" + (f": {remark.reason}" if remark.reason else ""))
        print(f"Now {service.complaint() or 'it is well'}: {app.facts.get(incident).value or 'not mended'}.")
        for each in app.escalations():
            print(f"For the person on call: {each.report['error']['message']}")
            print(f"  orchestrator escalations {each.id}")
    finally:
        service.stop()


if __name__ == "__main__":
    if sys.argv[2:] or (chosen := (sys.argv[1:] or ["crash"])[0]) not in FAULTS:
        sys.exit(f"Name one fault: {', '.join(FAULTS)}.")
    drill(chosen)
