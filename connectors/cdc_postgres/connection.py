"""Connects to Postgres."""

import os
import re
import selectors
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import psycopg
from psycopg import errors, pq, sql
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict

from cdc import CdcError, FatalError, Finding, TransientError
from cdc.tls import aws_errors, tls_refusal
from cdc_postgres.identifiers import quote
from cdc_postgres.scope import Scope
from cdc_postgres.settings import PostgresSettings

# JOINED: Says why a connection could not be made, and whether trying again can help. libpq gives no code, only text.


def connect_failure(text: str, parameters: Mapping[str, str], settings: PostgresSettings) -> CdcError:
    """`parameters` are those that libpq was given."""
    server = f"Postgres at {parameters.get('host', 'localhost')}:{parameters.get('port', 5432)}"
    cause = re.sub(r"^.*failed: +(FATAL: +)?", "", text.strip().partition("\n")[0])
    if settings.aws_iam and re.search(r"(PAM|password) authentication failed", text):
        if "replication" in parameters:  # a plain connection has just been let in
            remedy = "Set rds.iam_auth_for_replication to 1 in its parameter group."
            return FatalError(f"{server} refused the IAM token for replication: {cause}.", remedy)
        return FatalError(
            f"{server} refused the IAM token: {cause}.",
            f"Turn on IAM authentication for it, run GRANT rds_iam TO {quote(parameters['user'])}, and allow "
            "rds-db:connect to Headrace's AWS role. `url` must name RDS's own endpoint, in the right region.",
        )
    if re.search(r"(password|PAM) authentication failed|no password supplied|role \".*\" does not exist", text):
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


# JOINED: IAM tokens, which Amazon RDS and Aurora take for passwords. One lasts 15 minutes, so each connection gets its

_clients: dict[str, Any] = {}  # by region. Each renews its own credentials.
_lock = threading.Lock()


def iam_token(host: str, port: int, user: str, region: str) -> str:
    with _lock, aws_errors():
        import boto3

        # One that fails is not put back, since a client never looks again for credentials that it did not find.
        client = _clients.pop(region, None) or boto3.Session().client("rds", region_name=region)
        token = str(client.generate_db_auth_token(host, port, user))
        _clients[region] = client
        return token


# JOINED: Gives up on a connection that has gone silent.
# JOINED:
# JOINED: TCP's own probes do not find every dead one: a proxy or load balancer that has lost the server still answers

T = TypeVar("T")

SILENCE_SECONDS = 70  # past our statement_timeout, by which a live server has answered


class WatchedConnection(psycopg.Connection[tuple[Any, ...]]):
    is_working: Callable[[], bool] | None = None  # asked after each silence, where there is no statement_timeout

    def wait(self, gen: PQGen[T], *arguments: Any, **options: Any) -> T:
        return super().wait(_until_silent(gen, self.pgconn, self.is_working), *arguments, **options)


def await_input(connection: pq.abc.PGconn, readable: selectors.BaseSelector) -> None:
    """For code that speaks to libpq directly."""
    # A process that was frozen in its wait has not looked at the socket since.
    if not (readable.select(SILENCE_SECONDS) or readable.select(0)):
        _give_up(connection)
    connection.consume_input()


def results(connection: pq.abc.PGconn, readable: selectors.BaseSelector) -> list[pq.abc.PGresult]:
    """Of the command that was sent, up to its end, its failure or the start of a stream."""
    found: list[pq.abc.PGresult] = []
    while not found or found[-1].status in (pq.ExecStatus.COMMAND_OK, pq.ExecStatus.TUPLES_OK):
        while connection.is_busy():
            await_input(connection, readable)
        if (result := connection.get_result()) is None:
            break
        found.append(result)
    return found


def _until_silent(steps: PQGen[T], connection: pq.abc.PGconn, is_working: Callable[[], bool] | None) -> PQGen[T]:
    heard = time.monotonic()
    try:
        wanted = next(steps)
        while True:
            if ready := (yield wanted):
                heard = time.monotonic()
            elif time.monotonic() - heard > SILENCE_SECONDS:
                if not (is_working and is_working()):
                    _give_up(connection)
                heard = time.monotonic()
            wanted = steps.send(ready)
    except StopIteration as end:
        result: T = end.value
        return result


