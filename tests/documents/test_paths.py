"""Which paths the tracer finds in a query's text, and which columns it finds read. No server is needed."""

from dataclasses import replace

import pytest

from cdc_postgres.catalog.documents.functions import why_opaque
from cdc_postgres.catalog.documents.planner import definition_of
from cdc_postgres.settings import DocumentSettings
from cdc_postgres.tracer.paths import ColumnFacts, RelationFacts
from cdc_postgres.tracer.query import trace_field, trace_query
from cdc_postgres.tracer.tokens import from_names, tokenize
from tests.documents.shop import PRODUCT

TYPES = {"name": "text", "unit": "text", "ids": "integer[]", "price": "numeric", "data": "jsonb"}
TABLES = {
    "p": "id tenant name price ids data secret",
    "r": "id tenant p_id stars price unit data value secret",
    "t": "id tenant name",
    "l": "tenant p_id t_id",
}
UNIQUE = {"p": ("tenant", "id"), "r": ("id",), "t": ("tenant", "id"), "l": ("tenant", "p_id", "t_id")}
FACTS = {
    name: RelationFacts(
        oid,
        "public",
        name,
        tuple(
            ColumnFacts(each, TYPES.get(each, "integer"), each != "price", each == "ids") for each in columns.split()
        ),
        (UNIQUE[name],),
    )
    for oid, (name, columns) in enumerate(TABLES.items())
}
NAMES = list(TABLES)


def relations(text):
    words = {token.text for token in tokenize(text)}
    return [facts for name, facts in FACTS.items() if name in words]


def traced(text, key="k"):
    return trace_query(text, relations(text), ["public"], [], key.split())


def paths(found):
    """Each use as `table`, with `*` if it is a root, `?` if it has no path, or else the columns that lead on."""
    assert found.not_understood == ""
    marks = ("*" if use.key else f"({' '.join(use.leads)})" if use.links else "?" for use in found.uses)
    return " ".join(NAMES[use.oid] + mark for use, mark in zip(found.uses, marks, strict=True))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("SELECT p.id k FROM p LEFT JOIN r ON p_id = p.id AND stars > 2", "p* r(p_id)"),
        ("SELECT r.id k FROM p LEFT JOIN r ON p_id = p.id", "p? r*"),
        ("SELECT r.id k FROM p LEFT JOIN r ON true WHERE p_id = p.id", "p(id) r*"),
        ("SELECT p.id k FROM p FULL JOIN r ON p_id = p.id", "p* r?"),
        ("SELECT p.id k FROM p JOIN r ON p_id = p.id OR stars = 1", "p* r?"),
        ("SELECT p.id k FROM p, r WHERE p_id = p.id IS NOT TRUE", "p* r?"),
        ("SELECT p.id k FROM p, r WHERE NOT p_id = p.id", "p* r?"),
        ("SELECT p.id k FROM p, r WHERE p_id <> ALL (ids)", "p* r?"),
        ("SELECT id k FROM p WHERE id NOT IN (SELECT p_id FROM r)", "p* r?"),
        ("SELECT id k FROM p NATURAL JOIN t", "p* t(id tenant name)"),
        ("SELECT id k, n FROM p JOIN (SELECT p_id id, count(*) n FROM r GROUP BY 1) g USING (id)", "p* r(p_id)"),
        ("SELECT price k FROM r GROUP BY 1", "r?"),  # 1.0 and 1.00 are one group
        ("SELECT id k FROM p ORDER BY name LIMIT 9", "p?"),
        ("SELECT id k FROM p UNION SELECT id FROM t LIMIT 9", "p? t?"),
        ("SELECT p_id k, rank() OVER (PARTITION BY p_id ORDER BY stars) FROM r", "r*"),
        ("SELECT id k, rank() OVER (PARTITION BY p_id ORDER BY stars) FROM r", "r?"),
        ("SELECT DISTINCT ON (1) p_id k, stars FROM r", "r*"),
        ("SELECT 'p-' || id k FROM p UNION ALL SELECT 't-' || id::text FROM t", "p* t*"),
        ("SELECT concat('p-', id) k FROM p", "p?"),
        ("SELECT id k, ARRAY(SELECT name FROM t WHERE id = ANY (ids)) FROM p", "p* t(id)"),
        ("SELECT id k, (SELECT count(*) FROM p WHERE t.id = ANY (ids)) FROM t", "t* p(ids)"),
        ("SELECT id k, ARRAY(SELECT name FROM unnest(ids) u JOIN t ON t.id = u) FROM p", "p* t(id)"),
        (
            "SELECT id k, ARRAY(SELECT name FROM t WHERE id IN (SELECT t_id FROM l WHERE p_id = p.id)) FROM p",
            "p* t(id) l(p_id)",
        ),
        (
            "SELECT p.id k FROM p JOIN t ON t.tenant = p.tenant"
            " JOIN l ON (l.tenant, p_id, t_id) = (p.tenant, p.id, t.id)",
            "p* t(id) l(tenant p_id)",
        ),
        ("SELECT p.id k FROM p JOIN r ON r.id = (SELECT max(id) FROM r WHERE p_id = p.id)", "p* r(id) r(p_id)"),
        ("SELECT id k, (SELECT 1 FROM r, jsonb_each(r.data) WHERE p_id = value) FROM r o", "r* r?"),
        ("SELECT id k, (SELECT 1 FROM t, jsonb_each(o.data) WHERE id = value) FROM r o", "r* t?"),
        ("WITH t AS (SELECT p_id id FROM r) SELECT p.id k FROM p JOIN t ON t.id = p.id", "p* r(p_id) t?"),
        (
            "SELECT id k, (WITH RECURSIVE up AS (SELECT id, tenant FROM t WHERE id = p.id UNION ALL"
            " SELECT t.id, t.tenant FROM t JOIN up ON t.id = up.tenant) CYCLE id SET seen USING way"
            " SELECT count(*) FROM up WHERE NOT seen) FROM p",
            "p* t(id) t?",
        ),
    ],
)
def test_only_an_equality_that_restricts_makes_a_path(text, expected):
    assert paths(traced(text)) == expected


