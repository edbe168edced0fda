"""The Elasticsearch worker, against its own bulk requests sent again."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from typing import ClassVar, NamedTuple

from benchmarks.bench import workers, workloads
from benchmarks.bench.bench import Bench
from benchmarks.bench.indexes import Indexes
from benchmarks.bench.outcomes import Outcomes
from benchmarks.bench.recorder import Recording

IN_FLIGHT = 4

_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)


class Request(NamedTuple):
    method: str
    target: str
    body: bytes | None

    @property
    def is_bulk(self) -> bool:
        return "/_bulk" in self.target


class SearchStore(Indexes):
    sink, variable = "search", "ELASTICSEARCH_URL"
    view: ClassVar = {"from": "items"}

    def prebuild(self, recorded: Recording) -> Callable[[], int]:
        requests = list(_requests(recorded))
        bulks = [request for request in requests if request.is_bulk]

        def send() -> int:
            for request in takewhile(lambda each: not each.is_bulk, requests):  # these make the index
                self.send(*request)
            with ThreadPoolExecutor(IN_FLIGHT) as threads:
                return len(list(threads.map(lambda request: self.send(*request).status, bulks)))

        return send


def _requests(recorded: Recording) -> Iterator[Request]:
    unread: dict[int, bytearray] = defaultdict(bytearray)
    for connection, chunk in recorded.chunks:
        (buffer := unread[connection]).extend(chunk)
        while (blank_line := buffer.find(b"\r\n\r\n")) >= 0:
            head, start = bytes(buffer[:blank_line]), blank_line + 4
            end = start + (int(length[1]) if (length := _LENGTH.search(head)) else 0)
            if end > len(buffer):
                break
            method, target, _ = head.decode().split(" ", 2)
            yield Request(method, target, bytes(buffer[start:end]) or None)
            del buffer[:end]


def measure(bench: Bench) -> Outcomes:
    with bench.rig("elasticsearch") as rig:
        workload = workloads.narrow(bench.scaled(50_000), bench.scaled(200_000))
        return workers.race(rig, SearchStore(rig, IN_FLIGHT), workload)
