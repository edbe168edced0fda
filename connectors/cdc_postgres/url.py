"""Turns the forms of database URL that applications keep into the one that libpq reads."""

import re
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from cdc.settings import invalid, is_host

_SCHEME = re.compile(r"(jdbc:)?postgres(?:ql)?(?:\+\w+)?://", re.IGNORECASE)
_QUERY = re.compile(r"(postgresql://(?:[^@/]*@)?[^?]*)\?(.*)", re.DOTALL)
_SCHEMAS = ("schema", "currentSchema")
# These tune the application's own pool or driver, and say nothing of which database or how safely.
_IGNORED = re.compile(
    r"connection_limit|(pool|socket)_timeout|(prepared_)?statement_cache_size|replication"
    r"|(cancelSignal|connect|gssResponse|login|query|socket|sslResponse)Timeout|tcp(KeepAlive|NoDelay)"
    r"|ApplicationName|assumeMinServerVersion|autosave|cleanupSavepoints|stringtype|readOnly(Mode)?"
    r"|(adaptiveFetch|binaryTransfer|databaseMetadataCache|preparedStatementCache|reWriteBatchedInserts)[A-Za-z]*"
    r"|defaultRowFetchSize|maxResultBuffer|preferQueryMode|prepareThreshold|escapeSyntaxCallMode"
    r"|(receive|send|maxSend)BufferSize|logger(File|Level)|log(ServerErrorDetail|UnclosedConnections)"
    r"|targetServerType|loadBalanceHosts|hostRecheckSeconds"  # the primary is used in any case
)
_JDBC_NAMES = {
    "channelBinding": "channel_binding",
    "gssEncMode": "gssencmode",
    "requireAuth": "require_auth",
    "sslNegotiation": "sslnegotiation",
}
_JAVA_CLASSES = ("sslfactory", "sslhostnameverifier", "socketFactory", "authenticationPluginClassName")


def libpq_url(text: str) -> str:
    """Reads a URL as applications keep it: libpq's own, or JDBC's, SQLAlchemy's or Prisma's spelling of one."""
    url = re.sub(r"^jdbc:postgresql:(?!/)", "jdbc:postgresql://localhost/", text.strip())
    if scheme := _SCHEME.match(url):
        url = "postgresql://" + url[scheme.end() :]
        if parts := _QUERY.fullmatch(url):
            kept = "&".join(_parameters(parts[2], is_jdbc=bool(scheme[1])))
            url = f"{parts[1]}?{kept}" if kept else parts[1]
    if not _is_well_formed(_parsed(url)):
        raise invalid(
            "expected postgresql://user:password@host:port/database. Percent-encode any @ : / or %, or use `password`."
        )
    return url


def _parameters(query: str, is_jdbc: bool) -> list[str]:
    given = (query.replace("+", "%20") if is_jdbc else query).split("&")
    kept: list[str] = []
    for parameter in filter(None, given):
        name, _, value = parameter.partition("=")
        if name == "pgbouncer" and value != "false":
            raise invalid("pgbouncer=true says that this is a pooler's address. Give that of Postgres itself.")
        if name in _JAVA_CLASSES:
            raise invalid(f"`{name}` names a Java class. Remove it, and use `sslmode`, `tls` or `aws_iam` instead.")
        if name in _SCHEMAS and value != "public":
            raise invalid(f"`{name}` in a URL is not followed. Remove it, and write each table as schema.table.")
        if is_jdbc and name == "ssl" and value.lower() in ("", "true", "false"):
            if value.lower() != "false":  # libpq would take it, and not verify the server as JDBC does
                kept.insert(0, "sslmode=verify-full")
        elif not (_IGNORED.fullmatch(name) or name in (*_SCHEMAS, "pgbouncer") or parameter == "gssEncMode=allow"):
            kept.append(_JDBC_NAMES.get(name, name) + parameter.removeprefix(name))
            if not _parsed(f"postgresql://?{kept[-1]}") and "@" not in query:  # or it may be part of a password
                raise _unknown(name, after_password=any("pass" in each for each in kept[:-1]))
    return kept


def _unknown(name: str, after_password: bool) -> Exception:
    if name == "password":
        return invalid("the password cannot be read. Percent-encode any = or %, or use `password`.")
    if after_password:
        return invalid("Postgres's client lacks a parameter after the password. Remove it, or percent-encode any &.")
    return invalid(f"Postgres's client has no parameter `{name}`, or cannot read its value. Remove it.")


def _parsed(url: str) -> dict[str, Any]:
    try:
        return conninfo_to_dict(url)
    except psycopg.ProgrammingError:  # its text may quote the password
        return {}


def _is_well_formed(parts: dict[str, Any]) -> bool:
    # A stray @ or / leaves part of the password in the host, port or database, which messages show.
    misplaced = "@" in f"{parts.get('host')}{parts.get('dbname')}"
    hosts = [host for host in str(parts.get("host", "")).split(",") if host and not host.startswith("/")]
    has_ports = re.fullmatch(r"[\d,]*", str(parts.get("port", "")))
    return bool(parts and not misplaced and all(map(is_host, hosts)) and has_ports)
