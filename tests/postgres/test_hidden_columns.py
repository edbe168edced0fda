"""A hidden column's values do not leave in another column, nor through a misspelling."""

import pytest
from structlog.testing import capture_logs

from cdc.api import load
from cdc.errors import FatalError
from cdc.health.status import status
from cdc.operations.check import check
from cdc_postgres.catalog import hidden_columns
from tests.postgres.streaming import changes, reads, streaming
from tests.support.topics import compacted

SECRET = "hunter2"
STARS = {"constant": "***"}
ITEMS = f"""
    CREATE TABLE items (id int PRIMARY KEY, ssn text, note text); ALTER TABLE items REPLICA IDENTITY FULL;
    INSERT INTO items VALUES (1, '{SECRET}', 'a');
"""
NO_SSN = {"name": "items", "exclude": "ssn"}
NESTED = {"item": {"table": "items", "embed": {"again": {"table": "items", "join": {"id": "id"}}}}}
COPY_SSN = "ALTER TABLE items ADD {0} text; UPDATE items SET {0} = ssn"


def leaks(rig, secret=SECRET):
    """The topics that hold it anywhere."""
    topics = [name for name in rig.kafka.list_topics(timeout=20).topics if name.startswith(rig.name)]
    return [name for name in topics if any(secret.encode() in (each.value or b"") for each in rig.records(name))]


def assert_holds(rig, row):
    """In the table's topic, in the document and in its embed."""
    rig.wait()
    assert rig.topic_rows("items") == [row]
    assert list(compacted(rig.records(f"{rig.name}.store.item")).values()) == [row | {"again": row}]
    assert leaks(rig) == []


def warnings(rig):
    findings = check(rig.pipeline())
    assert {each.level for each in findings} <= {"warning"}, findings
    return [each.problem for each in findings]


def test_new_column_is_held_back_and_reported_until_the_file_lists_it(rig):
    options = {"documents": NESTED, "search": {"items": {"from": "items"}, "item": {"from": "item"}}}
    running = streaming(rig, ITEMS, [NO_SSN], **options)
    with capture_logs() as logged:
        rig.sql(COPY_SSN.format("_new_ssn") + ", note = 'b'")
        assert_holds(rig, {"id": 1, "note": "b"})
    held = 'public.items hides some columns, so its new column "_new_ssn" is held back.'
    assert warnings(rig) == [held]
    assert [note.split("\n")[0] for note in status(rig.pipeline()).connectors[0].notes] == [held]
    assert held in [line["event"] for line in logged]
    load(rig.file, rig.environment).verify(timeout=60)

    running.stop()
    rig.sql(COPY_SSN.format("while_down") + "; ALTER TABLE items ADD colour text DEFAULT 'red'")
    rig.sql(
        "ALTER TABLE items RENAME _new_ssn TO tax; ALTER TABLE items RENAME note TO remark; UPDATE items SET id = 2"
    )
    assert len(warnings(rig)) == 3
    running = rig.start()
    assert_holds(rig, {"id": 2, "remark": "b"})

    running.stop()
    listed = {"columns": ["id", "remark", "colour", "tax"], "exclude": ["ssn", "while_down"], "mask": {"tax": STARS}}
    rig.configure([NO_SSN | listed], **options)
    rig.start()
    assert_holds(rig, {"id": 2, "remark": "b", "tax": "***", "colour": "red"})
    assert warnings(rig) == status(rig.pipeline()).connectors[0].notes == []


def test_new_column_is_held_back_under_the_name_of_a_captured_one(rig):
    running = streaming(rig, ITEMS, [NO_SSN], documents=NESTED)
    running.stop()
    rig.sql("ALTER TABLE items RENAME note TO old;" + COPY_SSN.format("note"))
    rig.sql("ALTER TABLE items DROP note; ALTER TABLE items RENAME old TO note")
    running = rig.start()
    assert_holds(rig, {"id": 1, "note": "a"})
    rig.sql("ALTER TABLE items DROP note;" + COPY_SSN.format("note"))
    assert_holds(rig, {"id": 1})


def test_copy_that_takes_a_tables_place_hides_what_the_table_did(rig):
    generated = "ALTER TABLE items ADD lowered text GENERATED ALWAYS AS (lower(ssn)) STORED"
    streaming(rig, ITEMS + generated, ["*", NO_SSN], documents=NESTED)
    rig.sql(
        "CREATE TABLE copy (LIKE items INCLUDING INDEXES); ALTER TABLE copy ADD extra text;"
        "INSERT INTO copy SELECT id, ssn, 'b', lowered, ssn FROM items"
    )
    assert changes(rig, "copy") == [("r", None, {"id": 1, "note": "b"})]
    rig.sql("DROP TABLE items; ALTER TABLE copy RENAME TO items")
    assert_holds(rig, {"id": 1, "note": "b"})

    rig.sql(
        "ALTER TABLE items RENAME TO old; CREATE TABLE items (id int PRIMARY KEY, tax text, note text, lowered text);"
        "INSERT INTO items SELECT id, ssn, 'c', lowered FROM old; DROP TABLE old"
    )
    assert_holds(rig, {"id": 1, "note": "c"})
    assert [problem.split('"')[-2] for problem in warnings(rig)] == ["lowered", "tax"]


