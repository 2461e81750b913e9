"""The next release. New orders get version 2, and version 1 stays for the runs that began with it."""

from . import checkout, loyalty
from .wiring import wire

app, api = wire(checkout.checkout, loyalty.checkout)
