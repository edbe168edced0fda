"""Connects with every setting that shapes a value pinned, and classes Postgres's errors."""

import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg import errors, sql
from psycopg.conninfo import conninfo_to_dict

from cdc import CdcError, FatalError, TransientError
from cdc.config.tls import tls_refusal
from cdc_postgres.identifiers import quote
from cdc_postgres.scope import Scope
from cdc_postgres.settings import PostgresSettings
from cdc_postgres.silence import WatchedConnection

Connection = psycopg.Connection[tuple[Any, ...]]

OLDEST_VERSION = 140000

_DEFAULTS = {
    "connect_timeout": "10",
    "target_session_attrs": "primary",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "4",
    "tcp_user_timeout": "30000",
}
PINNED = {
    "TimeZone": "UTC",
    "DateStyle": "ISO, YMD",
    "IntervalStyle": "iso_8601",
    "bytea_output": "hex",
    "extra_float_digits": "3",
    "lc_monetary": "C",
    "search_path": "pg_catalog",
    "quote_all_identifiers": "off",
    "standard_conforming_strings": "on",
    "array_nulls": "on",
    "row_security": "off",  # a policy then raises an error instead of hiding rows
}
_SESSION = {
    **PINNED,
    "default_transaction_isolation": "read committed",
    "default_transaction_read_only": "off",
    "synchronous_commit": "local",  # a mark must be on disk, and need not wait for a standby
    "lock_timeout": "100ms",
    "statement_timeout": "60s",
    "idle_in_transaction_session_timeout": "30s",  # a frozen reader gives up its locks
    "idle_session_timeout": "0",
    "jit": "off",
}


def connect(scope: Scope) -> Connection:
    connection = _open(scope, {})
    try:
        with postgres_errors():
            _require_direct_and_recent(connection)
            connection.execute(set_statements(_SESSION))
    except BaseException:
        connection.close()
        raise
    return connection


def connect_for_replication(scope: Scope, beside: Connection) -> Connection:
    """To the same server as `beside`, whichever of the URL's hosts that is."""
    info = beside.info
    address = {"host": info.host, "hostaddr": info.hostaddr, "port": str(info.port), "user": info.user}
    # SQL_ASCII would make the server check each value, and one bad byte would then stop the stream for good.
    return _open(scope, {**address, "replication": "database", "client_encoding": transfer_encoding(beside)})


def transfer_encoding(connection: Connection) -> str:
    return "SQL_ASCII" if connection.info.parameter_status("server_encoding") == "SQL_ASCII" else "UTF8"


def set_statements(settings: dict[str, str]) -> bytes:
    return ";".join(f"SET {name} = {sql.quote(value)}" for name, value in settings.items()).encode()


def one_row(connection: Connection, query: str, *parameters: object) -> tuple[Any, ...]:
    row = connection.execute(query.encode(), parameters or None).fetchone()
    assert row is not None
    return row


@contextmanager
def postgres_errors() -> Iterator[None]:
    try:
        yield
    except errors.InsufficientPrivilege as error:
        raise FatalError(f"Postgres refused us: {reason(error)}.", "`cdc check --sql` prints the grants.") from None
    except psycopg.Error as error:
        raise TransientError(f"Postgres: {reason(error)}") from None


def reason(error: psycopg.Error) -> str:
    """The first line only: an error's details can quote a row."""
    return error.diag.message_primary or str(error).strip().partition("\n")[0]


def _open(scope: Scope, overrides: dict[str, str]) -> Connection:
    ours = {"application_name": scope.application_name, "client_encoding": "UTF8"}
    parameters: dict[str, Any] = {**_DEFAULTS, **_given(scope.settings), **ours, **overrides}
    try:
        return WatchedConnection.connect(autocommit=True, **parameters)
    except psycopg.Error as error:
        raise _refusal(str(error), parameters, scope.settings) from None


