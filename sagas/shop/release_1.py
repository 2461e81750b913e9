"""The shop as it is first deployed: `app` for workers, and `api` for uvicorn."""

from .checkout import checkout
from .wiring import wire

app, api = wire(checkout)
