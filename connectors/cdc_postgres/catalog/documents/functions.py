"""Finds the functions that SQL calls, and refuses what makes its result change with no change to any row.

`provolatile` does not tell: `now`, `concat` and `to_jsonb` are all stable. Functions go by their names, so an overload
counts as much as the one that Postgres would choose.

A function's text must tell which tables it reads. Its locks cannot, where the document holds that lock for another use.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cdc_postgres.catalog.types import FIRST_USER_OID
from cdc_postgres.connection import PgConnection
from cdc_postgres.identifiers import display
from cdc_postgres.tracer.tokens import FunctionCall, SqlToken, attributes, calls, from_names, tokenize, with_neighbours

_IS_OWN = f"""p.oid >= {FIRST_USER_OID} AND NOT EXISTS (
    SELECT FROM pg_depend WHERE (classid, objid, deptype) = ('pg_proc'::regclass, p.oid, 'e'))"""
# Only a superuser can call a C function immutable, as the usual wrapper of unaccent does. It then reads no table.
_FUNCTIONS = f"""
    SELECT nspname, proname, provolatile = 'v', provolatile = 's', {_IS_OWN},
           CASE WHEN p.oid >= {FIRST_USER_OID} AND lanname IN ('sql', 'plpgsql')
                THEN concat_ws(E'\\n', pg_get_expr(proargdefaults, 0), coalesce(pg_get_function_sqlbody(p.oid), prosrc))
                WHEN lanname = 'internal' OR (lanname, provolatile) = ('c', 'i') THEN '' END,
           md5(concat(prosrc, proconfig, proisstrict, pg_get_expr(proargdefaults, 0),
                      (SELECT a::text FROM pg_aggregate a WHERE aggfnoid = p.oid))),
           coalesce((SELECT substr(setting, 13) FROM unnest(proconfig) setting WHERE setting ~ '^search_path='), ''),
           EXISTS (SELECT FROM pg_type WHERE oid = proargtypes[0] AND typtype = 'c')
      FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace JOIN pg_language l ON l.oid = prolang
     WHERE proname = ANY(%s::name[]) ORDER BY nspname, proname, p.oid::regprocedure::text
"""
# An implicit cast leaves no sign in the text.
_INDIRECT = f"""
    SELECT nspname, proname, pronargs FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
     WHERE {_IS_OWN} AND p.oid IN (
           SELECT oprcode::oid FROM pg_operator WHERE strpos(%(signs)s, oprname::text) > 0
     UNION SELECT castfunc FROM pg_cast WHERE castcontext = 'i' OR %(casts)s
     UNION SELECT unnest(ARRAY[aggtransfn, aggfinalfn, aggcombinefn, aggmtransfn, aggminvtransfn, aggmfinalfn])::oid
             FROM pg_aggregate JOIN pg_proc a ON a.oid = aggfnoid WHERE a.proname = ANY(%(names)s::name[]))
     ORDER BY 1, 2, 3
"""
# Each name is looked for in its own schemas. A partition's changes are those of its root.
_RELATIONS = """
    SELECT DISTINCT ON (number) number, root.oid, root_schema.nspname, root.relname, root.relkind,
           CASE c.relkind WHEN 'v' THEN pg_get_viewdef(c.oid) END
      FROM unnest(%s::int[], %s::name[], %s::name[]) WITH ORDINALITY named (number, schema, name, place)
      JOIN pg_namespace n ON n.nspname = schema JOIN pg_class c ON (c.relnamespace, c.relname) = (n.oid, name)
      JOIN pg_class root ON root.oid = coalesce(pg_partition_root(c.oid), c.oid)
      JOIN pg_namespace root_schema ON root_schema.oid = root.relnamespace
     WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f', 'S') ORDER BY number, place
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
_RUNS_QUERIES = re.compile(r"crosstab\d?|connectby|xpath_table")  # of Postgres's own extensions, and not volatile
_MOMENT = re.compile(r"\b(now|today|tomorrow|yesterday)\b", re.IGNORECASE)


@dataclass(eq=False)
class UnstableSql(Exception):
    """Something whose value no change to a row announces. `start` is its place in the text, if it is there itself."""

    what: str
    why: str
    start: int | None = None


class OpaqueFunction(Exception):
    """A function whose text does not tell which tables it reads. The message names it, and says why."""


class FunctionRead(NamedTuple):
    """A table that a function selects from, itself or through a view or a partition."""

    function: str
    schema: str
    name: str
    is_in_wal: bool


class _Body(NamedTuple):
    """The text of a document's SQL, or of a view or function that it uses."""

    text: str
    within: str  # the view or function, as a message names it
    search_path: tuple[str, ...]
    is_of_function: bool  # so Postgres does not tell which tables it reads

    def unstable(self, what: str, why: str, start: int) -> UnstableSql:
        return UnstableSql(f"{what} in {self.within}", why) if self.within else UnstableSql(what, why, start)