def test_key_of_several_columns_needs_one_row_that_gives_all_of_it():
    assert paths(traced("SELECT p.id k, t_id j FROM p JOIN l ON p_id = p.id", "k j")) == "p(id) l*"
    assert paths(traced("SELECT p.id k, t.id j FROM p, t", "k j")) == "p? t?"
    both = "SELECT 'p' k, id FROM p UNION ALL SELECT 't', id FROM t"
    assert (paths(found := traced(both, "k id")), found.key_sources) == ("p* t*", (0, 1))
    assert paths(traced(f"SELECT *, count(*) OVER (PARTITION BY id) FROM ({both}) u", "k id")) == "p? t?"


def test_unique_column_has_one_spelling_only_within_its_table():
    priced = [replace(FACTS[name], unique=(("price",),)) for name in "pr"]
    for text, expected in [
        ("SELECT DISTINCT price k FROM p", "p* r?"),
        ("SELECT price k FROM p UNION ALL SELECT price FROM r", "p* r*"),
        ("SELECT price k FROM p UNION SELECT price FROM r", "p? r?"),  # one may have 1.0, and the other 1.00
        ("SELECT price k FROM p FULL JOIN r USING (price)", "p? r?"),
    ]:
        assert paths(trace_query(text, priced, ["public"], [], ["k"])) == expected


