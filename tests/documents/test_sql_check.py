"""What `check` says of SQL: how changes are traced, what that needs, and what it refuses."""

import json

import pytest
from psycopg.conninfo import make_conninfo

from cdc.errors import ConfigError
from cdc_postgres.check.source import check
from tests.documents.shop import ROWS, TABLES, configure

RATING = "SELECT avg(stars) FROM reviews WHERE product_id = products.id"
MORE = """
    CREATE TABLE users (id int PRIMARY KEY, name text, password text, email text, seen timestamptz, tag_ids int[]);
    CREATE TABLE log (line text);
    CREATE SEQUENCE numbers;
    CREATE VIEW everyone AS SELECT * FROM users;
    CREATE VIEW recent AS SELECT id FROM users WHERE seen > now() - interval '1 day';
    CREATE MATERIALIZED VIEW totals AS SELECT 1 AS id;
    CREATE FUNCTION twice(n int) RETURNS int LANGUAGE sql IMMUTABLE AS 'SELECT 2 * n';
    CREATE FUNCTION stamp() RETURNS text LANGUAGE plpgsql AS 'BEGIN RETURN current_date; END';
    CREATE FUNCTION tagged() RETURNS int8 LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT count(*) FROM tags); END';
    CREATE FUNCTION hidden() RETURNS int8 LANGUAGE plpgsql
        AS $$DECLARE n int8; BEGIN EXECUTE 'SELECT count(*) FROM ' || 'tags' INTO n; RETURN n; END$$;
    CREATE FUNCTION logged() RETURNS int LANGUAGE sql AS $$INSERT INTO log VALUES ('x') RETURNING 1$$;
    CREATE FUNCTION by_view(n int) RETURNS text LANGUAGE sql AS 'SELECT password FROM everyone WHERE id = n';
    CREATE FUNCTION by_comma(n int) RETURNS text LANGUAGE sql
        AS 'SELECT max(password) FROM (SELECT) one, ONLY users WHERE id = n';
    CREATE FUNCTION by_name(name text) RETURNS text LANGUAGE plpgsql
        AS $$DECLARE t text; BEGIN EXECUTE format('SELECT max(password) FROM %I', name) INTO t; RETURN t; END$$;
    CREATE SCHEMA other; CREATE TABLE other.things (id int PRIMARY KEY);
    CREATE FUNCTION by_path() RETURNS int8 LANGUAGE sql SET search_path = other AS 'SELECT count(*) FROM things';
    CREATE FUNCTION is_recent(u users) RETURNS bool LANGUAGE sql AS 'SELECT u.id IN (SELECT id FROM recent)';
"""
HIDING = [{"name": "users", "exclude": "password", "mask": {"email": {"constant": "*"}}}]


def findings(rig, tables=None, **document):
    configure(rig, tables, product=document)
    return check(rig.pipeline().connectors["store"].scope, (), ()).findings


def errors(rig, tables=None, **document):
    return [each for each in findings(rig, tables, **document) if each.level == "error"]


def field(text, table="products", **rest):
    return {"table": table, "columns": "id", "fields": {"x": text}, **rest}


def query(text, **rest):
    return {"sql": text, "key": "id", **rest}