@dataclass
class CalledFunctions:
    """What some SQL calls, itself and through the user's own functions."""

    names: set[str] = field(default_factory=set)  # of all that might be calls
    own: dict[str, str] = field(default_factory=dict)  # the user's, each with a digest of its definitions
    named: set[tuple[str, str]] = field(default_factory=set)  # each schema and name that those may select from
    reads: list[FunctionRead] = field(default_factory=list)
    followed: set[object] = field(default_factory=set)  # functions and views, each with a search path


def called_functions(connection: PgConnection, texts: Mapping[str, str], search_path: Sequence[str]) -> CalledFunctions:
    """`texts` are some SQL under "", and its views by their labels. Raises `UnstableSql` or `OpaqueFunction`."""
    found, path = CalledFunctions(), tuple(search_path)
    waiting = [_Body(text, view and f"the view {view}", path, False) for view, text in texts.items()]
    for body in waiting:  # which grows
        tokens = tokenize(body.text)
        for token, why in _unstable_words(tokens):
            raise body.unstable(body.text[token.start : token.end], why, token.start)
        if body.is_of_function and (why := why_opaque(tokens)):
            raise OpaqueFunction(f"{body.within} {why}")
        waiting += _follow_calls(connection, body, tokens, found)
        if body.is_of_function:
            waiting += _follow_tables(connection, body, tokens, found)
    return found


def why_opaque(tokens: Sequence[SqlToken]) -> str:
    """What keeps a function's text from telling which tables it reads, if anything does."""
    for before, token, after in with_neighbours(tokens):
        if before.is_sign(".") or before.is_word("as"):
            continue
        if token.is_word("execute") or (token.is_word("do") and (after.kind == "string" or after.is_word("language"))):
            return f"builds SQL as it runs, with {token.text.upper()}"
        is_set = before.is_word("set", "local", "session", "reset")
        if is_set and token.is_name and token.text in ("search_path", "schema", "role", "all"):
            return "changes what names mean as it runs, with SET"
        if before.is_word("u") and token.is_sign("&") and after.kind == "quoted":
            return "spells a name with U&"
    return ""


def _follow_calls(
    connection: PgConnection, body: _Body, tokens: Sequence[SqlToken], found: CalledFunctions
) -> Iterator[_Body]:
    """Notes what a body calls, and yields the body of each of the user's functions that is met for the first time."""
    made = list(calls(tokens))
    made += _indirect_calls(connection, tokens, made)
    possible = [*made, *attributes(tokens)]
    found.names |= {call.name for call in made}
    functions = connection.execute(_FUNCTIONS, [[call.name for call in possible]]).fetchall() if possible else []
    for call in possible:
        schemas = [call.schema] if call.schema else ["pg_catalog", *body.search_path]
        for schema, name, is_volatile, is_stable, is_own, source, digest, own_path, takes_row in functions:
            if name != call.name or schema not in schemas or not (takes_row or call in made):
                continue
            found.names.add(name)
            label = f"{display(schema, name)}()"
            if not is_own:
                if reason := _why_unstable(call, schema, is_volatile, is_stable):
                    raise body.unstable(f"{name}()", reason, call.start)
                if _RUNS_QUERIES.fullmatch(name):
                    raise OpaqueFunction(f"{label} runs a query that it is given as text")
                continue
            if source is None:
                raise OpaqueFunction(f"{label} is written in neither SQL nor PL/pgSQL")
            listed = (token.text for token in tokenize(own_path) if token.is_name)
            path = tuple(connection.info.user if each == "$user" else each for each in listed) or body.search_path
            if (label, digest, source, path) not in found.followed:
                found.followed.add((label, digest, source, path))
                found.own[label] = found.own.get(label, "") + digest + source
                yield _Body(source, label, path, True)


def _indirect_calls(
    connection: PgConnection, tokens: Sequence[SqlToken], made: Sequence[FunctionCall]
) -> list[FunctionCall]:
    """The user's functions behind operators, casts and aggregates that these tokens might mean."""
    signs = "".join(token.text if token.kind == "sign" else " " for token in tokens)
    casts = any(token.is_sign("::") or token.is_word("cast") for token in tokens)
    found = connection.execute(_INDIRECT, {"signs": signs, "casts": casts, "names": [call.name for call in made]})
    return [FunctionCall(schema, name, arguments, 0) for schema, name, arguments in found]


def _follow_tables(
    connection: PgConnection, body: _Body, tokens: Sequence[SqlToken], found: CalledFunctions
) -> Iterator[_Body]:
    """Notes the tables that a function selects from, and yields the views."""
    candidates = [
        (number, schema, name)
        for number, (given, name) in enumerate(from_names(tokens))
        for schema in ([given] if given else ["pg_catalog", *body.search_path])
    ]
    if not candidates:
        return
    found.named |= {(schema, name) for _, schema, name in candidates}
    relations = connection.execute(_RELATIONS, list(map(list, zip(*candidates, strict=True)))).fetchall()
    for _, oid, schema, name, kind, definition in relations:
        found.named.add((schema, name))
        if definition is None or oid < FIRST_USER_OID:
            found.reads.append(FunctionRead(body.within, schema, name, kind in "rp" and oid >= FIRST_USER_OID))
        elif (oid, body.search_path) not in found.followed:
            found.followed.add((oid, body.search_path))
            found.own[body.within] += definition
            yield body._replace(text=definition)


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