def _give_up(connection: pq.abc.PGconn) -> NoReturn:
    connection.finish()  # or a rollback would wait as long again
    raise psycopg.OperationalError(f"no answer for {SILENCE_SECONDS} s, so the connection is taken for dead")


# JOINED: Connects with every setting that shapes a value pinned, and classes Postgres's errors.

Connection = psycopg.Connection[tuple[Any, ...]]

OLDEST_VERSION = 140000
_TRANSACTION_TIMEOUT_SINCE = 170000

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
    "exit_on_error": "off",  # a lock that is taken is an error, and must not end the session
    "gin_fuzzy_search_limit": "0",  # or a document's filter could pass over rows at random
}
_ABOUT_VALUES = ("22", "38", "39", "P0")  # the classes of data exceptions, and of what users' functions raise
_QUOTED_INPUT = re.compile(r': ".*"$', re.DOTALL)


def connect(scope: Scope) -> Connection:
    connection = _open(scope, {})
    try:
        with postgres_errors():
            _require_direct_and_recent(connection)
            connection.execute(set_statements(_SESSION, connection))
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


def set_statements(settings: dict[str, str], connection: Connection) -> bytes:
    if connection.info.server_version >= _TRANSACTION_TIMEOUT_SINCE:
        settings = {"transaction_timeout": "0", **settings}  # it ends the session, so a long read would never finish
    return ";".join(f"SET {name} = {sql.quote(value)}" for name, value in settings.items()).encode()


def one_row(connection: Connection, query: str, *parameters: object) -> tuple[Any, ...]:
    row = connection.execute(query.encode(), parameters or None).fetchone()
    assert row is not None
    return row


def backend_pid(connection: Connection) -> int:
    """Neon's proxy announces another, though it pools nothing."""
    return int(one_row(connection, "SELECT pg_catalog.pg_backend_pid()")[0])


@contextmanager
def postgres_errors() -> Iterator[None]:
    try:
        yield
    except errors.InsufficientPrivilege as error:
        raise FatalError(f"Postgres refused us: {reason(error)}.", "`cdc check --sql` prints the grants.") from None
    except psycopg.Error as error:
        raise TransientError(f"Postgres: {reason(error)}") from None


def reason(error: psycopg.Error) -> str:
    """Without what can quote a row: an error's details, and all of a message that is about a value."""
    if (error.sqlstate or "").startswith(_ABOUT_VALUES):
        return f"{type(error).__name__} (SQLSTATE {error.sqlstate}), whose whole message is in Postgres's log"
    return _QUOTED_INPUT.sub("", error.diag.message_primary or str(error).strip().partition("\n")[0])


def _open(scope: Scope, overrides: dict[str, str]) -> Connection:
    ours = {"application_name": scope.application_name, "client_encoding": "UTF8"}
    parameters: dict[str, Any] = {**_DEFAULTS, **_given(scope.settings), **ours, **overrides}
    if region := scope.settings.aws_region:
        host, port = parameters["host"], int(parameters.get("port") or os.environ.get("PGPORT") or 5432)
        parameters["password"] = iam_token(host, port, parameters["user"], region)
    try:
        return WatchedConnection.connect(autocommit=True, **parameters)
    except psycopg.Error as error:
        raise connect_failure(str(error), parameters, scope.settings) from None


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
    if settings.aws_iam:  # the token goes as a password in clear
        given["gssencmode"] = "disable"
        if given.get("sslmode", os.environ.get("PGSSLMODE")) not in ("verify-ca", "verify-full"):
            given["sslmode"] = "require"
    return given


def _require_direct_and_recent(connection: Connection) -> None:
    info = connection.info
    if one_row(connection, "SELECT pg_catalog.current_setting('neon.timeline_id', true)")[0]:
        if re.search(r"-pooler\b", f"{info.host} {info.options}"):
            raise FatalError(
                "`url` leads to Neon's connection pooler, and the reader needs sessions of its own.",
                "Take -pooler out of the endpoint's name.",
            )
    elif backend_pid(connection) != info.backend_pid:  # a pooler invents the one that it announces
        raise FatalError(
            "`url` leads to a connection pooler, such as PgBouncer, and the reader needs sessions of its own.",
            "Use the host and port of Postgres itself.",
        )
    if connection.info.server_version < OLDEST_VERSION:
        version = connection.info.parameter_status("server_version")
        raise FatalError(f"This is Postgres {version}, and Headrace needs 14 or later.", "Upgrade Postgres.")


