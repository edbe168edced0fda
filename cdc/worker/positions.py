"""How far a generation has been filled: its group's offsets, held back by the store's own copy."""

from collections.abc import Mapping


def held_back(committed: dict[int, int], stored: Mapping[int, int] | None) -> dict[int, int]:
    """The next offset to apply in each partition.

    The store is behind the group once it has lost writes. It is ahead after a crash between the write and the
    commit, when the batch's dead letters may be missing. Either way the lower offset is the safe one.
    """
    if stored is None:
        return committed
    return {partition: min(offset, stored.get(partition, 0)) for partition, offset in committed.items()}


def lag(at: dict[int, int], ends: dict[int, int]) -> int:
    """In offsets, which transaction markers and tombstones take up too."""
    return sum(max(0, end - at.get(partition, 0)) for partition, end in ends.items())