def test_sql_that_cannot_be_kept_right_is_refused_with_the_reason(rig):
    rig.sql(TABLES + ROWS + MORE)
    for document, words in [
        (query("DELETE FROM products RETURNING id"), "not a SELECT"),
        (query("WITH gone AS (DELETE FROM products RETURNING id) SELECT id FROM gone"), "must only read"),
        (query("SELECT id FROM products FOR UPDATE"), "must only read"),
        (query("SELECT id FROM products; DROP TABLE tags"), "more than one statement"),
        (query("DROP TABLE tags"), "syntax error"),
        (field("1), (2"), "closes nothing"),
        (field("nextval('numbers')"), "nextval() writes"),
        (field("logged()", depends_on=[]), "tried to write"),
        (field("random()"), "another result each time"),
        (field("seen > pg_catalog.NOW ()", "users"), "now() depends on the clock"),
        (field("seen > CURRENT_DATE", "users"), "CURRENT_DATE depends on the clock"),
        (field("age(seen)", "users"), "age() depends on the clock"),
        (field("seen > 'today'", "users"), "'today' depends on the clock"),
        (field("seen > 'now'::text::timestamptz", "users"), "depends on the clock"),
        (field("seen <@ '[Now,)'::tstzrange", "users"), "'Now' depends on the clock"),
        (field("current_setting('x.y', true)"), "depends on the session"),
        ({"table": "recent", "key": "id"}, "now() in the view public.recent depends on the clock"),
        (field("stamp()", depends_on=[]), "current_date in public.stamp() depends on the clock"),
        (field("twice(price)"), "`depends_on: []`"),
        (field("tagged()", depends_on=[]), "public.tagged() reads public.tags"),
        (field("hidden()", depends_on="tags"), "public.hidden() builds SQL as it runs, with EXECUTE"),
        (field("by_name('users')", "users", depends_on=[]), "public.by_name() builds SQL"),
        (field("by_view(id)", "users", depends_on=[]), "public.by_view() reads public.users"),
        (field("by_comma(id)", "users", depends_on=[]), "public.by_comma() reads public.users"),
        (field("by_path()", "other.things", depends_on=[]), "public.by_path() reads other.things"),
        (field("users.is_recent", "users"), "now() in public.is_recent() depends on the clock"),
        (query("SELECT id FROM products WHERE price > $1"), "takes no parameters"),
        (field("tagged()", depends_on=["tags", "tag"]), "Did you mean 'public.tags'"),
        ({"table": "totals", "key": "id"}, "Use its query instead"),
        (query("SELECT id FROM totals"), "public.totals is a materialized view"),
        (query("SELECT oid AS id FROM pg_class"), "not in the WAL"),
        (query("SELECT 1 AS id"), "reads no table"),
        ({"table": "everyone"}, "`key: [id]`"),
        ({"table": "products", "embed": {"x": {"table": "everyone"}}}, "one of `fields`"),
        (query("SELECT id AS di FROM products"), "no column 'id'"),
        (query("SELECT id, name, name FROM products"), "two columns"),
        (query("SELECT id, price + 1 FROM products"), "Column 2 of the query has no name"),
        (query("SELECT to_json(id) AS id FROM products"), "operator"),
        (query("SELECT product_id AS id FROM reviews"), "several rows with this key"),
        (query("SELECT nullif(id, 1) AS id FROM products"), "key is NULL"),
        (query("SELECT t.id FROM products p LEFT JOIN tags t ON t.id = p.id"), "key is NULL"),
        (field("count(*)"), "not allowed at the top of a field"),
        (field("SELECT 1, 2"), "only one column"),
        (field("ROW(id, name)"), "jsonb_build_object"),
        ({"table": "products", "fields": {"name": "1"}}, "has a column 'name' too"),
    ]:
        assert words in "\n".join(map(str, errors(rig, **document))), document
    for document in [
        field("name = 'today' AND age('2020-01-01'::date, '2019-01-01') > '1 day' -- now()"),
        field("concat(name, to_jsonb(price), 'now()');"),
        field("twice(price)", depends_on=[]),
        field("tagged()", depends_on="tags"),
    ]:
        assert errors(rig, **document) == [], document
    assert rig.sql("SELECT (SELECT count(*) FROM log), (SELECT count(*) FROM products), is_called FROM numbers") == [
        (0, 20, False)
    ]