# JOINED: The server's settings that a reader depends on.

_FREE_SLOTS = "SELECT current_setting('max_replication_slots')::int - count(*) FROM pg_replication_slots"
_MOST_HELD = "SELECT coalesce(max(pg_current_wal_lsn() - restart_lsn), 0)::int8 FROM pg_replication_slots"

SUGGESTED_WAL_GB = 10


def setting(connection: Connection, name: str) -> str:
    return str(one_row(connection, "SELECT current_setting(%s)", name)[0])


def require_logical_wal(connection: Connection) -> None:
    if (level := setting(connection, "wal_level")) != "logical":
        raise FatalError(
            f"Postgres runs with wal_level={level}, so its log does not hold the rows.",
            "ALTER SYSTEM SET wal_level = logical; -- then restart Postgres. On Amazon RDS: rds.logical_replication=1",
        )


def require_free_slot(connection: Connection) -> None:
    if one_row(connection, _FREE_SLOTS)[0] < 1:
        raise FatalError(
            "Postgres has no replication slot free.",
            "Drop one that is no longer used, or raise max_replication_slots and restart Postgres.",
        )


def require_not_synchronous(connection: Connection, scope: Scope) -> None:
    """We confirm only what SELECT sees, and SELECT would see only what we confirm."""
    names = setting(connection, "synchronous_standby_names")
    if {"*", scope.application_name} & set(re.split(r'[\s,()"]+', names.lower())):
        raise FatalError(
            f"With synchronous_standby_names = '{names}' the reader could count as a synchronous standby, "
            "and every commit would hang.",
            "List your real standbys there by name.",
        )


def unlimited_wal(connection: Connection, scope: Scope) -> Finding | None:
    """Unless the server caps the WAL that a slot may hold, or the file accepts that it does not."""
    if scope.settings.wal_limit == "unlimited" or setting(connection, "max_slot_wal_keep_size") != "-1":
        return None
    # The cap holds for every slot of the server, so it must not invalidate one that is behind now.
    gigabytes = max(SUGGESTED_WAL_GB, (2 * one_row(connection, _MOST_HELD)[0] >> 30) + 1)
    return Finding(
        "max_slot_wal_keep_size is unlimited, so the slot of a stopped pipeline would fill Postgres's disk with WAL.",
        "To accept that, write `wal_limit: unlimited` under the connector.\n"
        "Or cap it, for every slot of this server, at what the disk can spare. That needs no restart:",
        ("wal_limit",),
        sql=f"ALTER SYSTEM SET max_slot_wal_keep_size = '{gigabytes}GB'; -- On Amazon RDS: in the parameter group\n"
        "SELECT pg_reload_conf();",
    )


def require_wal_limit(connection: Connection, scope: Scope) -> None:
    """Before a slot is made. The reader waits and does not end, so that it goes on by itself once there is a cap."""
    if finding := unlimited_wal(connection, scope):
        raise TransientError(f"No slot is made: {finding.problem}", f"{finding.remedy}\n{finding.sql}")


# JOINED: Patroni drops an idle slot that it was not told of, when it or Postgres restarts.

# Its settings are not in Postgres. Any role can see the names of its sessions.
_PRESENT = "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE application_name ~ '^Patroni( |$)')"


def patroni_warning(connection: Connection, slot: str) -> Finding | None:
    if not one_row(connection, _PRESENT)[0]:
        return None
    return Finding(
        f"Patroni manages this server, and drops slots that it does not know. Losing {slot} costs a whole refresh.",
        f"With `patronictl edit-config`, add: ignore_slots: [{{name: {slot}, type: logical}}]\n"
        "Patroni 4.1 or later needs none on Postgres 17 or later.",
        ("url",),
        "warning",
    )
