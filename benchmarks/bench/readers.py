"""The contestants that read Postgres, each draining the same backlog."""

import re
import subprocess
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property

import psutil

from benchmarks.bench import debezium
from benchmarks.bench.bench import cdc_run
from benchmarks.bench.clock import STILL_SECONDS, timed, watch
from benchmarks.bench.delivery import Expected
from benchmarks.bench.outcomes import ContestantFailed, Outcome
from benchmarks.bench.topics import Topics
from benchmarks.bench.workloads import Workload, postgres_program
from tests.support.rig import Rig


class Readers:
    def __init__(self, rig: Rig, workload: Workload) -> None:
        self._rig, self._workload = rig, workload
        self.recvlogical_slot = f"{rig.name}_recvlogical"

    def headrace(self) -> Outcome:
        return self._into_kafka(self._our_reader(), self._rig.topic)

    def debezium(self, snapshot: bool = False) -> Outcome:
        return self._into_kafka(debezium.running(self._rig, snapshot), lambda table: debezium.topic(self._rig, table))

    def recvlogical(self) -> Outcome:
        """Undecoded pgoutput into a file. For inserts into `items` alone."""
        rig, slot, changes = self._rig, self.recvlogical_slot, self._workload.changes
        (file := rig.file.with_suffix(".pgoutput")).touch()
        command = [postgres_program("pg_recvlogical"), f"--dbname={rig.url}", f"--slot={slot}", f"--file={file}"]
        command += ["--start", "--no-loop", "--fsync-interval=0", "-oproto_version=1", f"-opublication_names={slot}"]
        [(oid,)] = rig.sql("SELECT 'items'::regclass::oid")
        # An insert message, as far as its first value. No text holds the zero bytes in it.
        insert = re.compile(b"\nI%bN\0.t\0\0\0.([0-9]+)" % re.escape(oid.to_bytes(4)), re.DOTALL)

        def holds_last_row(size: int) -> bool:
            with file.open("rb") as output:
                output.seek(max(0, size - 65536))
                return b"%d" % changes in insert.findall(output.read())

        with psutil.Popen(command, stderr=subprocess.DEVNULL) as process:
            try:
                samples = watch(lambda: file.stat().st_size, holds_last_row, process)
            finally:
                process.kill()
        found = [(int(match[1]), match.end()) for match in insert.finditer(file.read_bytes())]
        file.unlink()
        if [key for key, _ in found] != list(range(1, changes + 1)):
            raise ContestantFailed(f"Its {len(found)} inserts are not the {changes} that were written.")
        return timed(samples, lambda size: bisect_right(found, size, key=lambda each: each[1]), self._workload.warm_up)

    @contextmanager
    def _our_reader(self) -> Iterator[psutil.Process]:
        with cdc_run(self._rig) as running:
            yield psutil.Process(running.supervisor.pid)

    def _into_kafka(self, reader: AbstractContextManager[psutil.Process], topic: Callable[[str], str]) -> Outcome:
        expected = {topic(table): rows for table, rows in self._expected.items()}
        topics, changes = Topics(self._rig, expected), self._workload.changes
        # Each topic's transaction markers bring the sum to the goal sooner, so a mere pause could pass for the end.
        still_seconds = STILL_SECONDS + len(expected) / 50
        with reader as process:
            samples = watch(topics.ends, lambda ends: sum(ends.values()) >= changes, process, still_seconds)
        topics.require(expected, changes)
        return timed(samples, topics.records_below, self._workload.warm_up)

    @cached_property
    def _expected(self) -> dict[str, Expected]:
        return {table: Expected(self._rig, table, key) for table, key in self._workload.keys.items()}
