"""A masked column's true values reach no topic."""

import base64
import hmac

import pytest

from cdc.errors import ConfigError, FatalError
from cdc.operations.check import check
from cdc_postgres.reader.documents import reads
from tests.postgres.streaming import LARGE, changes, streaming
from tests.support.topics import compacted

KEY = "a key of some length"
TABLE = """
    CREATE TABLE items (id int PRIMARY KEY, email text, pin int, note text);
    ALTER TABLE items REPLICA IDENTITY FULL;
    INSERT INTO items VALUES (1, 'secret-1', 99887766, 'a'), (2, NULL, NULL, 'b')
"""
MASK = {"email": {"hash": KEY}, "pin": {"constant": "***"}}
MASKED = [{"name": "items", "mask": MASK}]


def digest(text, key=KEY):
    return hmac.digest(key.encode(), text.encode(), "sha256").hex()


def all_written(rig):
    topics = [name for name in rig.kafka.list_topics(timeout=20).topics if name.startswith(rig.name)]
    return b"".join(record.value or b"" for topic in topics for record in rig.records(topic))


def assert_nothing_leaked(rig):
    rig.wait()
    written = all_written(rig)
    assert digest("secret-1").encode() in written
    hidden = (b"secret-", base64.b64encode(b"secret"), b":99887766", KEY.encode())
    assert not [word for word in hidden if word in written]


def test_values_are_hashed_or_replaced_in_snapshot_stream_and_documents(rig):
    itself = {"table": "items", "join": {"id": "id"}, "columns": ["email", "pin"]}
    streaming(rig, TABLE, MASKED, documents={"item": {"table": "items", "embed": {"again": itself}}})
    rig.sql("UPDATE items SET email = 'secret-2' WHERE id = 1")
    first = {"id": 1, "email": digest("secret-1"), "pin": "***", "note": "a"}
    second = first | {"email": digest("secret-2")}
    assert changes(rig) == [
        ("r", None, first),
        ("r", None, {"id": 2, "email": None, "pin": None, "note": "b"}),
        ("u", first, second),
    ]
    document = compacted(rig.records(f"{rig.name}.store.item"))[b'{"id":1}']
    assert document == second | {"again": {"email": digest("secret-2"), "pin": "***"}}
    rig.sql(f"ALTER TABLE items REPLICA IDENTITY DEFAULT; UPDATE items SET email = 'secret-' || {LARGE}")
    rig.sql("UPDATE items SET note = 'with the email unsent'")
    assert_nothing_leaked(rig)


def test_fan_out_keeps_masked_join_values_out_of_the_checkpoint(rig, monkeypatch):
    monkeypatch.setattr(reads, "MAX_AT_ONCE", 1)
    alike = {"table": "items", "join": {"email": "email"}, "columns": "id"}
    streaming(rig, TABLE, MASKED, documents={"item": {"table": "items", "embed": {"alike": alike}}})
    rig.sql("INSERT INTO items VALUES (3, 'secret-1')")
    assert_nothing_leaked(rig)
    assert compacted(rig.records(f"{rig.name}.store.item"))[b'{"id":1}']["alike"] == [{"id": 1}, {"id": 3}]


def test_outbox_row_that_is_kept_holds_no_hidden_column(rig):
    outbox = {"table": "items", "topic_prefix": f"{rig.name}.out.", "topic": "note", "key": "id", "payload": "note"}
    rig.sql(TABLE)
    rig.configure(MASKED, outbox=outbox)
    rig.start()
    with pytest.raises(FatalError, match="2 dead letter"):
        rig.wait()
    assert b"secret-" not in all_written(rig)
    kept = compacted(rig.records(f"{rig.name}.store._outbox"))[b'{"id":1}']
    assert kept == {"id": 1, "email": None, "pin": None, "note": "a"}


def test_no_rename_uncovers_a_masked_column(rig):
    streaming(rig, TABLE, [{"name": "it*", "mask": MASK}, "other*"])
    for change in [
        "ALTER TABLE items RENAME email TO mail",
        "ALTER TABLE items RENAME mail TO x; ALTER TABLE items RENAME note TO mail; ALTER TABLE items RENAME x TO note",
        "ALTER TABLE items ALTER pin TYPE bigint",
    ]:
        rig.sql(f"{change}; UPDATE items SET id = id")
        assert_nothing_leaked(rig)
    assert rig.topic_rows("items")[0] == {"id": 1, "note": digest("secret-1"), "pin": "***", "mail": "a"}
    rig.sql("ALTER TABLE items RENAME TO others; UPDATE others SET id = id")
    assert_nothing_leaked(rig)
    assert rig.topic_rows("others") == [{"id": 1, "mail": "a"}, {"id": 2, "mail": "b"}]


def test_new_key_or_mask_applies_at_once_and_to_every_row(rig):
    streaming(rig, TABLE, MASKED).stop()
    rig.sql("UPDATE items SET note = 'secret-3' WHERE id = 2")
    rig.configure([{"name": "items", "mask": MASK | {"email": {"hash": KEY + "!"}, "note": {"constant": ""}}}])
    rig.start()
    assert_nothing_leaked(rig)
    assert {row["email"] for row in rig.topic_rows("items")} == {digest("secret-1", KEY + "!"), None}


def test_masks_that_could_not_hold_are_refused(rig):
    rig.sql(TABLE)
    for name, mask, words in [
        ("items", {"emial": {"constant": ""}}, "Did you mean 'email'"),
        ("it*", {"emial": {"constant": ""}}, "has a column 'emial' to hide"),
        ("items", {"id": {"hash": KEY}}, "key column"),
    ]:
        rig.configure([{"name": name, "mask": mask}])
        [finding] = check(rig.pipeline())
        assert (words in str(finding), finding.level) == (True, "error")
    for mask, words in [
        ({"hash": "hunter2"}, "16 characters"),
        ("hash", "expected either"),
        ({"hash": None}, "either"),
    ]:
        rig.configure([{"name": "items", "mask": {"email": mask}}])
        with pytest.raises(ConfigError, match=rf"mask\.email.*{words}") as error:
            rig.pipeline()
        assert "hunter2" not in str(error.value)
