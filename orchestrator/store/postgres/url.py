"""This module parses and prints PostgreSQL URLs, which may list several hosts: `one:5432,two:5433`.

It does not import psycopg, so it also works where that is not installed.
"""

import re
from itertools import zip_longest
from urllib.parse import unquote

from sqlalchemy import URL, make_url

DEFAULT_PORT = "5432"

# The user and the password end where they do for SQLAlchemy.
_MULTI_HOST_URL = re.compile(r"(postgres[\w+]*://(?:[^:/]*(?::[^@]*)?@)?+)([^/?@]*,[^/?@]*)([/?].*)?", re.S)
_HOST = re.compile(r"(?:\[([^\]]+)\]|([^:\[\]]+))(?::(\d*))?")


def parse(text: str) -> URL:
    """Parses a URL as SQLAlchemy does, but moves a list of hosts into the options `host` and `port`."""
    if not (several := _MULTI_HOST_URL.fullmatch(text)):
        return make_url(text)
    hosts, ports = zip(*map(_host_and_port, several[2].split(",")), strict=True)
    url = make_url(several[1] + (several[3] or ""))
    # As in libpq, the URL's own options win.
    return url.set(query={"host": ",".join(map(unquote, hosts)), "port": ",".join(ports)} | dict(url.query))


def hosts_of(url: URL) -> list[tuple[str, str]]:
    """Returns the (host, port) pairs of a PostgreSQL URL. A host or port that the URL omits is empty."""
    hosts = ",".join(url.normalized_query.get("host", [url.host or ""])).split(",")
    ports = ",".join(url.normalized_query.get("port", [str(url.port or "")])).split(",")
    pairs = zip_longest(hosts, ports, fillvalue=ports[0] if len(ports) == 1 else "")
    return [
        _host_and_port(host) if re.fullmatch(r"[^:/\[\]]+:\d+", host) else (host, port)
        for host, port in pairs
    ]


def without_password(url: URL) -> str:
    """Returns the URL as text, with its password hidden, and with several hosts listed as in libpq."""
    hosts = hosts_of(url)
    if len(hosts) == 1 or not all(re.fullmatch(r"[\w.:-]+", host) for host, _ in hosts):
        return url.render_as_string(hide_password=True)
    listed = ",".join((f"[{host}]" if ":" in host else host) + (port and f":{port}") for host, port in hosts)
    query = url.difference_update_query(["host", "port"]).query
    single = URL.create(url.drivername, url.username, url.password, "{hosts}", None, url.database, query)
    return single.render_as_string(hide_password=True).replace("{hosts}", listed, 1)


def _host_and_port(address: str) -> tuple[str, str]:
    if not (parts := _HOST.fullmatch(address)):
        raise ValueError("a host is missing, or its port is no number")
    return parts[1] or parts[2], parts[3] or ""
