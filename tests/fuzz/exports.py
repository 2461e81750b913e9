"""A small log with most kinds of event, and the means to edit its export and seal that again."""

import copy
import json
from contextlib import suppress
from itertools import groupby

from orchestrator import Breaker, LeaseLost, Permanent, Queue, Retry, RetryAfter, Saga, Trigger
from orchestrator.events.decoding import EVENT_TYPES
from orchestrator.events.envelope import Record, chain_hash
from orchestrator.events.export_lines import ascii_line
from orchestrator.events.plan import Plan
from orchestrator.maintenance import export_file

YEARS = 3_000_000_000
order, waiter, family = Saga("order", timeout=YEARS), Saga("waiter"), Saga("family")


@order.step(retry=Retry(2), timeout=60, breaker=Breaker("depot", 1))
def reserve(ctx):
    if ctx.input == "busy" and ctx.fence == 1:
        raise RetryAfter(1)
    return ctx.checkpoint("truck", lambda: 7) / (ctx.input != "flaky")


@reserve.compensate(retry=Retry(1))
def release(ctx, result):
    if ctx.input == "stuck" and ctx.attempt == 1:
        raise Permanent("closed")


@order.step(each=lambda ctx: [0, 1], key=lambda ctx: "k", retry=Retry(1), on_failure=lambda ctx, error: 0)
def pack(ctx):
    ctx.emit("Packed", {})
    return 1 / (ctx.item + (ctx.input != "odd"))


@order.step(pivot=True)
def charge(ctx):
    if ctx.input in ("declined", "stuck"):
        raise Permanent("declined")


order.on_end(lambda ctx, status: None)
waiter.step(
    lambda ctx: (
        [ctx.sleep("nap", 1), ctx.wait_for("go"), ctx.wait_for_fact("price"), ctx.decision("vote")] and 1
    ),
    name="wait",
)
family.step(lambda ctx: ctx.call("child", *ctx.input), name="manage")
SETTINGS = {
    "sagas": [order, waiter, family],
    "queues": [Queue("agents", concurrency=9, rate="1000/s")],
    "triggers": [Trigger(waiter, on="stock/*")],
}


def _orders(*inputs):
    def scene(app, clock):
        for each in inputs:
            app.start(order, each, id=each, labels={"kind": each})
            app.drain()

    return scene


def _compacted(app, clock):
    app.start(family, ["order", "declined"], id="family")
    app.drain()
    app.compact(0)


def _waits(app, clock):
    app.start(family, ["waiter", None], id="family")
    app.facts.put("stock/ink", 3, expected_version=0)
    app.drain()
    clock.tick(2)
    app.get(app.runs(parent="family")[0].id).signal("go", id="once")
    app.drain()


def _agents(app, clock):
    for name in ("late", "held", "ready"):
        app.enqueue(name, id=name, queue="agents", assign="ana")
    late = app.claim("agents", worker="ana")
    clock.tick(31)
    app.claim("agents", worker="ben").complete(1)
    with suppress(LeaseLost):
        late.complete(2)
    clock.tick(1)
    app.claim("agents", worker="ben", lease=YEARS)
    app.get("ready").cancel()
    app.enqueue("ready", id="new", queue="agents")


def _decisions(app, clock):
    app.decisions.vote("vote", voters=["ana", "ben", "cy"], timeout=YEARS, default="no").cast("ana", "go")
    app.decisions.consensus("plan", members=["ana", "ben"], proposal=1, timeout=5).cast("ana", True)
    auction = app.decisions.auction("load", timeout=5, bidders=["ana", "ben"], task="haul", queue="agents")
    auction.bid("ana", 1)
    auction.bid("ben", 2, pallets=3)


def _registers(app, clock):
    app.markers.claim("dock", "ana", ttl=YEARS)
    app.markers.claim("dock", "ben", ttl=5)
    app.schedule("nightly", waiter, cron="0 3 1 1 *", timezone="Europe/Berlin")
    app.tokens.create("robot", ["read"])
    app.facts.put("price", 1, expected_version=0)
    app.pause("default")


SCENES = {
    **{name: _orders(name) for name in ("odd", "stuck", "declined")},
    "retries": _orders("busy", "flaky"),
    "compacted": _compacted,
    "waits": _waits,
    "agents": _agents,
    "decisions": _decisions,
    "registers": _registers,
}
ODD_VALUES = [
    *(None, True, False, 0, 1, 2, 3, -1, 99, 0.5, -0.5, 2**31 - 1, 2**31, 10**9, 2**63, 1e18, 1e308),
    *(float("nan"), float("inf"), "", "x", "a\0b", "é" * 3_000, "0" * 64, [], [1], ["x"], {}, {"x": "y"}),
    {"$artifact": "0" * 64},
]


