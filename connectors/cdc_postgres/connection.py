"""Connects to Postgres with every setting that shapes a value pinned, and says which errors are worth a retry."""

import os
import re
import selectors
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TypeVar, cast

import psycopg
from psycopg import errors, pq, sql
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict

from cdc import CdcError, FatalError, ServerWait, TransientError
from cdc.tls import aws_errors, tls_refusal
from cdc_postgres.identifiers import quote
from cdc_postgres.scope import Scope
from cdc_postgres.settings import PostgresSettings

T = TypeVar("T")

OLDEST_VERSION = 140000
_TRANSACTION_TIMEOUT_SINCE = 170000
SILENCE_SECONDS = 70  # past our statement_timeout, by which a live server has answered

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
    "synchronous_commit": "local",  # a watermark must be on disk, and need not wait for a standby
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

_rds_clients: dict[str, Any] = {}  # by region. Each renews its own credentials.
_rds_lock = threading.Lock()


class PgConnection(psycopg.Connection[tuple[Any, ...]]):
    """A connection that gives up on a silent server.

    TCP's keepalives do not find every dead one: a proxy or load balancer that has lost the server still answers them.
    """

    server = "Postgres"  # with its address, once that is known
    is_working: Callable[[], bool] | None = None  # asked after each silence, where there is no statement_timeout

    def one_row(self, query: str, *parameters: object) -> tuple[Any, ...]:
        row = self.execute(query.encode(), parameters or None).fetchone()
        assert row is not None
        return row

    def setting(self, name: str) -> str:
        return str(self.one_row("SELECT current_setting(%s)", name)[0])

    def backend_pid(self) -> int:
        """Asks the server for its process id. Neon's proxy announces a different one, though it pools nothing."""
        return int(self.one_row("SELECT pg_catalog.pg_backend_pid()")[0])

    @property
    def transfer_encoding(self) -> str:
        return "SQL_ASCII" if self.info.parameter_status("server_encoding") == "SQL_ASCII" else "UTF8"

    def require_logical_wal(self) -> None:
        if (level := self.setting("wal_level")) != "logical":
            raise FatalError(
                f"Postgres runs with wal_level={level}, so its WAL does not hold the rows.",
                "ALTER SYSTEM SET wal_level = logical; -- then restart Postgres. "
                "On Amazon RDS: rds.logical_replication=1",
            )

    def require_not_synchronous(self, scope: Scope) -> None:
        """Prevents a deadlock: commits would wait for the reader, which confirms only commits that are visible."""
        names = self.setting("synchronous_standby_names")
        if {"*", scope.application_name} & set(re.split(r'[\s,()"]+', names.lower())):
            raise FatalError(
                f"With synchronous_standby_names = '{names}' the reader could count as a synchronous standby, "
                "and every commit would hang.",
                "List your real standbys there by name.",
            )

    def wait(self, gen: PQGen[T], *arguments: Any, **options: Any) -> T:
        with ServerWait(self.server):
            return super().wait(self._until_silent(gen), *arguments, **options)

    def await_input(self, readable: selectors.BaseSelector) -> None:
        """Waits for data, for code that uses libpq directly. `readable` watches this connection's socket."""
        # A process that was frozen in its wait has not looked at the socket since.
        with ServerWait(self.server):
            if not (readable.select(SILENCE_SECONDS) or readable.select(0)):
                self._give_up()
        self.pgconn.consume_input()

    def await_results(self, readable: selectors.BaseSelector) -> list[pq.abc.PGresult]:
        """The results of a command that was sent through libpq, up to its end or the start of a COPY."""
        found: list[pq.abc.PGresult] = []
        while not found or found[-1].status in (pq.ExecStatus.COMMAND_OK, pq.ExecStatus.TUPLES_OK):
            while self.pgconn.is_busy():
                self.await_input(readable)
            if (result := self.pgconn.get_result()) is None:
                break
            if result.status == pq.ExecStatus.FATAL_ERROR:
                raise errors.error_from_result(result)
            found.append(result)
        return found

    def await_end(self, readable: selectors.BaseSelector) -> list[pq.abc.PGresult]:
        """Like `await_results`, and leaves the connection ready for the next command even after an error."""
        try:
            return self.await_results(readable)
        except psycopg.Error as error:
            if error.sqlstate:
                with suppress(psycopg.Error):
                    self.await_results(readable)
            raise

    def _until_silent(self, steps: PQGen[T]) -> PQGen[T]:
        heard = time.monotonic()
        try:
            wanted = next(steps)
            while True:
                if ready := (yield wanted):
                    heard = time.monotonic()
                elif time.monotonic() - heard > SILENCE_SECONDS:
                    if not (self.is_working and self.is_working()):
                        self._give_up()
                    heard = time.monotonic()
                wanted = steps.send(ready)
        except StopIteration as end:
            return cast(T, end.value)

    def _give_up(self) -> NoReturn:
        self.pgconn.finish()  # or a rollback would wait as long again
        raise psycopg.OperationalError(f"no answer for {SILENCE_SECONDS} s, so the connection is assumed dead")


