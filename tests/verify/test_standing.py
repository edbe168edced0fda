"""The comparison that `cdc run` keeps up."""

import json
import re
import signal
import threading
import time
from contextlib import closing
from itertools import islice
from types import SimpleNamespace

import psutil
import pytest

from cdc.dev.servers import Postgres
from cdc.health.status import status
from cdc.kafka.verification import Findings, RoundState, VerificationTopic
from cdc.operations import dlq
from cdc.operations.check import check
from cdc.operations.destroy import destroy
from cdc.operations.orphans import find_orphans
from cdc.stored import open_stored
from cdc.verify import verify
from cdc.verify.findings import CommandResults
from cdc.verify.journal import RoundStore, SaveFailed
from cdc.verify.standing import run_verifier
from cdc_postgres.verify.tables import TableRows
from cdc_redis.inspector import RedisInspector
from cdc_redis.view import RedisView
from tests.support.background import in_background
from tests.support.waiting import eventually
from tests.verify import shop
from tests.verify.damage import plant
from tests.verify.rounds import rounds

CODE = """
    ALTER TABLE items ADD code int;
    CREATE FUNCTION copy_id() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.code = NEW.id; RETURN NEW; END';
    CREATE TRIGGER copy_id BEFORE INSERT OR UPDATE ON items FOR EACH ROW EXECUTE FUNCTION copy_id();
    UPDATE items SET n = n
"""


@pytest.fixture
def rows_read(monkeypatch):
    """The thread and the number of rows of each page that is read from Postgres."""
    pages, page_of = [], TableRows._page

    def counted(self, rows):
        page = page_of(self, rows)
        pages.append((threading.get_ident(), len(page), time.monotonic()))
        return page

    monkeypatch.setattr(TableRows, "_page", counted)
    return pages


def proofs(rig):
    return {view.name: view.verification for view in status(rig.pipeline()).views}


