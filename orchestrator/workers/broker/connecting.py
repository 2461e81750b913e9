"""Makes a Dramatiq broker from a URL, and knows the little that differs between brokers."""

from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from dramatiq import Broker

from orchestrator.errors import InvalidInput, missing_extra
from orchestrator.observing.redaction import PROCESS

_ADVICE = "Give a URL such as redis://host:6379/0 or amqp://user:password@host:5672, or a Dramatiq broker."


def broker_from(given: object) -> Broker:
    """Nothing connects yet, and Dramatiq's global broker is left alone."""
    if isinstance(given, Broker):
        return given
    if not isinstance(given, str):
        raise InvalidInput(f"broker cannot be {type(given).__name__}. {_ADVICE}")
    url = given.strip()
    make = _MAKERS.get(url.partition("://")[0])
    if make is None:
        raise InvalidInput(f"The broker URL is not one of Redis or RabbitMQ. {_ADVICE}")
    try:
        # With a slash in the password, the rest of it would be taken for a path and shown in errors.
        if "@" in "".join(urlsplit(url.partition(";")[0])[2:]):
            raise ValueError
        return make(url)
    except (ValueError, TypeError):
        # Its own message may repeat the password.
        raise InvalidInput(
            f"The broker URL cannot be read. Percent-encode any of @ / ? # in its password. {_ADVICE}"
        ) from None


def is_empty(broker: Any, queue: str) -> bool:
    """True also where we cannot ask. It raises if the broker cannot be reached."""
    if hasattr(broker, "get_queue_message_counts"):
        # This declares the queue, too, in case it was deleted.
        return not broker.get_queue_message_counts(queue)[0]
    if hasattr(broker, "namespace") and hasattr(broker, "client"):
        return not broker.client.llen(f"{broker.namespace}:{queue}")
    return True


def hang_up(broker: Any) -> None:
    """RabbitMQ's broker has a connection for each thread, which dies of neglect if it is left idle."""
    if hasattr(type(broker), "connection"):
        del broker.connection


def explain(error: Exception) -> str:
    cause = PROCESS.message(error).strip().partition("\n")[0] or PROCESS.text(repr(error))
    secret = any(word in repr(error).lower() for word in ("auth", "password", "access_refused"))
    advice = "Check the user and password in its URL" if secret else "Check its URL, and that it runs"
    return f"The broker failed: {cause.rstrip('.')}. {advice}."


def _redis(url: str) -> Broker:
    try:
        from dramatiq.brokers.redis import RedisBroker
    except ImportError as error:
        raise missing_extra("A Redis broker", "redis", "redis") from error
    return RedisBroker(url=url)  # type: ignore[no-untyped-call]


def _rabbitmq(url: str) -> Broker:
    try:
        from dramatiq.brokers.rabbitmq import RabbitmqBroker
    except ImportError as error:
        raise missing_extra("A RabbitMQ broker", "pika", "rabbitmq") from error
    return RabbitmqBroker(url=url)


_MAKERS: dict[str, Callable[[str], Broker]] = {
    **dict.fromkeys(("redis", "rediss", "unix"), _redis),
    **dict.fromkeys(("amqp", "amqps"), _rabbitmq),
}
