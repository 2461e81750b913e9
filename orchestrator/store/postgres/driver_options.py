"""This module translates the connection options of asyncpg, pg8000 and psycopg2 into libpq's options.

The orchestrator's own connections use psycopg, and must be at least as secure as the user's. The module also
adds default timeouts, and orders the hosts of a URL that has several.
"""

import math
import os
import re
import ssl
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from psycopg.conninfo import conninfo_to_dict

from orchestrator.clock import steady
from orchestrator.store.postgres.url import DEFAULT_PORT

# Without these, libpq waits for hours for a host that has vanished. The user's own options win.
_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
    "fallback_application_name": "orchestrator",
}
# These tune a driver's own Python side, and say nothing about where or how safely it connects.
_CLIENT_SIDE_OPTIONS = frozenset(
    {
        *("async_fallback", "command_timeout", "connection_class", "loop", "record_class"),
        *("max_cacheable_statement_size", "max_cached_statement_lifetime", "statement_cache_size"),
        *("prepared_statement_cache_size", "prepared_statement_name_func"),
        *("autocommit", "context", "cursor_factory", "prepare_threshold", "row_factory"),
        *("client_encoding", "connection_factory", "source_address", "tcp_keepalive"),
    }
)
_SEARCH_PATH = re.compile(r"(-c\s*|--)search[_-]path=(\\.|\S)*")
_BOOLEANS = {"true": True, "false": False}

# When each host and port last took a connection of this process, by the steady clock.
_answered_at: dict[tuple[str, str], float] = {}


class Untranslatable(Exception):
    """A connection option of the user's driver has no equivalent in libpq. The message names the option."""


class _CaCertificates(str):
    """This string holds CA certificates in PEM, which libpq can read only from a file."""


def for_libpq(given: Mapping[str, Any]) -> dict[str, Any]:
    """Translates a driver's options into libpq's.

    An unknown option is passed on, for libpq to use or refuse.
    """
    options = {
        name: value for name, value in given.items() if value is not None and name not in _CLIENT_SIDE_OPTIONS
    }
    for name in ("async_creator_fn", "sock"):
        if name in options:
            raise Untranslatable(f"its {name}")
    if "database" in options:
        options["dbname"] = options.pop("database")
    options = _with_conninfo(options)
    for name in ("host", "port"):
        if isinstance(options.get(name), list | tuple):
            options[name] = ",".join(map(str, options[name]))
    for name in ("user", "password", "dbname", "application_name"):
        if isinstance(options.get(name), bytes):
            options[name] = options[name].decode()
    if socket := options.pop("unix_sock", None):
        options["host"], _, options["port"] = socket.rpartition("/.s.PGSQL.")
    if timeout := options.pop("timeout", None):
        options["connect_timeout"] = math.ceil(float(timeout))
    if _as_boolean(options.pop("direct_tls", False)):
        options["sslnegotiation"] = "direct"
    for name in ("server_settings", "startup_params"):
        options |= _identity_options(options.pop(name, {}))
    # To asyncpg True means a verified server, and to pg8000 only encryption.
    if (tls := _as_boolean(options.pop("ssl", None))) is not None:
        options |= _tls_options(ssl.create_default_context() if tls is True else tls)
    if (tls := _as_boolean(options.pop("ssl_context", None))) is not None:
        options |= _tls_options("require" if tls is True else tls)
    return options


def missing_defaults(given: Mapping[str, Any], *, is_libpq: bool = True) -> dict[str, str]:
    """Returns our default connection options, such as timeouts, except those that the user has given.

    If there are several hosts, the defaults also ask for the host that accepts writes.
    """
    options = _with_conninfo(given) if is_libpq else given
    defaults = dict(_DEFAULTS) if is_libpq else {}
    hosts = options.get("host") or options.get("hostaddr") or os.environ.get("PGHOST", "")
    if (isinstance(hosts, list | tuple) or "," in str(hosts)) and "PGTARGETSESSIONATTRS" not in os.environ:
        defaults["target_session_attrs"] = "read-write"
    return {name: value for name, value in defaults.items() if name not in options}


