"""What `check` says of documents."""

import pytest
from psycopg.conninfo import make_conninfo

from cdc.errors import ConfigError
from cdc.operations.check import check
from tests.documents.shop import PRODUCT, TABLES, configure


def findings(rig, tables=None, **document):
    configure(rig, tables, product={"table": "products", **document})
    return check(rig.pipeline())


def test_each_mistake_is_named_at_its_key(rig):
    rig.sql(TABLES + "CREATE TABLE lonely (id int PRIMARY KEY, data json)")
    assert findings(rig, **PRODUCT) == []
    tags = {"table": "tags"}
    for document, words, at in [
        ({"embed": {"x": {"table": "tag"}}}, "Did you mean 'public.tags'", ("embed", "x", "table")),
        ({"embed": {"x": {"table": "lonely"}}}, "No foreign key joins", ("embed", "x")),
        ({"embed": {"x": {"table": "lonely", "join": {"id": "di"}}}}, "no column 'di'", ("embed", "x", "join")),
        ({"embed": {"x": {"table": "lonely", "join": {"name": "id"}}}}, "operator does not exist", ()),
        ({"embed": {"x": {"table": "lonely", "join": {"id": "id"}, "order_by": "data"}}}, "ordering operator", ()),
        ({"embed": {"x": tags | {"columns": "lable"}}}, "Did you mean 'label'", ("embed", "x", "columns")),
        ({"embed": {"x": tags | {"order_by": "lable desc"}}}, "no column 'lable'", ("embed", "x", "order_by")),
        ({"embed": {"name": tags}}, "has a column 'name' too", ("embed", "name")),
        ({"embed": {"id": tags}, "columns": "name"}, "is a key column", ("embed", "id")),
        ({"where": {"price": {"gt": "cheap"}}}, 'type integer: "cheap"', ()),
    ]:
        [finding, *_] = findings(rig, **document)
        assert (words in str(finding), finding.level) == (True, "error"), finding
        assert finding.at == ("connectors", "store", "documents", "product", *at)
    [finding] = findings(rig, [{"name": "products", "exclude": "price"}], columns="price")
    assert "no document may hold it" in finding.problem
    with pytest.raises(ConfigError, match=r"yaml:\d+: connectors.store.documents.product.embed.x.table: expected one"):
        findings(rig, embed={"x": {"table": "tags.*"}})


def test_ambiguous_join_lists_choices_that_work(rig):
    rig.sql(TABLES + "CREATE TABLE bans (p int REFERENCES products, t int REFERENCES tags, PRIMARY KEY (p, t))")
    [finding] = findings(rig, table="categories", embed={"x": {"table": "categories"}})
    assert finding.remedy.splitlines()[1:] == ["  join: {parent_id: id}", "  join: {id: parent_id}"]
    [finding] = findings(rig, embed={"x": {"table": "tags"}})
    assert finding.remedy.splitlines()[1:] == [
        "  through: {table: public.bans, join: {id: p}}, join: {t: id}",
        "  through: {table: public.product_tags, join: {id: product_id}}, join: {tag_id: id}",
    ]
    chosen = {"through": {"table": "public.product_tags", "join": {"id": "product_id"}}, "join": {"tag_id": "id"}}
    assert findings(rig, embed={"x": {"table": "tags", **chosen}}) == []


def test_sql_of_findings_mends_weak_identities_and_missing_indexes(rig):
    rig.sql(TABLES)
    rig.sql("""ALTER TABLE reviews REPLICA IDENTITY DEFAULT; ALTER TABLE product_tags DROP CONSTRAINT product_tags_pkey;
               DROP INDEX products_category_id_idx""")
    [finding] = findings(rig, **PRODUCT)
    assert (finding.level, finding.sql.count("REPLICA IDENTITY FULL")) == ("error", 2)
    rig.sql(finding.sql)
    warnings = findings(rig, **PRODUCT)
    assert [(each.level, each.problem.split()[0]) for each in warnings] == [
        ("warning", "public.products"),
        ("warning", "public.product_tags"),
    ]
    for each in warnings:
        rig.sql(each.sql)
    assert findings(rig, **PRODUCT) == []


def test_sql_of_findings_grants_the_schemas_of_types_that_are_compared(rig):
    rig.sql(f"""
        CREATE SCHEMA extensions; CREATE EXTENSION citext SCHEMA extensions;
        CREATE SCHEMA types; CREATE TYPE types.mood AS ENUM ('glad'); CREATE DOMAIN mood AS types.mood;
        CREATE SCHEMA unused; CREATE TYPE unused.size AS ENUM ('big');
        CREATE TABLE users (email extensions.citext PRIMARY KEY);
        CREATE TABLE products (id int PRIMARY KEY, mood mood, size unused.size);
        CREATE ROLE {rig.name} LOGIN REPLICATION PASSWORD 'reader'; GRANT CREATE ON DATABASE {rig.name} TO {rig.name};
        ALTER TABLE users OWNER TO {rig.name}; ALTER TABLE products OWNER TO {rig.name}""")
    try:
        rig.environment["DATABASE_URL"] = make_conninfo(rig.url, user=rig.name, password="reader")
        grants = sorted(each.sql for each in findings(rig, ["users"], where={"mood": "glad"}))
        assert grants == [f'GRANT USAGE ON SCHEMA "{name}" TO "{rig.name}";' for name in ("extensions", "types")]
        rig.sql("".join(grants))
        assert findings(rig, ["users"], where={"mood": "glad"}) == []
    finally:
        rig.sql(f"DROP OWNED BY {rig.name}; DROP ROLE {rig.name}")
