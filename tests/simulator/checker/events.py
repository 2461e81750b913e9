"""Reads the log's rows, the archived ones too."""

import gzip
import json
from math import inf
from types import MappingProxyType, SimpleNamespace

_COLUMNS = ("position", "stream", "version", "type", "schema_version", "at_us", "actor", "cause", "data")


class Event:
    """Its data are its attributes. The log leaves out those that have these defaults."""

    task = index = of = undoes = child = seconds = signal = topic = key = id = run = None
    arguments = call = function = budget = overrun = None
    input = result = payload = choice = lineage = source = None
    role, fault, queue, scope, reason = "do", "error", "default", "task", ""
    within = ""
    attempt = 1
    checkpoints = unconsumed = MappingProxyType({})
    delay = retry_in = after_version = version = 0
    revoked = gated = outside = detached = continues = refused = False
    children = after = emitted = calls = names = signals = forgets = ()

    def __init__(self, row, commit):
        self.__dict__ = json.loads(row[8])
        self.pos, self.stream, self.seq, self.what, _, self.at, self.actor = row[:7]
        self.commit = commit

    def is_with(self, other):
        """Whether it has happened by the end of the other's commit."""
        return self.pos <= other.commit.last


class _Never(Event):
    """Comes after all that has happened."""

    pos = at = inf
    what = None
    commit = SimpleNamespace(at=inf, last=inf)

    def __init__(self):
        pass

    def __bool__(self):
        return False


NEVER = _Never()


def micros(seconds):
    return round(seconds * 1_000_000)


def first(events, what=None, after=0):
    return next((each for each in events if each.pos > after and what in (None, each.what)), NEVER)


def last(events, before=inf):
    return next((each for each in reversed(events) if each.pos < before), NEVER)


def stored_rows(evidence):
    """Of the log, and of every archive file."""
    rows = {row[0]: row for row in evidence.rows}
    for packed in evidence.archive:
        for line in gzip.decompress(packed).splitlines()[1:]:
            fields = json.loads(line)
            row = (*(fields[name] for name in _COLUMNS), bytes.fromhex(fields["hash"]))
            rows.setdefault(row[0], row)
    return sorted(rows.values())


def events_of(rows, commits):
    remaining = iter(commits)
    commit = next(remaining, None)
    for row in rows:
        while commit.last < row[0]:
            commit = next(remaining)
        yield Event(row, commit)