def record_answer(host: str, port: int) -> None:
    """Records that a database host has accepted a connection, so that it is tried first next time."""
    _answered_at[host, str(port)] = steady()


def best_host_first(given: Mapping[str, Any]) -> dict[str, Any]:
    """Reorders the database hosts so that the host which last accepted a connection is tried first.

    That avoids waiting for an earlier host in the list that is down.
    """
    hosts, ports = (_listed(given.get(name)) for name in ("host", "port"))
    wanted = given.get("target_session_attrs", os.environ.get("PGTARGETSESSIONATTRS", "primary"))
    if wanted not in ("primary", "read-write"):
        # Then several hosts may do, and their order is the user's choice.
        return dict(given)
    if len(hosts) == 1 or len(ports) not in (1, len(hosts)) or "hostaddr" in given:
        return dict(given)
    addresses = zip(hosts, ports * (len(hosts) // len(ports)), strict=True)
    ordered = sorted(addresses, key=lambda address: -_last_answer_at(*address))
    names, numbers = zip(*ordered, strict=True)
    if not isinstance(given["host"], str):
        return {**given, "host": list(names), "port": [int(port or DEFAULT_PORT) for port in numbers]}
    return {**given, "host": ",".join(names), "port": ",".join(numbers)}


def _last_answer_at(host: str, port: str) -> float:
    return _answered_at.get((host, port or DEFAULT_PORT), 0)


def _listed(value: Any) -> list[str]:
    return list(map(str, value)) if isinstance(value, list | tuple) else str(value or "").split(",")


@contextmanager
def with_certificate_file(options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the options with any CA certificates moved into a temporary file, which lasts for the block."""
    if not isinstance(authorities := options.get("sslrootcert"), _CaCertificates):
        yield options
        return
    with tempfile.TemporaryDirectory(prefix="orchestrator-") as folder:
        (path := Path(folder, "authorities.pem")).write_text(authorities, encoding="ascii")
        yield options | {"sslrootcert": str(path)}


def without_search_path(options: str) -> str:
    """Removes any setting of `search_path` from the value of libpq's option `options`."""
    return _SEARCH_PATH.sub("", options)


def _with_conninfo(given: Mapping[str, Any]) -> dict[str, Any]:
    options = dict(given)
    return conninfo_to_dict(options.pop("dsn", None) or options.pop("conninfo", "")) | options


def _as_boolean(value: Any) -> Any:
    """Turns the texts "true" and "false" of a URL's option into booleans. Other values are kept."""
    return _BOOLEANS.get(value.lower(), value) if isinstance(value, str) else value


def _identity_options(settings: Mapping[str, str]) -> dict[str, str]:
    """Picks from a driver's session settings those that identify the client, as libpq options.

    They are the application's name, the role and `options`. The others are meant for the user's own queries.
    """
    options = {name: settings[name] for name in ("application_name", "options") if name in settings}
    if role := settings.get("role"):
        escaped = re.sub(r"[\s\\]", r"\\\g<0>", role)
        options["options"] = f"{options.get('options', '')} -c role={escaped}"
    return options


def _tls_options(tls: object) -> dict[str, str]:
    if tls is False:
        return {"sslmode": "disable"}
    # libpq would take GSSAPI's encryption instead, and then check no certificate.
    options = {"gssencmode": "disable"}
    if not isinstance(tls, ssl.SSLContext):
        return options | {"sslmode": str(getattr(tls, "name", tls)).replace("_", "-")}
    if tls.minimum_version == ssl.TLSVersion.TLSv1_3:
        options["ssl_min_protocol_version"] = "TLSv1.3"
    if tls.verify_mode == ssl.CERT_NONE:
        return options | {"sslmode": "require"}
    if tls.verify_flags & ssl.VERIFY_CRL_CHECK_LEAF:
        raise Untranslatable("the revocation lists in its SSLContext")
    if not (authorities := tls.get_ca_certs(binary_form=True)):
        raise Untranslatable("its SSLContext, which lists no certificate authority")
    return options | {
        "sslmode": "verify-full" if tls.check_hostname else "verify-ca",
        "sslrootcert": _CaCertificates("".join(map(ssl.DER_cert_to_PEM_cert, authorities))),
    }
