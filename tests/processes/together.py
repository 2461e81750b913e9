"""Runs one script in several processes, which all begin at the same moment."""

import json
import os
import textwrap
from subprocess import PIPE

import pytest

from tests.helpers import PATIENCE_S, write

# They are forked after the imports, which would otherwise take most of the time.
_SCRIPT = """
import json, multiprocessing, sys, threading, time
import alembic.command, orchestrator.store.postgres.database
from concurrent.futures import ThreadPoolExecutor
from orchestrator import *

def main(number, app):
{body}

def begin(number):
    app = Orchestrator()
    barrier.wait()
    with open(f"{{number}}.json", "w") as file:
        json.dump(main(number, app), file)

forking = multiprocessing.get_context("fork")
barrier = forking.Barrier({count})
processes = [forking.Process(target=begin, args=[number]) for number in range({count})]
for process in processes:
    process.start()
for process in processes:
    process.join()
    assert process.exitcode == 0
print(json.dumps([json.load(open(f"{{number}}.json")) for number in range({count})]))
"""


def together(spawn, count, body):
    """`body` is that of `main(number, app)`. Gives what each returns."""
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    script = _SCRIPT.format(count=count, body=textwrap.indent(textwrap.dedent(body), "    "))
    out, err = spawn(write("script.py", script), stdout=PIPE, stderr=PIPE, text=True).communicate(
        timeout=2 * PATIENCE_S
    )
    assert err == ""
    return json.loads(out)