def test_round_resumes_within_a_view_and_tells_drift_from_dead_letters_and_status_tells_all(
    rig, rows_read, monkeypatch
):
    monkeypatch.setattr("cdc.verify.rounds.SAVE_SECONDS", 0)
    rig.sql(shop.TABLE + shop.ROWS.format(rows=400))
    rig.file.with_name("standing_rules.py").write_text("def small(row):\n    assert row['n'] < 128\n    return row\n")
    shaped = {"from": "items", "transform": "standing_rules:small"}
    sums = {**shaped, "as": "aggregate", **shop.CACHE["aggregate"]}
    pages = {"from": "items", "as": "invalidate", "key": "page:{id}"}
    ranked = {**shaped, "as": "sorted_set", "key": "top:{brand}", "member": "{id}", "score": "price"}
    mappings = {"properties": {"n": {"type": "byte"}}}
    search = {"document": {"from": "items", "mappings": mappings}}
    rig.configure(["items"], search=search, cache={"aggregate": sums, "pages": pages, "ranked": ranked})
    rig.set_keys(verify={})
    running, index, group = rig.start(), f"{rig.name}-document", f"{rig.name}:aggregate:1"
    rig.wait()
    rig.search.delete(index=index, id=11)
    rig.cache.hset(group, "total", "0")

    # Each instance takes three slices of 100, and is then replaced. What the first one found is not lost.
    for view, reads, expected in [("document", 799, (1, 0)), ("aggregate", 400, (0, 1))]:
        rows_read.clear()
        for taken in range(9):
            with rounds(rig, rate=50) as instance:
                list(islice(instance.steps(view), 3))
                records = instance.store.records.of(rig.pipeline().view(view).label)
            if records.result:
                break
            if view == "document" and not taken:
                assert proofs(rig)[view].summary == "1 drifted so far"
        assert taken and (records.result.findings.missing, records.result.findings.different) == expected
        assert reads <= sum(count for _, count, _ in rows_read) < reads + 30

    shown = rig.cdc("status")
    assert shown.returncode == 1
    assert re.search(r"search.document .* drifted .* 1 drifted\s*$", shown.stdout, re.MULTILINE), shown.stdout
    assert re.search(r"cache.pages .* not verifiable", shown.stdout) and 'missing {"id":11}' in shown.stdout

    with rounds(rig, repairs=True) as instance:
        # `cdc verify` clears drift. A round that had passed an item before it drifted is then no proof.
        assert verify(rig.pipeline(), rig.pipeline().view("document"), repair=True).ok
        assert proofs(rig)["document"].state == "equal"
        next(outdated := instance.steps("document"))
        rig.search.index(index=index, id=112, document={"id": 112, "name": "secret"})
        assert not verify(rig.pipeline(), rig.pipeline().view("document")).ok
        list(outdated)
        assert instance.store.records.of("search.document").result.findings.different == 1

        # 3 of 40 sums are too many to repair, even if the scan starts again and meets each twice.
        scan_after = RedisInspector.scan_after
        monkeypatch.setattr(RedisInspector, "scan_after", lambda *given: iter(2 * list(scan_after(*given))))
        rig.cache.hset(group, "total", "0")
        rig.cache.delete(f"{rig.name}:aggregate:2", f"{rig.name}:aggregate:3")
        left = instance.whole("aggregate")
        assert (left.findings.drift, left.repaired, left.proved_ms) == (3, 0, None) and "Over 5%" in left.problem
        assert rig.cache.hget(group, "total") == "0"

        # A `cdc verify` that began before that round ended may have passed those items before they drifted.
        target = SimpleNamespace(generation=SimpleNamespace(id=left.generation), plan=rig.pipeline().view("aggregate"))
        CommandResults(rig.pipeline()).add(
            SimpleNamespace(target=target, stream=None), left.ended_ms - 1, Findings(), None
        )
        assert instance.store.records.catch_up().of("cache.aggregate").result == left

        # 2 are repaired, and however many rows they have, the reader is asked for no others.
        rig.sql("UPDATE items SET price = price + 1 WHERE id = 30")
        rig.wait()
        events = len(rig.events("items"))
        with monkeypatch.context() as patch:
            patch.setattr("cdc.verify.comparison.MANY_KEYS", 0)
            patch.setattr("cdc.verify.comparison.MANY_KEYS_SHARE", 0)
            mended = instance.whole("aggregate")
        assert len(rig.events("items")) - events == 2 * shop.BRAND_SIZE
        assert (mended.findings, mended.repaired, mended.proved_ms) == (Findings(), 2, mended.ended_ms)

        # Rows that a store refuses leave their last good version behind, which is neither drift nor to be removed.
        rig.sql("UPDATE items SET n = 1000, brand = 7 WHERE id = 80")
        eventually(lambda: all(view.dead_letters for view in status(rig.pipeline()).views if view.name != "pages"))
        opened = []
        monkeypatch.setattr("cdc.verify.comparison.open_stored", lambda *given: opened.append(1) or open_stored(*given))
        results = {view: instance.whole(view) for view in ("document", "aggregate", "ranked")}
        assert len(opened) == 1 + 2 + 2  # a round reads its sink's letters once, and not for each slice
        assert all(each.findings.unwritten and not each.findings.drift for each in results.values()), results
        assert [each.repaired for each in results.values()] == [1, 0, 0]
        assert rig.cache.zscore(f"{rig.name}:top:8", "80") == 0.8

        # A row that was given up is drift, and a repair that is refused again is no repair.
        dlq.dismiss(rig.pipeline(), dlq.DeadLetterFilter(place="search.document"))
        refused = instance.whole("document")
        assert (refused.findings, refused.repaired) == (Findings(unwritten=1), 0)

        with closing(RoundStore(rig.pipeline())), pytest.raises(SaveFailed):
            instance.store.save("search.document", round=RoundState(1))

    running.stop()
    views = {each["name"]: each["verification"] for each in json.loads(rig.cdc("status", "--json").stdout)["views"]}
    assert [each["state"] for each in views.values()] == ["unproved", "unproved", "unverifiable", "unproved"]
    assert views["aggregate"]["proved_ms"] == mended.ended_ms
    history = rig.cdc("verify", "--history").stdout
    assert len(history.splitlines()) == 4 and "secret" not in history and history.endswith(", not confirmed\n")
    assert f"cache.aggregate: different {group} (total)" in history and 'document: different {"id":112} (' in history

    own = [f"{rig.name}._verify", f"{rig.name}._verify-journal"]
    pipeline = rig.pipeline()
    assert find_orphans(pipeline).topics == []
    pipeline.verify = None
    assert find_orphans(pipeline).topics == own
    assert {f"Deleted the topic {name}." for name in own} <= set(destroy(rig.pipeline(), topics=True, views=True))


