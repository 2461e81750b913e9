"""Puts a release together, from its sagas and the environment."""

import os

from fastapi import FastAPI

from orchestrator import Orchestrator, Saga

from .database import connect
from .payments import Payments
from .web import create_api


def wire(*sagas: Saga) -> tuple[Orchestrator, FastAPI]:
    engine = connect()
    app = Orchestrator(engine, sagas=sagas, deps=Payments(os.environ["SHOP_PROVIDER_URL"]))
    return app, create_api(app, engine, os.environ["SHOP_WEBHOOK_SECRET"])
