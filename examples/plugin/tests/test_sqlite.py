import json
import sqlite3
from contextlib import closing

import pytest
from cdc_example.sqlite import SqliteSink

from cdc.conformance import Conformance, Store


class SqliteStore(Store):
    def __init__(self, path):
        self.path = path

    def view(self, schema):
        data = {"type": "sqlite", "path": self.path, "views": {"scores": {"from": "scores"}}}
        return SqliteSink("test", "archive", SqliteSink.Settings.model_validate(data)).view("scores")

    def read(self):
        with closing(sqlite3.connect(self.path)) as database:
            return [json.loads(row) for (row,) in database.execute("SELECT row FROM live_rows WHERE view = 'scores'")]


class TestSqlite(Conformance):
    @pytest.fixture
    def store(self, tmp_path):
        return SqliteStore(tmp_path / "scores.db")