def _given(settings: PostgresSettings) -> dict[str, Any]:
    given = conninfo_to_dict(settings.url.get_secret_value())
    if settings.password:
        given["password"] = settings.password.get_secret_value()
    if tls := settings.tls:
        files = {"sslrootcert": tls.ca, "sslcert": tls.certificate, "sslkey": tls.key or tls.certificate}
        given |= {name: str(path) for name, path in files.items() if path}
        # The OpenSSL inside psycopg does not know where this system keeps its authorities.
        given.setdefault("sslrootcert", ssl.get_default_verify_paths().cafile or "system")
        given |= {"sslmode": "verify-full", "gssencmode": "disable"}  # GSSAPI would take the place of TLS
    return given


def _refusal(text: str, parameters: dict[str, Any], settings: PostgresSettings) -> CdcError:
    # libpq gives no error code for a failed connection, only text.
    server = f"Postgres at {parameters.get('host', 'localhost')}:{parameters.get('port', 5432)}"
    cause = re.sub(r"^.*failed: +(FATAL: +)?", "", text.strip().partition("\n")[0])
    if re.search(r"password authentication failed|no password supplied|role \".*\" does not exist", text):
        keys = "`url` and `password`" if settings.password else "`url`"
        return FatalError(f"{server} refused the user or password: {cause}.", f"Correct them in {keys}.")
    if (refusal := tls_refusal(server, text)) and not _some_host_is_only_away(text):
        return refusal
    if "has group or world access" in text:
        return FatalError("Others may read the private key, so libpq will not use it.", "Run chmod 600 on `tls.key`.")
    if re.search(r"root certificate file .* does not exist", text):
        return FatalError(f"{server} cannot be verified: {cause}.", "Name the authority's certificate in `tls.ca`.")
    if re.search(r"requires a valid client certificate|certificate authentication failed", text):
        return FatalError(f"{server} refused us: {cause}.", "Give this user's in `tls.certificate` and `tls.key`.")
    if re.search(r"database \".*\" does not exist", text):
        return FatalError(f"{server} has no such database: {cause}.", "Correct its name in `url`.")
    if "pg_hba.conf" in text:
        return FatalError(f"{server} refused us: {cause}.", "Allow this user and host in pg_hba.conf, and reload.")
    if re.search(r"WAL sender|walsender|replication role", text) and "max_wal_senders" not in text:
        role = quote(parameters["user"])
        return FatalError(
            f"The role {role} may not read the write-ahead log.",
            f"ALTER ROLE {role} REPLICATION; -- on Amazon RDS: GRANT rds_replication TO {role};",
        )
    if re.search(r"permission denied for database|not permitted to log in", text):
        return FatalError(f"{server} refused us: {cause}.", "Give the role LOGIN, and CONNECT on the database.")
    if "max_wal_senders" in text:
        return TransientError(f"{server} has no WAL sender free.", "Raise max_wal_senders, and restart Postgres.")
    if "hot standby" in text:
        return TransientError(f"{server} is a standby.", "Name the primary in `url`. It may list several hosts.")
    return TransientError(
        f"Cannot reach {server}: {cause}.", "Check that it is running, and the host and port in `url`."
    )


def _some_host_is_only_away(text: str) -> bool:
    """Then a standby's bad certificate must not end the wait for the primary. A host may have several addresses."""
    attempts = re.findall(r"(?ms)^- (host: .*?, port: .*?), hostaddr: (.*?)(?=^- host: |\Z)", text)
    return bool({host for host, _ in attempts} - {host for host, why in attempts if tls_refusal(host, why)})


def _require_direct_and_recent(connection: Connection) -> None:
    # A pooler invents the process id that it announces.
    if one_row(connection, "SELECT pg_catalog.pg_backend_pid()")[0] != connection.info.backend_pid:
        raise FatalError(
            "`url` leads to a connection pooler, such as PgBouncer, and the reader needs sessions of its own.",
            "Use the host and port of Postgres itself.",
        )
    if connection.info.server_version < OLDEST_VERSION:
        version = connection.info.parameter_status("server_version")
        raise FatalError(f"This is Postgres {version}, and Headrace needs 14 or later.", "Upgrade Postgres.")
