"""A small sink in memory that conforms, unless it is given one defect."""

import json
import secrets
import threading
import time
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field

from cdc import Generation, Inspector, Item, Origin, TransientError, View
from cdc.conformance import Store
from cdc.rows import KeyText, key_parts


@dataclass
class Table:
    id: str
    origin: Origin
    rows: dict = field(default_factory=dict)
    versions: dict = field(default_factory=dict)
    offsets: dict = field(default_factory=dict)
    totals: Counter = field(default_factory=Counter)


class Memory(Store):
    """Readers see the first table's rows, and its total for each team."""

    def __init__(self, defect=None):
        self.defect = defect
        self.tables = []
        self.lock = threading.Lock()
        self.losing = False

    def view(self, schema):
        return MemoryView(self)

    def read(self):
        rows = [json.loads(row) for table in self.tables[:1] for row in table.rows.values()]
        return rows + [each for table in self.tables[:1] for each in table.totals.items() if each[1]]

    def expected(self, rows):
        totals = Counter()
        for row in rows:
            totals[row["team"]] += row["points"]
        return rows + [each for each in totals.items() if each[1]]

    def lose_next_answer(self):
        self.losing = True


class MemoryView(View):
    def __init__(self, store):
        self.store, self.tables, self.defect = store, store.tables, store.defect
        self.own_versions = {}

    def generations(self):
        return [Generation(each.id, each.id, each.origin, 0, each is self.tables[0], True) for each in self.tables]

    def create(self, origin, schema, known):
        with self.store.lock:
            if {each.id for each in self.tables} - {each.id for each in known} and self.defect != "creates twice":
                return
            table = Table(f"g{len(self.tables)}" if self.defect == "reuses ids" else secrets.token_hex(4), origin)
            if self.tables and self.defect == "inherits versions":
                table.versions = self.tables[0].versions
            self.tables[0 if self.defect == "switches early" else 1 :] = [table]

    def activate(self, generation):
        table = self.table(generation)
        if self.defect == "keeps old rows":
            table.rows = self.tables[0].rows | table.rows
        self.tables[:] = [table]

    def destroy(self):
        if self.defect != "destroys nothing":
            self.tables.clear()

    def table(self, generation):
        for table in self.tables:
            if table.id == generation.id or (self.defect == "lets old workers in" and len(self.tables) == 1):
                return table
        raise TransientError("This generation is gone.")

    def offsets(self, generation):
        return self.table(generation).offsets

    def apply(self, generation, batch):
        table = self.table(generation)
        with nullcontext() if self.defect == "has no lock" else self.store.lock:
            for partition, span in batch.spans.items():
                if span.start > table.offsets.get(partition, 0) and self.defect != "skips lost writes":
                    raise TransientError("Writes were lost.")
                if self.defect == "moves offsets first":
                    table.offsets[partition] = max(span.stop, table.offsets.get(partition, 0))
                if self.defect != "ignores deadlines":
                    batch.require_fresh()
                for change in batch.changes:
                    if change.partition == partition and (span or self.defect != "goes by offsets alone"):
                        self.write(table, change)
                if batch.changes or self.defect != "ignores empty batches":
                    table.offsets[partition] = max(span.stop, table.offsets.get(partition, 0))
        if self.store.losing:
            self.store.losing = False
            raise (ConnectionError if self.defect == "leaks its client's errors" else TransientError)("No answer.")
        return []

    def write(self, table, change):
        key, row = self.id_of(change), change.row
        versions = self.own_versions if self.defect == "keeps versions in the worker" else table.versions
        version = float(f"{change.version:.14g}") if self.defect == "rounds versions" else change.version
        held = versions.get(key, 0 if self.defect == "takes version 0 for none" else -1)
        if version == held and row and self.defect == "counts a repeat twice":
            self.count(table, row, +1)
        if version <= held and self.defect != "has no version check":
            return
        if self.defect == "has no lock":
            time.sleep(0.0002)  # the way to the store and back
        versions[key] = version
        self.count(table, table.rows.pop(key, None), -1)
        if row and change.unstored and self.defect == "stores unstored columns":
            row = json.dumps(json.loads(row) | json.loads(change.unstored)).encode()
        if row:
            table.rows[key] = row
            self.count(table, row, +1)
        elif self.defect == "forgets deletes":
            versions.pop(key)

    def count(self, table, row, sign):
        if row:
            fields = json.loads(row)
            table.totals[fields["team"]] += sign * fields["points"]

    def id_of(self, change):
        text = KeyText(change.schema)(change.key)
        if self.defect == "joins keys naively":
            return ":".join(key_parts(change.key, ["text"] * len(change.schema.key)))
        if self.defect == "rounds keys":
            return str(float(text))
        return text[:512] if self.defect == "cuts keys short" else text

    def inspect(self, generation, schema):
        return MemoryInspector(self, self.table(generation))


class MemoryInspector(Inspector):
    def __init__(self, view, table):
        self.view, self.table, self.defect = view, table, view.defect

    def expect(self, changes):
        return [Item(self.view.id_of(change), change.row) for change in changes]

    def scan(self):
        yield list(self.fetch(list(self.table.rows)[: 1000 if self.defect == "scans one page" else None]))

    def fetch(self, ids):
        if self.defect == "fetches deleted rows":
            return (Item(key, self.table.rows.get(key, b"{}")) for key in ids)
        return (Item(key, self.table.rows[key], self.table.versions[key]) for key in ids if key in self.table.rows)

    def mend(self, drifted, newest_version):
        for key, item in drifted:
            if item or self.defect != "mends no delete":
                self.table.versions[key] = min(self.table.versions.get(key, -1), newest_version)
