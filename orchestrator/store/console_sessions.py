"""Sessions of the console. They are not events: losing one costs a new sign-in."""

from typing import NamedTuple

from sqlalchemy import BigInteger, bindparam, delete, select

from orchestrator.store.connection import Connection
from orchestrator.store.statements import Insert, Statement, delete_unless_held
from orchestrator.store.tables import SIGN_INS

_now = bindparam("now_us", type_=BigInteger)
_known = SIGN_INS.c.hash == bindparam("wanted")
_ADD = Insert(SIGN_INS)
_FIND = Statement(select(SIGN_INS).where(_known, SIGN_INS.c.until_us > _now))
_END = Statement(delete(SIGN_INS).where(_known))
_TIDY = Statement(delete_unless_held(SIGN_INS, SIGN_INS.c.until_us <= _now))


class ConsoleSession(NamedTuple):
    """`hash` is that of the cookie. `bond` ties it to the token of that `name` which it was made with."""

    hash: str
    name: str
    bond: str
    until_us: int


def add(connection: Connection, sign_in: ConsoleSession) -> None:
    connection.insert(_ADD, [sign_in])
    connection.send(_TIDY, now_us=connection.now_us())


def find(connection: Connection, hash: str) -> ConsoleSession | None:
    return next(
        map(ConsoleSession._make, connection.rows(_FIND, wanted=hash, now_us=connection.now_us())), None
    )


def end(connection: Connection, hash: str) -> None:
    connection.send(_END, wanted=hash)
