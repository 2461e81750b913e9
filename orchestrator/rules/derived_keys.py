"""Values that look random but derive from the run's seed, so that every replay gives the same."""

import json
from hashlib import sha256
from typing import Any
from uuid import UUID


def derive(seed: str, purpose: str) -> bytes:
    return sha256(f"{seed}:{purpose}".encode()).digest()


def idempotency_key(seed: str, task: int) -> str:
    """Shaped as a UUID, which is what most services ask for."""
    return str(UUID(bytes=derive(seed, f"key:{task}")[:16], version=4))


def digest(*values: object) -> str:
    """Stands for JSON values where they need only be compared."""
    return sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def same_value(left: Any, right: Any) -> bool:
    """Equality of JSON values. Python's own would take `true` for `1`."""
    return left == right and json.dumps(left, sort_keys=True) == json.dumps(right, sort_keys=True)
