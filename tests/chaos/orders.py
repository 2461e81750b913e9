"""The orders that a seed stands for, and services that have enough for most of them."""

import random
from contextlib import closing

from sagas.logistics import Order, shipment
from sagas.services import Fleet, Payments, Warehouse
from tests.chaos.express import FEE_CENTS, PREMIUM_CENTS, express

_CUSTOMERS = ["Alder Bakery", "Birch Cafés", "Cedar Stores"]
_SKUS = ["FLOUR", "OLIVE-OIL", "COFFEE", "PAPER"]
_MOST_PALLETS, _MOST_CENTS = 4, 90_000
# Of orders for what is scarce, of orders from the customer who runs out of credit, and of cancels.
_SHARE = 0.08


def run_id(number):
    return f"order-{number}"


def saga_of(number):
    """One order in five is a workflow."""
    return express if number % 5 == 2 else shipment


def order(seed, number):
    chance = random.Random(f"order {seed} {number}")
    return Order(
        order_id=str(number),
        customer="Dogwood Deli" if chance.random() < _SHARE else chance.choice(_CUSTOMERS),
        sku="SAFFRON" if chance.random() < _SHARE else chance.choice(_SKUS),
        pallets=chance.randint(1, _MOST_PALLETS),
        amount=f"{chance.randint(5_000, _MOST_CENTS) / 100:.2f}",
        deliver_by=f"2027-01-{chance.randint(1, 28):02}",
    )


def cancel_after_s(seed, number):
    """How long after its start an order is cancelled. For most, None."""
    chance = random.Random(f"cancel {seed} {number}")
    return chance.uniform(0, 0.2) if chance.random() < _SHARE else None


def open_accounts(folder, orders):
    """The services keep an account that they find, so these stand in place of their own small ones."""
    folder.mkdir()
    pallets = orders * _MOST_PALLETS
    for ledger, opening in (
        (Fleet, {f"TRK-{number:03}": pallets // 100 + _MOST_PALLETS for number in range(1, 121)}),
        (Warehouse, dict.fromkeys(_SKUS, pallets)),
        (Payments, dict.fromkeys(_CUSTOMERS, orders * (_MOST_CENTS + PREMIUM_CENTS + FEE_CENTS))),
    ):
        with closing(ledger(folder / f"{ledger.__name__.lower()}.db", opening)):
            pass
