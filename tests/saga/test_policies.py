import re
import textwrap
from datetime import timedelta
from pathlib import Path

import pytest

from orchestrator import Breaker, InvalidInput, Orchestrator, Retry, Saga
from tests.helpers import write

PASTED = """\
retry_policy:
  max_attempts: 3
  backoff: exponential
  initial_delay_ms: 1000
  max_delay_ms: 10000
  jitter: true
  circuit_breaker:
    failure_threshold: 5
    recovery_timeout_ms: 300
"""
AS_TOML = """\
[retry_policy]
max_attempts = 3
backoff = "exponential"
initial_delay = "1s"
max_delay_ms = 10_000
jitter = true

[retry_policy.circuit_breaker]
failure_threshold = 5
recovery_timeout = 0.3
"""


def shop():
    saga = Saga("shop")
    saga.step(lambda ctx: 1 / 0, name="reserve", timeout=7).compensate(lambda ctx, result: None)
    saga.step(lambda ctx: 1, name="charge")
    return saga


def recorded(policies, saga=None):
    """The plan that a new run gets."""
    with Orchestrator(":memory:", sagas=[saga or shop()], policies=policies) as app:
        app.start("shop")
        plan = app.events()[0].data["plan"]
    return plan | {"steps": {step["name"]: step for step in plan["steps"]}}


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("p.yaml", PASTED.encode()),
        ("flat.yml", re.sub("(?m)^ +", "", PASTED).encode()),
        ("indented.yaml", textwrap.indent(PASTED, "      ").encode()),
        ("fenced.yaml", f"```yaml\n{PASTED.replace('expo', 'Expo')}```\n".encode()),
        ("tabs.yaml", PASTED.replace("  ", "\t").encode()),
        ("web.yaml", PASTED.replace(" ", "\xa0").encode()),
        ("windows.txt", PASTED.replace("\n", "\r\n").encode("utf-16")),
        ("p.toml", AS_TOML.encode("utf-8-sig")),
        ("no-suffix", AS_TOML.encode()),
    ],
)
def test_the_common_form_gives_each_step_its_retries_and_a_breaker_of_its_own(name, saved):
    Path(name).write_bytes(saved)

    steps = recorded(Path(name))["steps"]

    for name, step in steps.items():
        assert list(step["do"]["retry"].values()) == [3, 1, 10, "exponential", True]
        assert list(step["breaker"].values()) == [f"shop.{name}", 5, 0.3, "fail"]
    assert (steps["reserve"]["do"]["timeout"], steps["reserve"]["undo"]["retry"]["max_attempts"]) == (7, 10)


def test_a_step_overrides_its_saga_and_that_all_steps_setting_by_setting():
    plan = recorded(
        write(
            "p.yaml",
            """
            max_attempts: 2
            timeout: 1m
            sagas:
              shop:
                run_timeout: 2h
                retry_policy: &quick {max_attempts: 4, max_delay: 500ms}
                circuit_breaker: {name: shop, when_open: wait}
                steps:
                  reserve:
                    timeout: none
                    circuit_breaker: {enabled: no}
                    compensation:
                      retry_policy: {<<: *quick, max_attempts: 50}
            """,
        )
    )

    reserve, charge = plan["steps"].values()
    assert (plan["timeout"], reserve["do"]["timeout"], charge["do"]["timeout"]) == (7_200, None, 60)
    assert list(charge["do"]["retry"].values()) == [4, 0.5, 0.5, "exponential", True]
    assert (reserve["breaker"], list(charge["breaker"].values())) == (None, ["shop", 5, 30, "wait"])
    assert list(reserve["undo"]["retry"].values())[:3] == [50, 0.5, 0.5]