@pytest.mark.parametrize("listed", [{}, {"columns": ["id", "note"]}])
def test_column_renamed_unseen_before_a_swap_passes_for_new_unless_it_is_listed(rig, listed):
    rig.sql(ITEMS)
    rig.configure([NO_SSN | listed])
    reader = rig.start()
    rig.wait()
    rig.sql("ALTER TABLE items RENAME note TO remark; INSERT INTO items VALUES (2, NULL, 'b')")
    rig.wait()
    reader.stop()
    rig.sql(
        "ALTER TABLE items RENAME remark TO note; ALTER TABLE items RENAME TO old;"
        "CREATE TABLE items (LIKE old INCLUDING ALL); INSERT INTO items TABLE old; DROP TABLE old"
    )
    rig.start()
    rig.wait()
    assert [row.get("note") for row in rig.topic_rows("items")] == (["a", "b"] if listed else [None, None])
    assert any('"note" is held back' in each for each in warnings(rig)) == (not listed)


def test_generated_column_is_hidden_with_its_source(rig):
    columns = {"lowered": "text", "words": "tsvector", "loud": "text", "hashed": "text"}
    expressions = ["lower(ssn)", "to_tsvector('simple', note || ' ' || ssn)", "upper(note)", "ssn || '!'"]
    added = (
        f"ADD {n} {t} GENERATED ALWAYS AS ({e}) STORED" for (n, t), e in zip(columns.items(), expressions, strict=True)
    )
    entry = {"name": "items", "columns": ["id", "ssn", "note", *columns], "mask": {"ssn": STARS, "hashed": STARS}}
    documents = {"item": NESTED["item"] | {"columns": entry["columns"]}}
    streaming(rig, f"{ITEMS} ALTER TABLE items {', '.join(added)}", [entry], documents=documents)
    row = {"id": 1, "ssn": "***", "note": "b", "loud": "B", "hashed": "***"}
    rig.sql("UPDATE items SET note = 'b'")
    assert_holds(rig, row)
    assert warnings(rig) == [
        f'public.items hides "ssn", so "{name}", computed from it, is left out too.' for name in ("lowered", "words")
    ]

    if rig.major >= 17:
        rig.sql("ALTER TABLE items ALTER loud SET EXPRESSION AS (ssn); UPDATE items SET note = 'b'")
        del row["loud"]
        assert_holds(rig, row)
    rig.sql("ALTER TABLE items ALTER lowered DROP EXPRESSION; UPDATE items SET note = 'c'")
    assert_holds(rig, row | {"note": "c"} | ({"loud": "C"} if "loud" in row else {}))


def test_checkpoint_from_before_these_rules_goes_on_unless_a_generated_column_leaks(rig, monkeypatch):
    ddl = ITEMS.replace("items", "plain") + ITEMS + "ALTER TABLE items ADD g text GENERATED ALWAYS AS (ssn) STORED"
    with monkeypatch.context() as earlier:  # as release 0.1.0, whose checkpoint has neither field
        earlier.setattr(hidden_columns, "withhold", lambda table, *_: table)
        earlier.setattr(hidden_columns, "derived_columns", lambda *_: {})
        running = streaming(rig, ddl, [NO_SSN | {"name": "*"}], documents=NESTED)
        rig.sql("ALTER TABLE plain ADD later int")
        before = reads(rig, "plain")
        running.stop()
    rig.sql("UPDATE items SET ssn = 'newer secret'; UPDATE plain SET later = 1")
    rig.start()
    assert reads(rig, "plain") == before
    assert rig.topic_rows("plain") == [{"id": 1, "note": "a", "later": 1}]
    assert rig.topic_rows("items") == [{"id": 1, "note": "a"}]
    assert leaks(rig, "newer secret") == []


def test_key_that_would_carry_a_hidden_value_stops_its_table_and_others_take_new_columns(rig):
    streaming(
        rig, ITEMS + "CREATE TABLE open (id int PRIMARY KEY); INSERT INTO open VALUES (1)", [NO_SSN | {"name": "*"}]
    )
    rig.sql("ALTER TABLE open ADD n int; ALTER TABLE items DROP id, ADD id bigint DEFAULT 2 PRIMARY KEY")
    rig.assert_topic_equals_table("open")
    assert rig.topic_rows("items") == [{"id": 2, "note": "a"}]
    rig.sql(COPY_SSN.format("tax") + "; ALTER TABLE items DROP CONSTRAINT items_pkey, ADD PRIMARY KEY (id, tax)")
    with pytest.raises(FatalError, match='new key column "tax"'):
        rig.wait()
    assert leaks(rig) == []


