"""Turns a scenario's description of a saga into a real `Saga`."""

from orchestrator import Breaker, Retry, Saga
from tests.simulator.actors.steps import Steps


def build(world, described):
    steps = Steps(world, described)
    saga = Saga(
        described["name"],
        version=described["version"],
        timeout=described["timeout"],
        grace=described["grace"],
    )
    for step in described["steps"]:
        options, undo = _step_options(step, steps), step["undo"]
        if step["remote"]:
            saga.remote(step["name"], compensate=undo is not None, **options)
            continue
        declared = saga.step(steps.forward(step), name=step["name"], **options)
        if undo is not None:
            declared.compensate(steps.undo(undo), unfinished=undo["unfinished"], **action_options(undo))
    for name, hook in described["hooks"].items():
        getattr(saga, name)(steps.hook(hook), **action_options(hook))
    return saga


def retry_of(action):
    return Retry(max_attempts=action["attempts"], initial_delay=action["delay"], max_delay=0.5)


def action_options(action):
    return {
        "queue": action["queue"],
        "retry": retry_of(action),
        "timeout": action["timeout"],
        "requires": action["tags"],
    }


def _step_options(step, steps):
    policy = step["on_failure"]
    return action_options(step) | {
        **steps.preparation(step),
        "after": step["after"],
        "priority": step["priority"],
        "pivot": step["pivot"],
        "on_failure": steps.fallback(step) if policy == "fallback" else policy,
        "breaker": breaker_of(step),
    }


def breaker_of(step):
    if not (when_open := step["breaker"]):
        return None
    return Breaker(
        "service", failure_threshold=step["trips_after"], recovery_timeout=0.4, when_open=when_open
    )
