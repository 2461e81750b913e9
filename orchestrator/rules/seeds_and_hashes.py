"""This module derives repeatable values from a run's seed, and hashes and compares JSON values.

A derived value looks random, but every replay of the run gets the same one.
"""

import json
from hashlib import sha256
from typing import Any
from uuid import UUID


def derive(seed: str, purpose: str) -> bytes:
    """Returns 32 bytes that look random, but depend only on a run's seed and the given purpose."""
    return sha256(f"{seed}:{purpose}".encode()).digest()


def idempotency_key(seed: str, task: int) -> str:
    """Returns a task's idempotency key. It has the form of a UUID, which is what most services ask for."""
    return str(UUID(bytes=derive(seed, f"key:{task}")[:16], version=4))


def digest(*values: object) -> str:
    """Returns a short hash of JSON values, which is stored instead of values that are only compared."""
    return sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def same_value(left: Any, right: Any) -> bool:
    """Returns whether two JSON values are equal. Python's `==` alone would take `true` for `1`."""
    return left == right and json.dumps(left, sort_keys=True) == json.dumps(right, sort_keys=True)
