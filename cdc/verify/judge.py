"""Tells drift from lag.

A suspect is looked at between two barriers. After the first, the view is waited for, so it holds every change up to
there. After the second, the log shows every change that either side could have had since. If none bears on the
suspect, both sides stood still, and a difference is drift. Otherwise it is hot, and is looked at again.
"""

from collections.abc import Mapping, Sequence
from itertools import chain

from cdc.batching import batched
from cdc.connector import Rows
from cdc.inspection import Item
from cdc.verify.expectation import REJECTED, Expectation
from cdc.verify.spill import pack, unpack
from cdc.verify.subject import Subject
from cdc.verify.suspects import Suspects
from cdc.verify.trail import Trail
from cdc.verify.verdict import is_ahead, verdict

ROUNDS = 5
SLICE_ITEMS = 10_000  # more would save barriers, and make more items hot


class Judge:
    def __init__(
        self, subject: Subject, expectation: Expectation, rows: Rows, suspects: Suspects, page_size: int
    ) -> None:
        self._subject = subject
        self._expectation = expectation
        self._inspector = expectation.inspector
        self._rows = rows
        self._suspects = suspects
        self._page_size = page_size
        self._newest_version = 0

    def judge(self, trail: Trail) -> None:
        """`trail` starts before the first look. The suspects that are left unjudged are too hot."""
        # A slice's sums are held all at once, and other items a page at a time.
        size = 4 * self._page_size if self._inspector.shared else SLICE_ITEMS
        for _ in range(ROUNDS):
            for ids in self._suspects.unjudged(size):
                self._judge_slice(ids, trail)

    def judge_unguarded(self) -> None:
        """Where no barrier can be had: whatever differs on a second read."""
        self._suspects.drop_accusations()
        for ids in self._suspects.unjudged(self._page_size):
            if self._inspector.shared:
                self._compare_sums(ids, self._fetch(ids))
            else:
                self._compare_rows(ids)
            self._suspects.settle(ids, ())

    def _judge_slice(self, ids: Sequence[bytes], trail: Trail) -> None:
        subject, shared = self._subject, self._inspector.shared
        self._follow(trail, subject.ends(settled=True))  # the backlog first, so that the look itself is brief

        subject.pass_barrier()
        start = subject.ends()
        subject.reach(start)
        hot = self._follow(trail, start, (start, set(ids)))
        sums = self._fetch(ids) if shared else {}
        certain = set() if shared else self._compare_rows(ids)
        if len(certain) < len(ids):
            subject.pass_barrier()
            hot |= self._follow(trail, subject.ends(), (start, set(ids)))
            subject.require_unchanged(reached=start)

        if shared:  # only now, since a large sum takes long to fold
            certain = {packed for packed, item in sums.items() if is_ahead(item, self._newest_version)}
            self._compare_sums([packed for packed in ids if packed not in hot or packed in certain], sums)
        self._suspects.settle(ids, hot - certain)

    def _follow(
        self, trail: Trail, ends: Mapping[int, int], look: tuple[Mapping[int, int], set[bytes]] | None = None
    ) -> set[bytes]:
        """Take in the events up to `ends`. Given a look's start and its ids, returns those that are hot."""
        hot: set[bytes] = set()
        for records, parts in trail.read(ends):
            self._suspects.link(parts)
            if self._inspector.shared:
                self._suspects.outdate({record.key for record in records})
            if look:
                start, ids = look
                for key in {record.key for record in records if record.offset >= start[record.partition]}:
                    hot |= ids.intersection(self._suspects.ids_of(key))
        for keys in self._suspects.take_outdated(self._page_size):
            for page in self._rows.fetch(keys):
                self._suspects.link(self._expectation.of_rows(page), with_shares=True)
        return hot

    def _compare_rows(self, ids: Sequence[bytes]) -> set[bytes]:
        """Returns those for which writes meanwhile make no odds: they are equal, or their version is ahead."""
        certain = set()
        for batch in batched(ids, self._page_size):
            keys = {packed: self._suspects.keys_of(packed) for packed in batch}
            expected: dict[bytes, Item] = {}
            for page in self._rows.fetch(list(chain.from_iterable(keys.values()))):
                parts = list(self._expectation.of_rows(page))
                self._suspects.link(part for part in parts if part[1] not in keys.get(part[0], ()))
                for packed, key, item in parts:
                    expected[packed], keys[packed] = item, [key]
            found = self._fetch(batch)
            for packed in batch:
                key, present = keys[packed][0] if keys[packed] else b"", found.get(packed)
                if drift := verdict(packed, key, expected.get(packed), present, self._newest_version):
                    self._suspects.accuse(packed, drift)
                if not drift or is_ahead(present, self._newest_version):
                    certain.add(packed)
        return certain

    def _compare_sums(self, ids: Sequence[bytes], found: Mapping[bytes, Item]) -> None:
        for packed in ids:
            shares = self._suspects.shares_of(packed)
            content = next(shares, None)
            if content is not None and not packed.startswith(REJECTED):
                content = self._inspector.combine(chain([content], shares))
            expected = None if content is None else Item("", content)
            if drift := verdict(packed, b"", expected, found.get(packed), self._newest_version):
                self._suspects.accuse(packed, drift)

    def _fetch(self, ids: Sequence[bytes]) -> dict[bytes, Item]:
        found: dict[bytes, Item] = {}
        for batch in batched((unpack(packed) for packed in ids if not packed.startswith(REJECTED)), self._page_size):
            self._subject.patience.require_time()
            found |= {pack(item.id): item for item in self._inspector.fetch(batch)}
        if any(is_ahead(item, self._newest_version) for item in found.values()):
            self._newest_version = self._subject.newest_version()
        return found
