"""What is endless or enormous is refused in a few words, by a process with little memory and time."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces RLIMIT_AS.")

# The caps are on top of what the imports have taken. CPU time does not depend on the machine's load.
CAPPED = """
import collections, io, itertools, json, resource, sys, time
from typing import Any
import pydantic
from orchestrator import *
from orchestrator.cli.main import main
from orchestrator.store.archive import records_in
from tests.helpers import drained
from tests.helpers import one_step

def doubled(make=lambda part: [part, part], levels=40):
    value = ()
    for _ in range(levels):
        value = make(value)
    return value

class Box(pydantic.BaseModel):
    held: Any = None
    numbers: list[int] = []

def failure(step):
    run = drained(app, one_step(step, name=f"s{next(numbers)}", retry=Retry(1), on_failure="skip"))
    raise Refused(str(run.status().steps["step"].error))

def raising(error, cause=None):
    raise error from cause

def command(*words):
    sys.argv[1:], sys.stderr = words, io.StringIO()
    try:
        main()
    except SystemExit as exit:
        said, sys.stderr = sys.stderr.getvalue(), sys.__stderr__
        raise Refused(f"{exit.code} {said}")

numbers, shared, cycle = itertools.count(), doubled(), [0] * 100_000
cycle.append(cycle)
names = lambda: map(str, itertools.count())
plain = one_step(lambda ctx: 1, name="plain")
typed = one_step(lambda ctx: 1, name="typed", saga={"input": Box})
listed = one_step(lambda ctx: 1, name="listed", saga={"input": list[int]})
app = Orchestrator(sagas=[plain, typed, listed])
run = app.start(plain)
vote = lambda **options: app.decisions.vote("v", timeout=9, default="x", **options)

taken = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (taken + 400 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_FSIZE, (600 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
for case in sys.argv[1:]:
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 20, resource.RLIM_INFINITY))
    try:
        exec(case)
        said = "accepted"
    except OrchestratorError as error:
        said = str(error)
    print(json.dumps(said), flush=True)