def test_what_a_step_sets_itself_yields_only_to_the_files_entry_for_that_step():
    saga = Saga("shop", timeout=100)
    own = {"retry": Retry(3, 20), "timeout": None, "breaker": Breaker("api", 5)}
    for name in ("kept", "named"):
        saga.step(lambda ctx: 1, name=name, **own).compensate(lambda ctx, result: None, retry=Retry(1))
    wide = {"max_attempts": 7, "max_delay": 5, "jitter": False, "timeout": 9}
    breaker = {"name": "all", "failure_threshold": 1, "when_open": "wait", "enabled": False}
    named = {"max_attempts": 2, "timeout": 8, "circuit_breaker": {"enabled": False}}
    of_saga = {"max_attempts": 6, "steps": {"named": named}}
    file = {**wide, "run_timeout": 1, "circuit_breaker": breaker, "compensation": wide}

    plan = recorded(file | {"sagas": {"shop": of_saga}}, saga)

    kept, named = plan["steps"].values()
    assert list(kept["do"]["retry"].values()) == [3, 20, 20, "exponential", False]
    assert (plan["timeout"], kept["do"]["timeout"], list(kept["breaker"].values())) == (
        100,
        None,
        ["api", 5, 30, "wait"],
    )
    assert (kept["undo"]["retry"]["max_attempts"], kept["undo"]["timeout"]) == (1, 9)
    assert (named["do"]["retry"]["max_attempts"], named["do"]["timeout"], named["breaker"]) == (2, 8, None)
    assert recorded({"sagas": {"shop": {"run_timeout": 1}}}, saga)["timeout"] == 1


def test_a_mapping_or_the_environment_serves_too_and_a_breaker_in_the_code_keeps_its_name(monkeypatch):
    saga = Saga("shop")
    saga.step(lambda ctx: 1, name="call", breaker=Breaker("api", 2))
    step = recorded({"circuit_breaker": {"recovery_timeout": timedelta(minutes=1)}}, saga)["steps"]["call"]
    assert list(step["breaker"].values()) == ["api", 2, 60, "fail"]

    monkeypatch.setenv("ORCHESTRATOR_POLICIES", write("empty.yaml", "# nothing yet\nmax_attempts: 1"))
    with Orchestrator(":memory:") as app:
        assert app.run(shop()).status().steps["reserve"].attempts == 1


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        (
            "p.yaml",
            PASTED.replace("max_attempts", "max_atempts"),
            "line 2: 'max_atempts'.*mean 'max_attempts'",
        ),
        ("p.yaml", PASTED.replace("retry_policy", "retry-policy"), "line 1: .*mean 'retry_policy'"),
        ("p.yaml", PASTED.replace("recovery_timeout_ms", "timeout"), "line 9: .*mean 'recovery_timeout'"),
        ("p.yaml", PASTED.replace("exponential", "exponental"), "line 3: .*mean 'exponential'"),
        ("p.yaml", PASTED.replace(": 3", ": 0"), "line 2: max_attempts must be"),
        ("p.yaml", PASTED + "max_delay: 5s", "line 10: max_delay is set twice"),
        ("p.yaml", PASTED + "retry_policy: {}", "line 10: 'retry_policy' appears twice"),
        ("p.yaml", "\ntimeout: 30sec", "line 2: .*mean '30s'"),
        ("p.yaml", "timeout: 5 minutes", "line 1: .*mean '5m'"),
        ("p.yaml", "name: production", "line 1: 'name' is not a key"),
        ("p.yaml", "initial_delay: 60s\nmax_delay: 1s", "line 2: initial_delay is longer"),
        ("p.yaml", "timeout:", "line 1: timeout needs one value"),
        ("p.yaml", "sagas:\n  shpo:\n    timeout: 1", "line 2: .*mean 'shop'"),
        (
            "p.yaml",
            "sagas:\n  shop:\n    steps:\n      chrage:\n        timeout: 1",
            "line 4: .*mean 'charge'",
        ),
        ("p.yaml", "sagas:\nshop:\ntimeout: 1", "line 1: 'sagas' needs settings under it"),
        ("p.yaml", "a: b: c", "line 1 is not valid YAML"),
        ("p.yaml", "- max_attempts: 3", "line 1: expected settings"),
        ("p.yaml", "retry_policy: &a {retry_policy: *a}", "too deeply"),
        ("p.yaml", "timeout: !!python/object/apply:os.getpid []", "line 1: expected settings"),
        ("p.toml", AS_TOML.replace("jitter", "jiter"), "line 6: .*mean 'jitter'"),
        ("p.toml", AS_TOML + "\n[sagas.shop.steps.chrage]\ntimeout = 1", "line 12: .*mean 'charge'"),
        ("p.toml", "timeout = 30s", "not valid TOML.*line 1"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_the_nearest_name(name, text, said):
    with pytest.raises(InvalidInput, match=f"{name}.*{said}"):
        Orchestrator(sagas=[shop()], policies=write(name, text))