def parsed(export):
    """The header, the events with their data as values, and the files."""
    header, *lines, _ = map(json.loads, export.splitlines())
    events = [line | {"data": json.loads(line["data"])} for line in lines if "stream" in line]
    return header, events, [line for line in lines if "file" in line]


def edit(chance, events):
    """Changes one thing, in place, and says what."""
    event, other = chance.choice(events), chance.choice(events)
    at, said = events.index(event), f"{event['stream']} {event['version']} {event['type']}"
    kind = chance.choice(["value"] * 8 + ["envelope"] * 2 + ["drop", "cut", "copy", "swap", "stream"])
    if kind == "value":
        holder, key = chance.choice(_places(event["data"], EVENT_TYPES.get(str(event["type"]))) or [({}, "")])
        alike = [held[name] for each in events for held, name in _places(each["data"]) if name == key]
        holder[key] = copy.deepcopy(chance.choice(alike if alike and chance.random() < 0.4 else ODD_VALUES))
        return f"{said}: {key} = {holder[key]!r:.40}"
    if kind == "envelope":
        key = chance.choice(["position", "type", "type", "schema_version", "at_us", "actor", "cause"])
        event[key] = chance.choice([other[key], other[key], 2**57 - 1, chance.choice(ODD_VALUES)])
        return f"{said}: its {key} = {event[key]!r:.40}"
    own = [each for each in events if each["stream"] == event["stream"]]
    if kind == "stream":
        stream = event["stream"]
        name = chance.choice(
            [other["stream"], stream + "\0", stream + "é" * 3_000, stream.partition(":")[0] + ":"]
        )
        name = chance.choice([name, other["stream"].partition(":")[0] + ":new"])
        for each in own:
            each["stream"] = name
        if chance.random() < 0.8:
            events.sort(key=lambda each: each["stream"])
        return f"{said}: its stream is {name!r:.40}"
    if kind == "swap":
        other = chance.choice(own)
        for key in ("type", "data"):
            event[key], other[key] = other[key], event[key]
    elif kind == "copy":
        for each in events:
            each["position"] += each["position"] > event["position"]
        other = chance.choice([other, event, chance.choice(own)])
        content = {"type": other["type"], "data": copy.deepcopy(other["data"])}
        events.insert(at + 1, event | content | {"position": event["position"] + 1})
    elif len(events) > len(own):
        del events[at : at + 1 if kind == "drop" else events.index(own[-1]) + 1]
    return f"{said}: {kind}, with {other['stream']} {other['version']} {other['type']}"


def _places(value, kind=None):
    """With `kind`, also its fields that were left out for having their default."""
    keys = dict.fromkeys([*value, *(kind.model_fields if kind else ())]) if type(value) is dict else None
    keys = range(len(value)) if type(value) is list else keys or ()
    inner = value.values() if type(value) is dict else value if type(value) is list else ()
    return [*((value, key) for key in keys), *(place for each in inner for place in _places(each))]


def sealed(header, events, files, *, rename_plans=True):
    """An export whose versions, hashes, checks and counts are all right, whatever its events say."""
    check = export_file.checksum_of_control_line(export_file.Header(**header), 0)
    lines, names = [header | {"check": check}], _plan_names(events) if rename_plans else {}
    for stream, own in groupby(events, lambda event: event["stream"]):
        version, previous = 0, b""
        for event in own:
            data, version = json.dumps(event["data"], separators=(",", ":"), ensure_ascii=False), version + 1
            for old, new in names.items():
                stream, data = stream.replace(old, new), data.replace(old, new)
            if event["type"] == "RunSnapshot":
                with suppress(KeyError, TypeError, ValueError):
                    version, previous = event["data"]["through"] + 1, bytes.fromhex(event["data"]["hash"])
            line = event | {"stream": stream, "version": version, "data": data}
            previous = chain_hash(previous, [line[name] for name in Record._fields[1:9]])
            with suppress(TypeError, ValueError, OverflowError):
                check = export_file.checksum_of_event(Record(line["position"], *[None] * 8, previous), check)
            lines.append(line | {"hash": previous.hex(), "check": check})
    for frame in (
        *(export_file.FileLine(**file) for file in files),
        export_file.Trailer(events=len(events), files=len(files)),
    ):
        check = export_file.checksum_of_control_line(frame, check)
        lines.append(frame.model_dump() | {"check": check})
    return b"".join(map(ascii_line, lines))


def _plan_names(events):
    """A plan is named by its hash, so an edited one needs a new name."""
    names = {}
    for event in events:
        if event["type"] == "PlanRecorded" and len(old := event["stream"].removeprefix("plan:")) == 32:
            with suppress(KeyError, ValueError):
                names[old] = Plan.model_validate(event["data"]["plan"]).digest()
    return names
