"""The shop's own tables, which share a database with the log. As a program, it creates and stocks them."""

import os

from sqlalchemy import Engine, MetaData
from sqlmodel import Field, Session, SQLModel, create_engine

OPENING_STOCK = 100


class Table(SQLModel):
    metadata = MetaData()


class Product(Table, table=True):
    sku: str = Field(primary_key=True)
    cents: int
    in_stock: int


class Reservation(Table, table=True):
    key: str = Field(primary_key=True)
    sku: str
    quantity: int


class Sale(Table, table=True):
    order_id: str = Field(primary_key=True)
    state: str = "placed"
    points: int = 0


def connect() -> Engine:
    return create_engine(os.environ["SHOP_DB"], pool_pre_ping=True)


def install(engine: Engine) -> None:
    Table.metadata.create_all(engine)
    with Session(engine) as session, session.begin():
        for sku, cents in {"kettle": 3_900, "teapot": 2_400}.items():
            if session.get(Product, sku) is None:
                session.add(Product(sku=sku, cents=cents, in_stock=OPENING_STOCK))


if __name__ == "__main__":
    install(connect())