"""


@pytest.fixture
def refuses(monkeypatch):
    """Runs each statement, and expects a short refusal that has its phrase."""
    # Each thread's heap would otherwise reserve 64 MiB of addresses.
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")

    def check(cases, stdin=subprocess.DEVNULL):
        done = subprocess.run(
            [sys.executable, "-c", CAPPED, *cases], capture_output=True, text=True, stdin=stdin
        )
        said = list(map(json.loads, done.stdout.splitlines()))
        assert done.returncode == 0, (list(cases)[len(said) :][:1], done.stderr[-2_000:])
        for (case, phrase), text in zip(cases.items(), said, strict=True):
            assert phrase in text, case
            assert len(text) < 2_500, case

    return check


def sparse(name, size):
    with Path(name).open("wb") as file:
        file.truncate(size)


def test_policies(refuses):
    sparse("large.yaml", 300 * 2**20)
    sparse("large.toml", 300 * 2**20)
    aliases = [f"a{n}: &a{n} {{{', '.join(f'k{k}: *a{n - 1}' for k in range(30))}}}" for n in range(1, 9)]
    merges = [f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}" for n in range(1, 41)]
    padded = [f"  s{n}: {{timeout: *a}}" for n in range(10_000)]
    files = {
        "aliases.yaml": "\n".join(["a0: &a0 {k: v}", *aliases]),
        "merges.yaml": "\n".join(["a0: &a0 {k: v}", *merges]),
        "text.yaml": "\n".join([f'timeout: &a "1s{" " * 200_000}"', "sagas:", *padded]),
        "deep.yaml": "[" * 900_000,
        "list.yaml": "a: [" + "a," * 450_000 + "]",
        "deep.toml": "a = " + "[" * 900_000,
        "key.toml": "k" * 900_000 + " = 1",
    }
    for name, text in files.items():
        Path(name).write_text(text)
    phrases = {
        **dict.fromkeys(("large.yaml", "large.toml", "/dev/zero", "-"), "the limit is 1,000,000 characters"),
        **dict.fromkeys(("aliases.yaml", "merges.yaml", "text.yaml"), "too large or too deeply nested"),
        "deep.yaml": "nested too deeply",
        "list.yaml": "more than 100 entries",
        "deep.toml": "cannot be read",
        "key.toml": "is not a key",
    }
    cases = {f"Orchestrator(policies={name!r})": phrase for name, phrase in phrases.items()}
    cases["Orchestrator(policies=doubled(lambda part: dict.fromkeys(range(30), part), 9))"] = "too large"
    with Path("/dev/zero").open("rb") as zeros:
        refuses(cases, zeros)


def test_values_with_shared_parts_or_cycles(refuses):
    large, deep = "bytes as JSON; the limit is", "contains itself"
    refuses(
        {
            "app.start(plain, shared)": large,
            "app.start(plain, cycle)": deep,
            "failure(lambda ctx: cycle)": deep,
            "app.start(plain, ['x' * 2**20] * 100_000)": large,
            "app.start(plain, doubled(lambda part: {'a': part, 'b': part}))": large,
            "app.start(typed, {'held': shared}, id=run.id)": large,
            "app.start(typed, doubled(lambda part: Box(held=collections.deque([part, part]))))": large,
            "app.start(typed, {'numbers': range(10**12)})": large,
            "app.start(typed, {'numbers': itertools.count()})": "is an iterator",
            "app.start(plain, [doubled(levels=16), float('nan')])": "is NaN",
            "app.start(plain, itertools.count())": "is an iterator",
            "app.start(listed, itertools.count())": large,
            "app.start(listed, iter([1, 2]))": "accepted",
            "app.start_many(plain, [shared])": "bytes together",
            "app.start_many(plain, [cycle])": deep,
            "app.enqueue('task', shared)": large,
            "run.signal('go', shared)": large,
            "app.facts.put('key', shared, expected_version=0)": large,
            "vote(voters=['a'], subject=shared)": large,
            "app.enqueue('task'); app.claim(worker='ana').complete(shared)": large,
            "failure(lambda ctx: shared)": large,
            "failure(lambda ctx: ctx.checkpoint('c', lambda: shared))": large,
            "failure(lambda ctx: ctx.emit('Seen', {'a': shared}))": large,
            "failure(lambda ctx: ctx.spawn('c', plain, shared))": large,
            "failure(lambda ctx: ctx.facts.update('key', lambda _, it=[[shared] * 999] * 999: it))": large,
        }
    )


def test_messages_that_would_print_such_a_value(refuses):
    short, unprinted = "a very large list", "too large to print"
    refuses(
        {
            "app.start(plain, labels={'a': shared})": "must be text",
            "app.start(plain, priority=shared)": short,
            "app.start(plain, priority=10**5_000)": "a very large int",
            "app.start(plain, priority='9' * 10**7)": "characters cut",
            "app.start(plain, delay=shared)": short,
            "app.start(plain, delay=cycle)": short,
            "app.start(shared)": short,
            "app.runs(since=shared)": short,
            "app.facts.put_many(shared, expect={})": short,
            "Orchestrator(sagas=shared)": short,
            "Orchestrator(shared)": short,
            "one_step(lambda ctx: 1, on_failure=shared)": short,
            "failure(lambda ctx: raising(ValueError(shared)))": unprinted,
            "failure(lambda ctx: ctx.checkpoint('c', lambda: raising(ValueError(shared))))": unprinted,
            "group = doubled(lambda part: ExceptionGroup('both', [part or OSError()] * 2))": "accepted",
            "failure(lambda ctx: ctx.checkpoint('c', lambda: raising(group)))": "OSError",
            "failure(lambda ctx: Box(numbers=[shared]))": "Input should be a valid integer",
            "failure(lambda ctx: raising(OSError('down'), KeyError(shared)))": "down",
            "small = [1]; small.append(small); failure(lambda ctx: raising(OSError(small)))": "[1, [...]]",
        }
    )


def test_endless_arguments(refuses):
    many, more = "more than 1,000,000", "more than 100,000"
    refuses(
        {
            "app.start_many(plain, itertools.count())": many,
            "app.start_many(plain, [1], ids=names())": many,
            "app.start_many(plain, ('x' * 2**20 + name for name in names()))": "bytes together",
            "app.start_many(plain, ([n] * 1_000 for n in itertools.count()))": "bytes together",
            "app.resolve_many(itertools.repeat('a@1'), 'retry', by='ana', reason='fixed')": many,
            "app.runs(status=names())": more,
            "app.facts.get_many(names())": more,
            "app.claim(worker='ana', tags=names())": more,
            "app.enqueue('task', requires=names())": more,
            "app.tokens.create('ana', itertools.repeat('read'))": more,
            "vote(voters=names())": more,
            "vote(voters=['a'], choices=names())": "more than 1,000,",
            "Orchestrator(sagas=itertools.repeat(plain))": more,
            "Orchestrator(middleware=itertools.repeat(print))": more,
            "one_step(lambda ctx: 1, after=names())": more,
            "failure(lambda ctx: ctx.gather(names()))": more,
            "from orchestrator.testing import prove; prove(plain, signals=zip(names(), names()))": more,
        }
    )


def test_files_on_the_command_line(refuses):
    Path("shop.py").write_text("from __main__ import app")
    Path("rows.csv").write_text("a,b\n" + "1,2\n" * 3_000_000)
    Path("lists.json").write_text("[" + "[]," * 10_000_000 + "[]]")
    Path("lines.jsonl").write_text("1\n" * 1_000_001)
    start = "command('start', 'shop.py', 'plain', '{}', '{}')".format
    with Path("/dev/zero").open("rb") as zeros:
        refuses(
            {
                start("--input", "@/dev/zero"): "2 error: /dev/zero is too large",
                start("--input", "@-"): "too large",
                start("--input", "@lists.json"): "too large",
                start("--input", "@lines.jsonl"): "holds more than 1,000",
                start("--each", "/dev/zero"): "too large",
                start("--each", "-"): "too large",
                start("--each", "rows.csv"): "5,000,000 separators",
                start("--each", "lists.json"): "5,000,000 separators",
                start("--each", "lines.jsonl"): "more than 1,000,000",
                "command('signal', run.id, 'go', '--payload', '@/dev/zero')": "too large",
                "command('import', '-', '--db', 'new.db')": "line 1: This is no header",
            },
            zeros,
        )


def test_imports(refuses, app):
    app.enqueue("task")
    app.export("real.jsonl")
    header = Path("real.jsonl").read_bytes().partition(b"\n")[0] + b"\n"
    for name, start, filling in (
        ("zeros", b"", b"\0"),
        ("blank", header, b"\n"),
        ("nuls", header + b"{" + b" " * 2_000, b"\0"),
        ("line", header + b'{"data":"', b"x"),
    ):
        # Two gigabytes, as members of a megabyte each.
        Path(f"{name}.gz").write_bytes(gzip.compress(start) + gzip.compress(filling * 2**20) * 2_048)
    load = "Orchestrator('new.db').import_({})".format
    # The line is longer than the memory that there is, but a gigabyte need not be written to show that.
    shorter = "import orchestrator.textfiles as t; t.MAX_LINE_CHARS = 420 * 2**20; "
    refuses(
        {
            load("'/dev/zero'"): "/dev/zero line 1: This is no header",
            load("open('/dev/zero', 'rb')"): "line 1: This is no header",
            load("'/dev/urandom'"): "line 1: This is not the header",
            load("'zeros.gz'"): "line 1: This is no header",
            load("'blank.gz'"): "blank lines",
            load("'nuls.gz'"): "line 2: It holds a NUL",
            shorter + load("'line.gz'"): "line 2: It has more than",
            "list(records_in('a', open('zeros.gz', 'rb').read()))": ("not written by a compaction"),
        }
    )


def test_redaction_takes_linear_time(refuses):
    """At this length, a rule that took quadratic time would need minutes."""
    pieces = [
        *(
            "a",
            "\\",
            "://",
            "://a:",
            "x://a:b@",
            "@",
            "?a=",
            "?key=",
            "&",
            "password",
            "password=",
            "token: '",
        ),
        *(
            "token:",
            "token ",
            "'token', ",
            "auth=(",
            "cookie: a=",
            "input_value=",
            "[parameters: ]",
            "Bearer ",
        ),
        *(
            "eyJ",
            "eyJaaaaaaaa.",
            "sk-",
            "Key (a)=()",
            "', 'input': [",
            "Input tag '",
            "Header part (",
            "?a=%3A",
        ),
        *(
            "token:\\",
            "token = a(",
            "--token ",
            "resolve host '",
            "-----BEGIN PRIVATE KEY-----",
            " ",
            "?a=1a",
        ),
    ]
    clean = "from orchestrator.credential_masking import without_credentials as f; f({!r} + {!r} * {})".format
    start = "'msg': @ = )=( token"
    refuses({clean(start, piece, 200_000 // len(piece)): "accepted" for piece in pieces})
