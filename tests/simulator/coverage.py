"""Names what a simulation has really reached, by its log, its calls and its faults."""

import json

# The fields by whose values events of one type are told apart.
_KINDS = {
    "TaskEnqueued": ("role",),
    "TaskFailed": ("then", "fault"),
    "TaskEscalated": ("why",),
    "TaskDeferred": ("scope",),
    "EscalationResolved": ("action",),
    "WaitStarted": ("kind",),
    "WaitEnded": ("outcome",),
    "Spent": ("refused",),
    "ChildTold": ("order",),
    "RunEnded": ("status",),
}


def reached_in(evidence):
    found = {*evidence.reached, "server" if evidence.scenario["server"] else "one writer"}
    compacted = set()
    for row in evidence.tape:
        found.add(row[3])
        if row[1] in compacted:
            found.add(f"{row[3]} after a snapshot")
        if row[3] == "RunSnapshot":
            compacted.add(row[1])
        if row[3] in ("ChunksWritten", "ChunksRetracted", "Spent"):
            found.add(f"{row[3]} {'inside' if json.loads(row[8]).get('within') else 'outside'} a checkpoint")
        if row[3] == "WaitStarted" and '"question":' in row[8] and json.loads(row[8]).get("role") == "wait":
            found.add("concurrent question")
        if fields := _KINDS.get(row[3]):
            data = json.loads(row[8])
            found.update(f"{row[3]} {data[name]}" for name in fields if name in data)
    return found