def test_sql_cannot_bring_back_an_excluded_or_masked_column(rig):
    rig.sql(TABLES + MORE)
    for document in [
        field("upper(password)", "users"),
        field("to_jsonb(users)", "users"),
        field("SELECT max(email) FROM everyone"),
        field("tagged()", depends_on=["tags", "users"]),
        query("SELECT id FROM users WHERE password LIKE 'a%'"),
        query("SELECT * FROM users"),
        query("SELECT id FROM users WHERE xmin::text <> ''"),
        {"table": "everyone", "key": "id"},
    ]:
        [finding] = errors(rig, HIDING, **document)
        assert "`tables` hides the column" in finding.problem, document
    for document in [
        {"table": "everyone", "key": "id", "columns": "name"},
        field("EXISTS (SELECT * FROM users WHERE users.id = products.id)"),
    ]:
        assert errors(rig, HIDING, **document) == [], document
    assert rig.pipeline().connectors["store"].reveals(["public.users.name"]) == ["public.users.name"]
    configure(rig, product=query("SELECT id FROM tags"))  # which hides nothing, whatever it reads
    assert rig.pipeline().connectors["store"].reveals(["public.users.password"]) == ["public.users.password"]


def test_function_cannot_reach_a_table_unseen_by_another_name(rig):
    rig.sql(f"""
        CREATE TABLE users (id int PRIMARY KEY, password text) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF users FOR VALUES FROM (0) TO (9) PARTITION BY RANGE (id);
        CREATE TABLE lowest PARTITION OF low DEFAULT; CREATE VIEW few AS TABLE lowest;
        CREATE TABLE staff (id int PRIMARY KEY, password text); CREATE TABLE admins (PRIMARY KEY (id)) INHERITS (staff);
        CREATE SEQUENCE numbers; CREATE MATERIALIZED VIEW totals AS SELECT 1; CREATE EXTENSION tablefunc;
        CREATE FUNCTION in_c(int, float8, float8) RETURNS SETOF float8 LANGUAGE c AS 'tablefunc', 'normal_rand';
        CREATE SCHEMA postgres; CREATE VIEW postgres.mine AS TABLE staff;
        CREATE FUNCTION by_role() RETURNS int8 LANGUAGE sql SET search_path = "$user" AS 'SELECT count(*) FROM mine';
        CREATE FUNCTION whole() RETURNS int8 LANGUAGE sql AS 'SELECT count(*) FROM {rig.name}.public.users'
    """)
    for name in ("low", "lowest", "few", "admins", "numbers", "totals", "pg_stats"):
        rig.sql(f"CREATE FUNCTION of_{name}() RETURNS text LANGUAGE sql AS 'SELECT max(t::text) FROM (TABLE {name}) t'")
    hiding = [{"name": name, "exclude": "password"} for name in ("users", "staff")]
    for document, words in [
        *(
            (field(f"of_{name}()", "users", depends_on=[]), "() reads public.users,")
            for name in ("low", "lowest", "few")
        ),
        (field("whole()", "users", depends_on=[]), "() reads public.users,"),
        (field("by_role()", "staff", depends_on=[]), "() reads public.staff,"),
        (field("of_lowest()", "users", depends_on="users"), 'hides the column "password" of public.users'),
        (field("of_lowest()", "staff", depends_on=["users", "lowest"]), "is a partition"),
        (query("SELECT id, password FROM lowest"), "is a partition"),
        (field("of_admins()", "staff", depends_on="staff"), "() reads public.admins,"),
        (field("of_admins()", "staff", depends_on="admins"), "public.admins inherits it"),
        (query("SELECT id, password FROM admins"), "public.admins inherits it"),
        ({"table": "admins"}, "public.admins inherits it"),
        *((field(f"of_{x}()", "staff", depends_on=[]), "not in the WAL") for x in ("numbers", "totals", "pg_stats")),
        (field("SELECT max(n) FROM in_c(1, 1, 1) n", "staff", depends_on=[]), "neither SQL nor PL/pgSQL"),
        (field("SELECT count(*) FROM crosstab2('TABLE staff')", "staff"), "runs a query that it is given"),
    ]:
        assert words in "\n".join(map(str, errors(rig, hiding, **document))), document
    assert errors(rig, hiding, **query("SELECT id FROM admins")) == []


