"""Judges one item whose rows may have been changing while it was fetched.

A row's *states* are all that it has put into the item meanwhile, oldest first, with None for nothing. The view may hold
any one of them.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain

from cdc.sink import Item
from cdc.verify.differences import drift_of, has_future_version
from cdc.verify.report import Drift

MAX_TOTALS = 1000

States = Sequence[Item | None]
Combine = Callable[[Iterable[bytes]], bytes]


class TooManyStates(Exception):
    """So many rows of a sum were changing that not all of its possible totals were tried."""


def drift_of_item(
    item_id: bytes, rows: Mapping[bytes, States], found: Item | None, newest_version: int
) -> Drift | None:
    """Judges an item that one row makes at a time. It is absent only when none of its rows makes it."""
    possible: list[tuple[bytes, Item | None]] = [(key, each) for key in rows for each in rows[key] if each]
    if all(None in states for states in rows.values()):
        possible.insert(0, (next(iter(rows), b""), None))
    drift = None
    for key, expected in possible:
        if (drift := drift_of(item_id, key, expected, found, newest_version)) is None:
            break
    return drift


def drift_of_sum(
    item_id: bytes, rows: Iterable[States], found: Item | None, newest_version: int, combine: Combine
) -> Drift | None:
    """Judges an item that many rows make together. Raises `TooManyStates` where it cannot."""
    changing: list[list[bytes | None]] = []

    def steady_parts() -> Iterator[bytes | None]:
        for states in rows:
            parts = [each.content if each else None for each in states]
            if len(set(parts)) == 1:
                yield parts[0]
            else:
                changing.append(parts)

    def drift_from(total: bytes | None) -> Drift | None:
        return drift_of(item_id, b"", None if total is None else Item("", total), found, newest_version)

    steady = _total(steady_parts(), combine)
    drift = drift_from(_total([steady, *(parts[-1] for parts in changing)], combine))
    if not (drift and changing) or has_future_version(found, newest_version):
        return drift
    if not drift_from(_total([steady, *(parts[0] for parts in changing)], combine)):
        return None
    totals = {steady}
    for parts in map(set, changing):
        if len(totals) * len(parts) > MAX_TOTALS:
            raise TooManyStates
        totals = {_total([total, part], combine) for total in totals for part in parts}
    return drift if all(map(drift_from, totals)) else None


def _total(parts: Iterable[bytes | None], combine: Combine) -> bytes | None:
    present = (part for part in parts if part is not None)
    return None if (first := next(present, None)) is None else combine(chain([first], present))