def test_merged_tables_documents_and_odd_keys_are_walked_to_their_last_row(rig):
    rig.sql("""
        CREATE SCHEMA a; CREATE SCHEMA b;
        CREATE TABLE a.notes (tag text, at timestamptz, n numeric, PRIMARY KEY (tag, at, n));
        CREATE TABLE b.notes (LIKE a.notes INCLUDING ALL);
        INSERT INTO a.notes SELECT tag, '2020-01-01', n FROM unnest(ARRAY['', 'a:b', E'\\\\"é\\n']) tag,
            unnest('{1.50,NaN}'::numeric[]) n;
        INSERT INTO b.notes TABLE a.notes;
        CREATE TABLE words (word text PRIMARY KEY);
        INSERT INTO words VALUES ('a'), ('b'), ('c'), ('d'), ('e'), (repeat('z', 600))
    """)
    tables = [{"name": "*.notes", "merge": "notes"}, "words"]
    documents = {"long": {"sql": "SELECT word, length(word) FROM words WHERE word > 'c'", "key": ["word"]}}
    tags = {"from": "notes", "as": "set", "key": "tag:{tag}", "member": "{_schema}/{_table}/{at}/{n}"}
    rig.configure(
        tables, search={"notes": {"from": "notes"}, "long": {"from": "long"}}, cache={"tags": tags}, documents=documents
    )
    rig.set_keys(verify={})
    rig.start()
    rig.wait()
    last = max(rig.documents("notes"))
    rig.search.delete(index=f"{rig.name}-notes", id=last)
    rig.search.delete(index=f"{rig.name}-long", id=max(rig.documents("long")))  # which is a hash, and tells no row
    rig.cache.sadd(f"{rig.name}:tag:a:b", "b/notes/no time/1")
    with rounds(rig, rate=2) as instance:
        found = [instance.whole(view).findings for view in ("notes", "long", "tags")]
    assert [(each.missing, each.extra, each.drift) for each in found] == [(1, 0, 1), (1, 0, 1), (0, 1, 1)]


def test_one_instance_verifies_at_its_rate_holds_no_snapshot_and_gives_way(rig, rows_read, monkeypatch):
    monkeypatch.setattr("cdc.verify.rounds.SLICE_SECONDS", 0.25)
    for name, seconds in {"SLICE": 0.25, "HELD_UP": 0.2, "VIEW_DELAY": 0.5}.items():
        monkeypatch.setattr(f"cdc.verify.standing.{name}_SECONDS", seconds)
    monkeypatch.setattr("cdc.health.sampling.REST_FACTOR", 0)
    rig.sql(shop.TABLE + shop.ROWS.format(rows=400) + "; CREATE TABLE notes (id int PRIMARY KEY)")
    views = {"hash": {"from": "items", "key": "hash:{id}"}, "notes": {"from": "notes", "key": "note:{id}"}}
    rig.configure(["items", "notes"], cache=views)
    rig.set_keys(verify={"rate": 400})
    rig.start()
    rig.wait()
    released, apply = threading.Event(), RedisView.apply
    monkeypatch.setattr(RedisView, "apply", lambda *given: released.wait(50) and apply(*given))
    rig.sql("INSERT INTO notes VALUES (1)")
    eventually(lambda: status(rig.pipeline()).views[1].lag_seconds > 0.5)

    with (
        VerificationTopic(rig.pipeline().kafka, rig.name) as topic,
        in_background(lambda stop: run_verifier(rig.pipeline(), stop)),
        in_background(lambda stop: run_verifier(rig.pipeline(), stop)),
    ):
        try:
            eventually(lambda: "gives way to cache.notes" in str(topic.catch_up(stable=True).of("cache.hash").round))
            assert rows_read == []
        finally:
            released.set()
        eventually(lambda: all(topic.catch_up(stable=True).of(f"cache.{name}").result for name in views))
    assert len({thread for thread, _, _ in rows_read}) == 1
    assert sum(count for _, count, _ in rows_read) == 802
    assert rows_read[-1][2] - rows_read[0][2] >= (800 - 2 * 100) / 400  # all but the slices at its ends
    assert [each.state for each in proofs(rig).values()] == ["equal", "equal"]

    with rounds(rig, rate=400) as instance:
        held = "SELECT count(*) FROM pg_stat_activity WHERE datname = %s AND state = 'idle in transaction'"
        held += " AND query ILIKE '%%items%%'"
        assert {rig.sql(held, [rig.name])[0][0] for _ in instance.steps("hash")} == {0}


