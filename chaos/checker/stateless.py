"""Checks what the webhook was sent, and what is left in the cache that the application fills."""

from collections.abc import Iterable, Mapping

from chaos.checker.expected import differences
from chaos.checker.history import Record, Row
from chaos.checker.receiver import Event

# Each of the webhook's views, with the revisions of the rows that it should know. Accounts log no old rows.
POSTED = {
    "changes": "SELECT id::text, jsonb_build_object('rev', rev) FROM orders",
    "solvent": "SELECT id::text, jsonb_build_object('rev', rev) FROM accounts WHERE balance >= 0",
}
UNFILTERED = {"chaos.store.public.orders": "changes"}  # the view that is sent each change of a topic
PAGE_PREFIX = "page:"
PAGES = "SELECT amount || ':' || id, rev::text FROM orders"


class Deliveries:
    """Of one view. It takes each event's first arrival, as a receiver that skips known ids does."""

    def __init__(self, view: str) -> None:
        self.view = view
        self.delivered = 0
        self._ids: set[str] = set()
        self._versions: dict[int, int] = {}  # the last of each key
        self._rows: dict[int, Row] = {}
        self._due: dict[int, Record] = {}  # by version
        self._on_topic: set[str] = set()  # the keys whose last record is a row
        self._filled = False

    def expect(self, record: Record) -> None:
        """Call it with the round's records before `take` is given its events."""
        is_needless = record.found_by_refresh and record.key not in self._on_topic  # a second delete of a row
        if record.op in ("c", "u", "d") and not is_needless:
            self._due[record.version] = record
        if record.row is None:
            self._on_topic.discard(record.key)
        else:
            self._on_topic.add(record.key)

    def take(self, events: Iterable[Event]) -> list[str]:
        problems = []
        for event in events:
            if event["view"] != self.view or event["id"] in self._ids:
                continue
            key, version, row = event["key"]["id"], event["version"], event["after"]
            self._ids.add(event["id"])
            self._due.pop(version, None)
            self.delivered += 1
            if version <= self._versions.get(key, 0):
                problems.append(f"posted out of order: {self.view} got {event} after {self._versions[key]}")
            if self._filled and event["op"] == "r" and row == self._rows.get(key):
                problems.append(f"posted again: {self.view} got {event}, which changes nothing")
            self._versions[key] = version
            if row is None:
                self._rows.pop(key, None)
            else:
                self._rows[key] = row
        return problems

    def close_round(self, revisions: Mapping[str, Row]) -> list[str]:
        problems = [f"not posted: {self.view} lacks {record}" for record in self._due.values()]
        self._due, self._filled = {}, True
        known = {str(key): {"rev": row["rev"]} for key, row in self._rows.items()}
        return problems + differences(f"webhook {self.view}", known, revisions)


def stale_pages(cached: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    """Both give the revision of each page. A page that is not cached is never wrong."""
    return [
        f"stale key: {PAGE_PREFIX}{page} has {revision}, and Postgres {current.get(page)}"
        for page, revision in sorted(cached.items())
        if revision != current.get(page)
    ]