def connect(scope: Scope) -> PgConnection:
    connection = _open(scope, {})
    try:
        with postgres_errors():
            _require_direct_and_recent(connection)
            connection.execute(set_statements(_SESSION, connection))
    except BaseException:
        connection.close()
        raise
    return connection


@contextmanager
def connected(scope: Scope) -> Iterator[PgConnection]:
    """A connection for one command, whose errors become Headrace's own."""
    with postgres_errors(), connect(scope) as connection:
        yield connection


def connect_for_replication(scope: Scope, beside: PgConnection) -> PgConnection:
    """Connects to the same server as `beside`, whichever of the URL's hosts that is."""
    info = beside.info
    address = {"host": info.host, "hostaddr": info.hostaddr, "port": str(info.port), "user": info.user}
    # SQL_ASCII would make the server check each value, and one bad byte would then stop replication for good.
    return _open(scope, {**address, "replication": "database", "client_encoding": beside.transfer_encoding})


def set_statements(settings: dict[str, str], connection: PgConnection) -> bytes:
    if connection.info.server_version >= _TRANSACTION_TIMEOUT_SINCE:
        settings = {"transaction_timeout": "0", **settings}  # it ends the session, so a long read would never finish
    return ";".join(f"SET {name} = {sql.quote(value)}" for name, value in settings.items()).encode()


@contextmanager
def postgres_errors() -> Iterator[None]:
    try:
        yield
    except errors.InsufficientPrivilege as error:
        raise FatalError(f"Postgres refused us: {reason(error)}.", "`cdc check --sql` prints the grants.") from None
    except psycopg.Error as error:
        raise TransientError(f"Postgres: {reason(error)}") from None


def reason(error: psycopg.Error) -> str:
    """An error's text without what can quote a row: its details, and all of a message that is about a value."""
    if (error.sqlstate or "").startswith(_ABOUT_VALUES):
        return f"{type(error).__name__} (SQLSTATE {error.sqlstate}), whose whole message is in Postgres's log"
    return _QUOTED_INPUT.sub("", error.diag.message_primary or str(error).strip().partition("\n")[0])


def _require_direct_and_recent(connection: PgConnection) -> None:
    info = connection.info
    if connection.one_row("SELECT pg_catalog.current_setting('neon.timeline_id', true)")[0]:
        if re.search(r"-pooler\b", f"{info.host} {info.options}"):
            raise FatalError(
                "`url` leads to Neon's connection pooler, and the reader needs sessions of its own.",
                "Take -pooler out of the endpoint's name.",
            )
    elif connection.backend_pid() != info.backend_pid:  # a pooler invents the one that it announces
        raise FatalError(
            "`url` leads to a connection pooler, such as PgBouncer, and the reader needs sessions of its own.",
            "Use the host and port of Postgres itself.",
        )
    if info.server_version < OLDEST_VERSION:
        version = info.parameter_status("server_version")
        raise FatalError(f"This is Postgres {version}, and Headrace needs 14 or later.", "Upgrade Postgres.")


def _open(scope: Scope, overrides: dict[str, str]) -> PgConnection:
    ours = {"application_name": scope.application_name, "client_encoding": "UTF8"}
    parameters: dict[str, Any] = {**_DEFAULTS, **_given(scope.settings), **ours, **overrides}
    if region := scope.settings.aws_region:
        host, port = parameters["host"], int(parameters.get("port") or os.environ.get("PGPORT") or 5432)
        parameters["password"] = _iam_token(host, port, parameters["user"], region)
    try:
        with ServerWait(_server(parameters)):
            connection = PgConnection.connect(autocommit=True, **parameters)
    except psycopg.Error as error:
        raise _connect_failure(str(error), parameters, scope.settings) from None
    connection.server = f"Postgres at {connection.info.host}:{connection.info.port}"
    return connection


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


def _iam_token(host: str, port: int, user: str, region: str) -> str:
    """A password for Amazon RDS or Aurora. It lasts 15 minutes, so each connection gets its own."""
    with _rds_lock, aws_errors():
        import boto3

        # One that fails is not put back, since a client never looks again for credentials that it did not find.
        client = _rds_clients.pop(region, None) or boto3.Session().client("rds", region_name=region)
        token = str(client.generate_db_auth_token(host, port, user))
        _rds_clients[region] = client
        return token


def _server(parameters: Mapping[str, str]) -> str:
    return f"Postgres at {parameters.get('host', 'localhost')}:{parameters.get('port', 5432)}"


def _connect_failure(text: str, parameters: Mapping[str, str], settings: PostgresSettings) -> CdcError:
    """Says why a connection failed, and whether a retry can help. libpq gives no code, only text."""
    server = _server(parameters)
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
    if (refusal := tls_refusal(server, text)) and not _some_host_is_only_down(text):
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


def _some_host_is_only_down(text: str) -> bool:
    """Whether some host failed for no TLS reason. A standby's bad certificate must not end the wait for it."""
    attempts = re.findall(r"(?ms)^- (host: .*?, port: .*?), hostaddr: (.*?)(?=^- host: |\Z)", text)
    return bool({host for host, _ in attempts} - {host for host, why in attempts if tls_refusal(host, why)})
