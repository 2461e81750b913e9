from typing import Any

from orchestrator.app.run import Run
from orchestrator.app.start import prepare_reruns

prepare = prepare_reruns  # MOVED


def cancel(runtime: Any, run_id: str, reason: str, version: int | None, *, lenient: bool) -> None:
    Run(runtime, run_id).cancel(reason, expected_version=version, despite_progress=lenient)


def signal(runtime: Any, run_id: str, name: str, payload: Any, id: Any, version: Any, lenient: bool) -> None:
    Run(runtime, run_id).signal(name, payload, id=id, expected_version=version, despite_progress=lenient)