def test_usual_wrapper_of_unaccent_is_accepted(rig):
    rig.sql("""
        CREATE TABLE products (id int PRIMARY KEY, name text); CREATE EXTENSION unaccent;
        CREATE FUNCTION in_c(regdictionary, text) RETURNS text LANGUAGE c IMMUTABLE AS 'unaccent', 'unaccent_dict';
        CREATE FUNCTION plain(text) RETURNS text LANGUAGE sql IMMUTABLE AS $$SELECT in_c('unaccent', $1)$$
    """)
    assert errors(rig, **field("plain(name)", depends_on=[])) == []


def test_bad_sql_is_reported_in_postgres_words_at_its_line(rig):
    rig.sql(TABLES)
    (rig.file.parent / "p.sql").write_bytes("\ufeffSELECT id, -- é\r\n\r\n  nmae\r\nFROM products".encode())
    rig.file.write_text(f"""name: {rig.name}
kafka: {{brokers: "${{KAFKA_BROKERS}}", replication: 1}}
connectors:
  store:
    type: postgres
    url: ${{DATABASE_URL}}
    documents:
      a: {{sql_file: p.sql, key: id}}
      b:
        key: id
        sql: |
          SELECT 'ééééééééééé' AS x, id
            FROM
          produts
      c:
        table: products
        fields:
          x: |
            SELECT stars FROM reviews
             WHERE stars = name
""")
    lines = rig.cdc("check").stdout.replace(f"{rig.file}:", "").replace("connectors.store.documents.", "").splitlines()
    assert [line for line in lines if not line.startswith(" ")] == [
        '8: a.sql_file: p.sql:3: Postgres refuses this SQL: column "nmae" does not exist.',
        '14: b.sql: Postgres refuses this SQL: relation "produts" does not exist.',
        "20: c.fields.x: Postgres refuses this SQL: operator does not exist: integer = text.",
    ]
    assert '  Perhaps you meant to reference the column "products.name".' in lines


def test_check_explains_each_path_and_its_sql_provides_what_those_need(rig):
    rig.sql(TABLES + ROWS + MORE + "ALTER TABLE reviews REPLICA IDENTITY DEFAULT; DROP INDEX reviews_product_id_idx")
    rig.sql("ALTER TABLE products ADD tag_ids int[]; INSERT INTO log SELECT generate_series(1, 2000); ANALYZE")
    fields = {
        "rating": RATING,
        "tags": "ARRAY(SELECT label FROM tags WHERE id = ANY (tag_ids))",
        "lines": "SELECT count(*) FROM log",
    }
    [weak] = findings(rig, table="products", fields=fields)
    assert weak.sql.count("REPLICA IDENTITY FULL") == 2  # with none, publishing `log` would fail its updates
    rig.sql(weak.sql)
    note, everything, scan, *indexes = findings(rig, table="products", fields=fields)
    assert note.remedy.splitlines() == [
        "public.products: its row gives the key, products.id. Its replica identity must hold id.",
        "public.reviews: by reviews.product_id = products.id. Its replica identity must hold product_id.",
        "public.tags: by tags.id = ANY (products.tag_ids). Its replica identity must hold id.",
        "public.log: by reading all documents again.",
    ]
    assert everything.problem == "Each change to public.log reads all documents again, about 20."
    assert scan.problem == "Reading a single document reads all of public.log."
    assert [each.sql.partition(" ON ")[2] for each in indexes] == [
        '"public"."reviews" ("product_id");',
        '"public"."products" USING gin ("tag_ids");',
    ]
    for each in indexes:
        rig.sql(each.sql)
    del fields["lines"]
    assert [each.level for each in findings(rig, table="products", fields=fields)] == ["note"]
    shown = rig.cdc("check")
    assert (shown.returncode, "note: How changes reach the document product:" in shown.stdout) == (0, True)

    rig.sql("INSERT INTO reviews SELECT n, 1, 1, true, n % 20 + 1 FROM generate_series(100, 2000) n; ANALYZE")
    grouped = "SELECT product_id AS id, count(*) FROM reviews GROUP BY 1"
    assert len(findings(rig, **query(f"SELECT * FROM products JOIN ({grouped}) g USING (id)"))) == 1
    twice = f"WITH g AS ({grouped}) SELECT id, g.count - h.count AS x FROM g JOIN g h USING (id)"
    assert "reads all of public.reviews" in findings(rig, **query(twice))[1].problem


