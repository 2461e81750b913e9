"""This module holds the options of `durable`."""

from dataclasses import dataclass

DEFAULT_STREAM = "output"


@dataclass(frozen=True, slots=True)
class Options:
    """`Options` says where a graph's text is streamed, who answers its questions, and within what time."""

    stream: str | None
    approvers: tuple[str, ...] | None
    timeout: float | None
