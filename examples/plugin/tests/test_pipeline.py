"""Needs a Kafka at $KAFKA_BROKERS, such as that of `cdc dev up`."""

import json
import secrets
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import cdc


@pytest.fixture
def pipeline(tmp_path):
    variables = {"NAME": f"test{secrets.token_hex(4)}", "FOLDER": str(tmp_path)}
    pipeline = cdc.load(Path(__file__).parents[1] / "pipeline.yaml", variables)
    yield pipeline
    pipeline.destroy(topics=True)


def test_whole_lines_reach_sqlite_and_damage_is_repaired(pipeline, tmp_path):
    def sql(statement):
        with closing(sqlite3.connect(tmp_path / "app.db", timeout=60, isolation_level=None)) as database:
            return database.execute(statement).fetchall()

    texts = "SELECT json_extract(row, '$.text') FROM live_rows ORDER BY key"
    with (tmp_path / "app.log").open("wb", buffering=0) as log, pipeline.running() as run:
        log.write(b"one\r\ntwo\nthr")
        run.wait()
        assert sql(texts) == [("one",), ("two",)]

        log.write(b"ee\n")
        run.wait()
        events = [json.loads(line) for line in (tmp_path / "added.jsonl").read_text().splitlines()]
        assert [event["after"]["text"] for event in events] == ["one", "two", "three"]

        sql("DELETE FROM items WHERE key = '1'")
        assert run.verify("lines", repair=True)["archive.lines"].repaired == 1
        assert sql(texts) == [("one",), ("two",), ("three",)]
