import json

from orchestrator.events.schemas import schemas
from tests.helpers import ROOT


def test_the_published_schemas_are_current():
    """To write them again: python -m orchestrator.events.schemas events"""
    published = {name: json.loads((ROOT / "events" / name).read_text(encoding="utf-8")) for name in schemas()}

    assert published == {name: json.loads(text) for name, text in schemas().items()}
