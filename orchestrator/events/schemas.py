"""This module writes the published JSON Schemas. Run it as `python -m orchestrator.events.schemas events`."""

import json
import sys
from pathlib import Path

from orchestrator.events.decoding import EVENT_TYPES


def schemas() -> dict[str, str]:
    """Returns the JSON Schema of the current version of each event type, by file name."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {
        f"{name}.v{kind.schema_version}.json": json.dumps(dialect | kind.model_json_schema(), indent=2) + "\n"
        for name, kind in EVENT_TYPES.items()
    }


if __name__ == "__main__":
    for file_name, content in schemas().items():
        Path(sys.argv[1], file_name).write_text(content, encoding="utf-8")
