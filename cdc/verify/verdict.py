"""Whether one item has drifted, given what it should be and what it is."""

from cdc.inspection import Item
from cdc.verify.differences import differences, shown
from cdc.verify.expectation import REJECTED
from cdc.verify.report import Drift, DriftKind
from cdc.verify.spill import unpack


def is_ahead(found: Item | None, newest_version: int) -> bool:
    return found is not None and found.version is not None and found.version > newest_version


def verdict(packed: bytes, key: bytes, expected: Item | None, found: Item | None, newest_version: int) -> Drift | None:
    """`key` is empty where it is not known."""
    if packed.startswith(REJECTED):
        return Drift("rejected", key=shown(packed[1:]), reason=expected.content.decode()) if expected else None
    reason = None
    if found and is_ahead(found, newest_version):
        reason = f"Its version, {found.version}, is above any in the log, so it would ignore the row's next changes."
    elif (found and found.expired) or (not found and (not expected or expected.expired)):
        return None
    fields = differences(expected.content, found.content) if expected and found and not found.expired else ()
    if expected and found and not (fields or reason):
        return None
    kind: DriftKind = "missing" if found is None else "extra" if expected is None else "different"
    return Drift(kind, unpack(packed).encode(errors="backslashreplace").decode(), shown(key), fields, reason)