@pytest.mark.parametrize(
    "hiding", [{"exclude": "cardnumber"}, {"mask": {"cardnumber": STARS}}], ids=["exclude", "mask"]
)
def test_misspelling_added_to_a_running_pipeline_lets_nothing_through(rig, hiding):
    cards = "CREATE TABLE {} (id int PRIMARY KEY, card_number text DEFAULT 'hunter2');"
    ddl = cards.format("pay_1") + cards.format("cards") + "CREATE TABLE items (id int PRIMARY KEY)"
    streaming(rig, ddl, ["items", "cards"]).stop()
    rig.sql("".join(f"INSERT INTO {name} VALUES (1);" for name in ("pay_1", "cards", "items")))
    documents = {"payment": {"table": "pay_1"}}
    for tables in (["cards", {"name": "pay_*", **hiding}], [{"name": "cards", **hiding}]):
        rig.configure(["items", *tables])
        [finding] = check(rig.pipeline(), restarting=True)
        assert (finding.level, "Did you mean 'card_number'?" in finding.remedy) == ("error", True)

    rig.configure(["items", *({"name": name, **hiding} for name in ("cards", "pay_*", "to_*"))], documents=documents)
    rig.start()  # which checks nothing
    rig.sql(cards.format("to_come") + "INSERT INTO to_come VALUES (1)")
    with pytest.raises(FatalError, match="no column 'cardnumber' to hide"):
        rig.wait()
    assert rig.topic_rows("items") == [{"id": 1}]
    assert leaks(rig) == []


def test_hidden_column_that_was_dropped_is_no_misspelling_and_its_copy_stays_back_on_a_new_topic(rig):
    running = streaming(rig, ITEMS, [NO_SSN, NO_SSN | {"name": "it*"}])
    rig.sql(COPY_SSN.format("tax") + ", note = 'b'; ALTER TABLE items DROP ssn")
    rig.wait()
    running.stop()
    assert len(warnings(rig)) == 1
    rig.configure([NO_SSN | {"topic": rig.topic("moved")}])
    rig.start()
    rig.wait()
    rig.sql("UPDATE items SET note = 'c'")
    assert changes(rig, "moved")[-1] == ("u", {"id": 1, "note": "b"}, {"id": 1, "note": "c"})
    assert leaks(rig) == []


def test_held_back_column_stays_back_when_the_file_follows_a_renamed_table(rig):
    running = streaming(rig, ITEMS, [NO_SSN])
    rig.sql(COPY_SSN.format("_new_ssn"))
    rig.wait()
    moves = {
        "people": "ALTER TABLE items RENAME TO people",
        "hr.people": "CREATE SCHEMA hr; ALTER TABLE people SET SCHEMA hr",  # which keeps its topic
    }
    for name, ddl in moves.items():
        running.stop()
        rig.sql(f"{ddl}; UPDATE {name} SET note = '{name}'")
        rig.configure([NO_SSN | {"name": name, "topic": rig.topic("people")}])
        running = rig.start()
        rig.wait()
        assert rig.topic_rows("people") == [{"id": 1, "note": name}]
    assert leaks(rig) == []


def test_withheld_columns_stay_so_when_the_checkpoint_is_lost(rig, tmp_path):
    others = "CREATE TABLE parts (LIKE items INCLUDING ALL); INSERT INTO parts TABLE items"
    tables = [NO_SSN, {"name": "part*", "mask": {"ssn": STARS}}]
    running = streaming(rig, ITEMS + others, tables, documents=NESTED)
    rig.sql(f"{COPY_SSN.format('copy')}; ALTER TABLE parts RENAME ssn TO number; ALTER TABLE parts ADD ssn text")
    rig.wait()
    running.stop()
    rig.kafka.delete_topics([lost := f"{rig.name}.store._checkpoint"])[lost].result()
    file = rig.file.read_text()
    (tmp_path / f"{rig.name}_rules.py").write_text("def quote(row): raise ValueError(row)")
    view = {"from": "items", "key": "item:{id}", "transform": f"{rig.name}_rules:quote"}
    rig.configure(tables, cache={"items": view}, documents=NESTED)
    found = [each.problem for each in check(rig.pipeline())]
    assert SECRET not in str(found) and "Kafka has lost the checkpoint" in str(found)
    rig.file.write_text(file)
    for _ in range(2):  # and the new checkpoint keeps them
        running = rig.start()
        rig.sql("UPDATE items SET note = 'b'; UPDATE parts SET note = 'b'")
        assert_holds(rig, {"id": 1, "note": "b"})
        running.stop()
    assert {each.split('"')[1] for each in warnings(rig)} == {"copy", "number"}
