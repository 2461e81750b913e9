"""Stores a new format's database and export, with nothing of this machine in them.

python -m tests.maintenance.store_format events/format-N
"""

import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

from freezegun import freeze_time

from orchestrator import Orchestrator
from tests.maintenance import sample_agents, sample_database, sample_workflows

folder = Path(sys.argv[1])
folder.mkdir()
with (
    freeze_time("2026-03-01 09:00:00Z", auto_tick_seconds=0.001),
    patch("getpass.getuser", return_value="operator"),
    patch("orchestrator.worker.settings.host_name", return_value="host"),
    patch("orchestrator.observability.error_text.traceback_of", return_value="(left out)"),
    Orchestrator(
        folder / "stored.db",
        sagas=[
            *sample_database.SAGAS,
            sample_database.holding,
            *sample_workflows.SAGAS,
            *sample_agents.SAGAS,
        ],
        entities=[sample_workflows.cart],
        **sample_database.SETTINGS,
    ) as app,
):
    sample_agents.populate(app)
    sample_agents.escalate(app)
    sample_workflows.populate(app)
    sample_database.populate_format_2(app)
    sample_database.populate(app)
    app.export(folder / "export.jsonl")
    (folder / "digest.txt").write_text(f"{app.verify().digest}\n")
with closing(sqlite3.connect(folder / "stored.db", isolation_level=None)) as database:
    database.execute("DELETE FROM orchestrator_places")
    database.execute("VACUUM")
