"""Repairs the drift of a comparison: the sink mends what no event can, and the reader sends the rows again."""

from contextlib import closing
from itertools import islice

from more_itertools import chunked

from cdc.verify.comparison import ViewComparison
from cdc.verify.differences import has_future_version
from cdc.verify.recheck import EventScanner

KEYS_AT_ONCE = 2000  # they wait in the reader's checkpoint
MANY_KEYS = 10_000  # past both of these, it is quicker to refresh the whole table
MANY_KEYS_SHARE = 0.05


def repair_drift(comparison: ViewComparison, thorough: bool) -> None:
    """Returns once the view has been given every refreshed row.

    A sink may mend an item by deleting it. So unless `thorough`, an item that the refresh should overwrite is left.
    """
    target, mismatches, inspector = comparison.target, comparison.mismatches, comparison.expected.inspector
    version_before = target.newest_version(stable=True)

    # 1. Find the keys in the topic behind extra items. Unless those are deleted there, a rebuild brings them back.
    # A refresh of the whole table ends by deleting such keys anyway.
    if not _has_many_keys(comparison) and (inspector.shared or mismatches.has_drift("extra")):
        ends = target.end_offsets(stable=True)
        with closing(EventScanner(target, dict.fromkeys(ends, 0))) as events:
            for _, items in events.read(ends):
                mismatches.link_drifted(items)

    # 2. Have the sink remove strays and lower future versions.
    target.require_unchanged()
    for kinds in map(dict, chunked(mismatches.drifted_items(), comparison.scan.page_size)):
        target.timeout.require_time()
        found = {item.id: item for item in inspector.fetch(list(kinds))}
        newest, mend_all = target.newest_version(), thorough or inspector.shared
        chosen = [
            (name, found.get(name))
            for name, kind in kinds.items()
            if mend_all or kind == "extra" or name not in found or has_future_version(found[name], newest)
        ]
        if chosen:
            inspector.mend(chosen, newest)

    # 3. Refresh the rows, and wait until the view has them.
    if _has_many_keys(comparison):
        target.connector.request_refresh(target.topic.name)
    else:
        for keys in chunked(mismatches.drifted_keys(), KEYS_AT_ONCE):
            target.connector.request_refresh(target.topic.name, keys)
            target.pass_barrier()
    target.pass_barrier()
    target.wait_for_view(target.end_offsets())
    if thorough:
        inspector.withdraw((name for name, _ in mismatches.drifted_items()), version_before)


def _has_many_keys(comparison: ViewComparison) -> bool:
    limit = max(MANY_KEYS, int(comparison.scan.rows * MANY_KEYS_SHARE))
    return any(islice(comparison.mismatches.drifted_keys(), limit, None))