def test_minimum_and_maximum_are_not_taken_for_one_row():
    ends = "SELECT p_id, min(stars) low, max(value) high FROM r GROUP BY 1"
    found = traced(f"SELECT p.id k FROM p JOIN ({ends}) e ON p_id = p.id JOIN t ON (t.id, t.tenant) = (low, high)")
    assert paths(found) == "p* r(p_id) t(id)"


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("SELECT date_trunc(unit, 'epoch'::timestamp) FROM r", "unit"),
        ("SELECT jsonb_typeof(data -> unit) || (data #>> '{a}') FROM r", "unit data"),
        ("SELECT string_agg(unit, ',' ORDER BY stars DESC) FILTER (WHERE value > 0) FROM r", "stars unit value"),
        ("SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY stars) FROM r", "stars"),
        ('SELECT pg_catalog.upper(unit COLLATE "C") FROM r WHERE stars OPERATOR(pg_catalog.=) 1', "stars unit"),
        ("SELECT substring(unit FROM stars FOR value) || trim(BOTH 'x' FROM unit) FROM r", "stars unit value"),
        ("SELECT make_interval(days => stars) FROM r WHERE r.UNIT ~* 'a' /* secret */", "stars unit"),
        ("SELECT to_tsvector('simple', unit) @@ 'a' AND data ? 'b' AND (data)['c'] IS NULL FROM r", "unit data"),
        ("EXISTS (SELECT * FROM r WHERE stars = 1)", "stars"),
        ("SELECT stars FROM (SELECT * FROM r) s", "stars"),
        ("SELECT count(*) FROM (SELECT DISTINCT * FROM r) s", TABLES["r"]),
        ("SELECT jsonb_agg(r) FROM r", TABLES["r"]),
        ("SELECT jsonb_agg(s.*) FROM (SELECT stars, secret AS x FROM r) s", "stars secret"),
        ("SELECT stars FROM (SELECT stars, secret FROM r ORDER BY 2 LIMIT 1) s", "stars secret"),
        ("SELECT c FROM r s (a, b, c)", "p_id"),
    ],
)
def test_every_column_that_matters_counts_as_read(expression, expected):
    found = trace_field(expression, FACTS["t"], [FACTS["t"], FACTS["r"]], ["public"])
    assert (found.not_understood, " ".join(found.uses[1].columns)) == ("", expected)


@pytest.mark.parametrize("rest", ["WHERE xmin::text = '1'", "WHERE id IN (TABLE r)", "TABLESAMPLE x (1)", "WHERE ?! ("])
def test_what_is_not_understood_reads_every_column_and_has_no_path(rest):
    found = traced(f"SELECT id k FROM p {rest}")
    assert found.not_understood
    assert (found.uses[0].columns, found.uses[0].leads, found.key_sources) == (tuple(TABLES["p"].split()), (), ())


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "SELECT x INTO m, n FROM a, ONLY s.b c, (d JOIN e ON f(x, y)), ONLY (g) WHERE z ORDER BY x, y",
            "a b d e g",
        ),
        ("SELECT x IS DISTINCT FROM y, z FROM (SELECT x, y FROM a) q, b; RETURN x, ARRAY[y, z]", "a b"),
        ("SELECT x IN (TABLE a), y FROM b JOIN c USING (x, y) GROUP BY x, y", "a b c"),
        ("SELECT x.distinct FROM db.s.a JOIN b ON b.order = 1, c", "a b c"),
    ],
)
def test_tables_of_a_function_are_found_wherever_a_from_has_them(body, expected):
    assert " ".join(name for _, name in from_names(tokenize(body))) == expected


@pytest.mark.parametrize(
    ("body", "is_opaque"),
    [
        ("RETURN QUERY EXECUTE format('TABLE %I', name)", True),
        ("DO $$ BEGIN PERFORM FROM a; END $$", True),
        ("SET LOCAL search_path = other; SELECT x FROM a", True),
        ('SELECT x FROM U&"\\0061"', True),
        ("SELECT t.execute AS execute, 'execute' FROM t -- execute", False),
    ],
)
def test_function_whose_text_does_not_name_its_tables_is_opaque(body, is_opaque):
    assert bool(why_opaque(tokenize(body))) == is_opaque


def test_document_by_embed_keeps_the_digest_that_is_stored():
    assert definition_of(DocumentSettings.model_validate(PRODUCT)) == "389b29aa2ef9612b"