def test_role_that_can_only_read_is_enough_and_nothing_is_left_behind(rig):
    rig.sql(f"""{TABLES} {ROWS}
        CREATE VIEW inner_view AS SELECT id, ({RATING}) AS rating FROM products;
        CREATE VIEW rated AS SELECT * FROM inner_view;
        CREATE PUBLICATION given FOR TABLE products, reviews;
        CREATE ROLE {rig.name} LOGIN REPLICATION PASSWORD 'reader'; REVOKE TEMP ON DATABASE {rig.name} FROM PUBLIC""")
    try:
        rig.environment["DATABASE_URL"] = make_conninfo(rig.url, user=rig.name, password="reader")
        rig.configure(None, publication="given", documents={"product": {"table": "rated", "key": "id"}})
        scope = rig.pipeline().connectors["store"].scope
        for _ in range(2):  # the tables, and then the view
            [lacking] = check(scope, (), ()).findings
            rig.sql(lacking.sql)
        catalog = "SELECT (SELECT count(*) FROM pg_namespace), pg_relation_size('pg_class'), max(oid) FROM pg_class"
        before = rig.sql(catalog)
        assert [each.level for each in check(scope, (), ()).findings] == ["note"]
        assert rig.sql(catalog) == before
    finally:
        rig.sql(f"DROP OWNED BY {rig.name}; DROP ROLE {rig.name}")


@pytest.mark.parametrize(
    ("document", "words"),
    [
        ({"key": "id"}, "table: this key is required, unless there is `sql`"),
        ({"sql": "SELECT 1"}, "key: this key is required"),
        (query("SELECT 1", table="t"), "sql: `table` says where"),
        (query("SELECT 1", fields={"x": "1"}), "fields: this goes with `table`"),
        (query(" "), "sql: expected SQL"),
        (query("SELECT 1" + " " * 70_000), "at most 64 KB"),
        ({"sql_file": "none.sql", "key": "id"}, "sql_file: there is no file"),
    ],
)
def test_settings_that_make_no_sense_are_named_at_their_key(offline_rig, document, words):
    configure(offline_rig, product=document)
    offline_rig.file.write_text(json.dumps(json.loads(offline_rig.file.read_text()) | {"kafka": {"brokers": "x:1"}}))
    with pytest.raises(ConfigError, match=words):
        offline_rig.pipeline()


def test_function_behind_an_operator_an_aggregate_or_a_cast_is_read_like_any_other(rig):
    rig.sql(TABLES + MORE)
    rig.sql("""
        CREATE FUNCTION step(a text, n int) RETURNS text LANGUAGE sql AS 'SELECT max(password) FROM users';
        CREATE OPERATOR ### (function = step, leftarg = text, rightarg = int);
        CREATE AGGREGATE gathered(int) (sfunc = step, stype = text);
        CREATE FUNCTION as_uuid(n int) RETURNS uuid LANGUAGE sql AS 'SELECT md5(max(password))::uuid FROM users';
        CREATE CAST (int AS uuid) WITH FUNCTION as_uuid
    """)
    for text in ("name ### id", "SELECT gathered(n) FROM generate_series(1, 2) n", "id::uuid"):
        [finding] = errors(rig, HIDING, **field(text, "users", depends_on=[]))
        assert "reads public.users, whose changes would be missed" in finding.problem, text
    assert errors(rig, HIDING, **field("id + 1", "users")) == []
