import os

import pytest

from tests.helpers import ROOT


@pytest.fixture
def launch(spawn):
    """Starts `python -m` with these arguments, where it finds `sagas` as it would in the checkout's root."""
    return lambda *arguments: spawn("-m", *arguments, env=os.environ | {"PYTHONPATH": str(ROOT)})