def test_check_says_when_the_rate_is_too_low_for_the_period(rig):
    shop.prepare(rig, 300, ["hash", "json"])
    rig.sql("ANALYZE items")

    def about_verify(rate):
        rig.set_keys(verify={"every": "1m", "rate": rate})
        return [each for each in check(rig.pipeline()) if each.at[:1] == ("verify",)]

    [slow] = about_verify(10)
    assert slow.level == "warning" and "1,200 reads" in slow.problem and "`rate` to 20," in slow.remedy
    assert about_verify(20) == []


@pytest.mark.extended
def test_sum_raises_no_alarm_for_a_commit_that_its_round_saw_and_a_crash_undid(make_rig, own_server, monkeypatch):
    monkeypatch.setattr("cdc.verify.rounds.SAVE_SECONDS", 0)
    postgres = own_server(Postgres, settings={"autovacuum": "off", "bgwriter_lru_maxpages": 0})
    rig = make_rig(postgres)
    shop.prepare(rig, 200, ["aggregate"])
    running = rig.start()
    rig.wait()
    running.stop()
    [(pid,)] = rig.sql("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'")
    psutil.Process(pid).suspend()
    rig.sql("SET LOCAL synchronous_commit = off; DELETE FROM items WHERE id = 5")
    with rounds(rig, rate=50) as instance:
        next(instance.steps("aggregate"))
    postgres.stop(signal.SIGKILL)
    postgres.start()
    with rig.connect() as connection:
        assert connection.execute("SELECT count(*) FROM items").fetchone() == (200,)
    rig.start()
    with rounds(rig) as instance:
        assert instance.whole("aggregate").findings == Findings()


@pytest.mark.extended
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("rows", "each_view"), [(2000, 7), (32_000, 143)], ids=["few", "thousand"])
def test_each_planted_corruption_is_found_within_two_rounds_under_writes_and_kills(rig, rows, each_view):
    shop.prepare(rig, rows)
    rig.sql(CODE)
    file = json.loads(rig.file.read_text())
    file["sinks"]["cache"]["views"]["unique"] = {"from": "items", "key": f"{rig.name}:unique:{{code}}", "adopt": True}
    rig.set_keys(sinks=file["sinks"], verify={"every": "1s", "rate": 100_000, "repair": True})
    labels = {plan.name: plan.label for plan in rig.pipeline().views}
    running = rig.run()
    rig.wait(300)

    def results_since(ms, label):
        found = (each.event for each in rig.records(f"{rig.name}._verify") if each.key == f"result:{label}".encode())
        return [each for each in found if each["ended_ms"] > ms]

    with shop.live_writes(rig, rows, 40), VerificationTopic(rig.pipeline().kafka, rig.name) as topic:
        eventually(lambda: topic.catch_up(stable=True).of("search.document").result, 300)
        running.child("_verify").suspend()  # in mid-round, so that it has passed some of what is planted
        # In different brands, since the rows that one view's repair sends again reach every view.
        shares = {form: slice(number, None, len(labels)) for number, form in enumerate(labels)}
        planted = {form: plant(rig, form, rows, each_view, among=shares[form]) for form in labels}
        planted_ms = time.time() * 1000
        running.kill("_verify")
        eventually(lambda: any(topic.catch_up(stable=True).repairs(each) for each in labels.values()), 300)
        for name in ("_verify", "store", "cache"):
            running.kill(name)

        def is_mended(label):
            repairs, result = topic.repairs(label), topic.of(label).result
            return (
                repairs and all(each.confirmed for each in repairs) and result and result.proved_ms == result.ended_ms
            )

        def has_each(form):
            return len({each.item.name for each in topic.repairs(labels[form])}) >= len(planted[form])

        def is_done(form):
            return has_each(form) and is_mended(labels[form]) and topic.of(labels[form]).ended_ms > planted_ms

        eventually(lambda: topic.catch_up(stable=True) and all(map(is_done, labels)), 60 + rows / 50)
        for form, label in labels.items():
            repairs = topic.repairs(label)
            assert {(each.item.kind, row_of(each.item.name)) for each in repairs} == {
                (kind, row_of(name)) for kind, name in planted[form]
            }
            found_ms = max(each.ts_ms for each in repairs)
            assert len([each for each in results_since(planted_ms, label) if each["ended_ms"] < found_ms]) < 2
    assert "Crashed" not in running.log
    assert rig.cdc("verify", timeout=600).returncode == 0


def row_of(name):
    """The number that ends an item's id or a row's key."""
    return re.search(r"(-?\d+)\}?$", name)[1]
