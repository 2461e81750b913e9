"""The shop's routes. Those for orders have no sign-in, which a real shop would add."""

from contextlib import suppress
from typing import Annotated

from fastapi import FastAPI, Header, HTTPException, Request
from sqlalchemy import Engine
from sqlalchemy.dialects.postgresql import insert
from sqlmodel import Session

from orchestrator import Conflict, NotFound, Orchestrator, Refused

from . import signing
from .checkout import SETTLED, Order
from .database import Sale
from .payments import Settlement


def create_api(app: Orchestrator, engine: Engine, secret: str) -> FastAPI:
    api = FastAPI(title="Shop")

    @api.post("/orders", status_code=202)
    def place(order: Order) -> Sale:
        """Safe to repeat. The sale and its run are stored together, or not at all."""
        with Session(engine) as session, session.begin():
            try:
                app.start("checkout", order, id=order.id, session=session)
            except Conflict:
                raise HTTPException(409, "Another order has this id.") from None
            session.exec(insert(Sale).values(order_id=order.id).on_conflict_do_nothing())
        return show(order.id)

    @api.get("/orders/{order_id}")
    def show(order_id: str) -> Sale:
        with Session(engine) as session:
            if sale := session.get(Sale, order_id):
                return sale
        raise HTTPException(404, "There is no such order.")

    @api.post("/webhooks/payments", status_code=204)
    async def hear(request: Request, signature: Annotated[str, Header(alias=signing.HEADER)] = "") -> None:
        """The log keeps a signal that comes before its wait, and counts one id once."""
        body = await request.body()
        if not signing.is_genuine(secret, body, signature):
            raise HTTPException(401, "The signature is wrong, or too old.")
        news = Settlement.model_validate_json(body)
        try:
            run = await app.aget(news.order_id)
        except NotFound:
            raise HTTPException(404, "There is no such order.") from None
        # A run that ended without this news has voided its charge. An error would only bring it again.
        with suppress(Refused):
            await run.asignal(SETTLED, news, id=news.event_id, by="payment provider")

    return api
