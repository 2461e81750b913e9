"""The ratios of each day, since a machine's speed drifts. Delete the record when the engine's changes."""

import json
from datetime import UTC, datetime
from pathlib import Path

RECORD = Path(__file__).with_name("ratios.json")


def add_today(table: str, row: str, ratios: list[float]) -> dict[str, list[float]]:
    """Records a ratio for each round, in place of any from earlier today, and gives those of each day."""
    record = json.loads(RECORD.read_text("utf-8")) if RECORD.exists() else {}
    days = record.setdefault(table, {}).setdefault(row, {})
    days[datetime.now(UTC).date().isoformat()] = [round(each, 3) for each in ratios]
    RECORD.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    return days
