"""Finds the functions that SQL calls, and refuses what makes its result change with no change to any row.

`provolatile` does not tell: `now`, `concat` and `to_jsonb` are all stable. Functions go by their names, so an overload
counts as much as the one that Postgres would choose.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from cdc_postgres.catalog.types import FIRST_USER_OID
from cdc_postgres.connection import PgConnection
from cdc_postgres.identifiers import display
from cdc_postgres.tracer.tokens import FunctionCall, SqlToken, calls, names_after_from, tokenize, with_neighbours

_FUNCTIONS = f"""
    SELECT nspname, proname, provolatile = 'v', provolatile = 's',
           p.oid >= {FIRST_USER_OID} AND NOT EXISTS (
               SELECT FROM pg_depend WHERE (classid, objid, deptype) = ('pg_proc'::regclass, p.oid, 'e')),
           CASE WHEN p.oid >= {FIRST_USER_OID} AND lanname IN ('sql', 'plpgsql')
                THEN concat_ws(E'\\n', pg_get_expr(proargdefaults, 0), coalesce(pg_get_function_sqlbody(p.oid), prosrc))
                ELSE '' END,
           md5(concat(prosrc, proconfig, proisstrict, pg_get_expr(proargdefaults, 0),
                      (SELECT a::text FROM pg_aggregate a WHERE aggfnoid = p.oid)))
      FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace JOIN pg_language l ON l.oid = prolang
     WHERE proname = ANY(%s::name[]) ORDER BY nspname, proname, p.oid::regprocedure::text
"""

CLOCK = "depends on the clock"
_SESSION = "depends on the session or the server"
_KEYWORDS = {
    **dict.fromkeys(("current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"), CLOCK),
    **dict.fromkeys(("current_user", "current_role", "session_user", "system_user", "user"), _SESSION),
    **dict.fromkeys(("current_catalog", "current_schema"), _SESSION),
}
_CLOCK_FUNCTIONS = re.compile(r"now|timeofday|(transaction|statement|clock)_timestamp")
_SESSION_FUNCTIONS = re.compile(
    r"pg_(?!typeof|input_|size_|column_size|collation_for).*|current_.*|txid_.*|inet_(client|server)_.*"
    r"|has_.*_privilege|.*_to_xml.*|.*_description|version|mxid_age|getpgusername|row_security_active"
)
_MOMENT = re.compile(r"\b(now|today|tomorrow|yesterday)\b", re.IGNORECASE)


@dataclass(eq=False)
class UnstableSql(Exception):
    """Something whose value no change to a row announces. `start` is its place in the text, if it is there itself."""

    what: str
    why: str
    start: int | None = None


@dataclass
class CalledFunctions:
    """What some SQL calls, itself and through the user's own functions."""

    names: set[str] = field(default_factory=set)  # of all that might be calls
    own: dict[str, str] = field(default_factory=dict)  # the user's, each with a digest of its definitions
    tables: dict[tuple[str | None, str], str] = field(default_factory=dict)  # names that those select from, and which


def called_functions(connection: PgConnection, text: str, search_path: Sequence[str]) -> CalledFunctions:
    """Raises `UnstableSql`."""
    found, waiting = CalledFunctions(), [(text, "")]
    for body, within in waiting:  # which grows
        tokens, suffix = tokenize(body), f" in {within}" if within else ""
        for token, why in _unstable_words(tokens):
            raise UnstableSql(body[token.start : token.end] + suffix, why, None if within else token.start)
        made = list(calls(tokens))
        found.names |= {call.name for call in made}
        functions = connection.execute(_FUNCTIONS, [[call.name for call in made]]).fetchall() if made else []
        digests: dict[str, str] = {}
        for call in made:
            for schema, name, is_volatile, is_stable, is_own, source, digest in functions:
                if name != call.name or schema not in ([call.schema] if call.schema else ["pg_catalog", *search_path]):
                    continue
                label = f"{display(schema, name)}()"
                if not is_own and (reason := _why_unstable(call, schema, is_volatile, is_stable)):
                    raise UnstableSql(f"{name}(){suffix}", reason, None if within else call.start)
                if is_own and label not in found.own and digest not in digests.get(label, ""):
                    digests[label] = digests.get(label, "") + digest + source
                    waiting.append((source, label))
                    found.tables |= dict.fromkeys(names_after_from(tokenize(source)), label)
        found.own |= digests
    return found


def possible_moments(text: str) -> list[re.Match[str]]:
    """The words in strings, such as 'today', that mean the present if Postgres reads them as a date."""
    strings = (token for token in tokenize(text) if token.kind == "string")
    return [word for token in strings for word in _MOMENT.finditer(text, token.start, token.end)]


def _unstable_words(tokens: Sequence[SqlToken]) -> Iterator[tuple[SqlToken, str]]:
    for index, (before, token, _) in enumerate(with_neighbours(tokens)):
        if token.is_word(*_KEYWORDS) and not (before.is_sign(".") or before.is_word("as")):
            yield token, _KEYWORDS[token.text]
        elif token.kind == "string" and _MOMENT.search(token.text):
            casts = "".join(each.text for each in tokens[index + 1 : index + 7])
            if before.is_word("date", "timestamp", "timestamptz") or re.match(r"(::text\)?)?::(date|time)", casts):
                yield token, CLOCK


def _why_unstable(call: FunctionCall, schema: str, is_volatile: bool, is_stable: bool) -> str:
    if schema == "pg_catalog" and (_CLOCK_FUNCTIONS.fullmatch(call.name) or call[1:3] == ("age", 1)):
        return CLOCK
    if is_volatile:
        return "writes, or gives another result each time"
    return _SESSION if schema == "pg_catalog" and is_stable and _SESSION_FUNCTIONS.fullmatch(call.name) else ""
