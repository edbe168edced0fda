"""Puts right what a comparison found: the sink mends what no event can, and the reader sends the rows again."""

from contextlib import closing
from itertools import islice

from more_itertools import chunked

from cdc.verify.comparison import ViewComparison
from cdc.verify.differences import has_future_version
from cdc.verify.recheck import EventScanner

KEYS_AT_ONCE = 2000  # they wait in the reader's checkpoint
ALWAYS_LISTED = 10_000
LISTED_SHARE = 0.05  # of the table. Past that, reading all of it is quicker.


def repair(comparison: ViewComparison, thorough: bool) -> None:
    """Returns once the view has been given it all.

    A sink may mend an item by deleting it. So unless `thorough`, one that the refresh should overwrite is left to it.
    """
    subject, suspects, inspector = comparison.subject, comparison.suspects, comparison.expectation.inspector
    version_before = subject.newest_version(settled=True)
    # A refresh of the whole table ends by sweeping the topic, so it needs no search.
    if not _are_many(comparison) and (inspector.shared or suspects.has_drift("extra")):
        _search_topic(comparison)
    _mend(comparison, thorough or inspector.shared)
    if _are_many(comparison):
        subject.connector.request_refresh(subject.topic.name)
    else:
        for keys in chunked(suspects.drifted_keys(), KEYS_AT_ONCE):
            subject.connector.request_refresh(subject.topic.name, keys)
            subject.pass_barrier()
    subject.pass_barrier()
    subject.reach(subject.ends())
    if thorough:
        inspector.withdraw((name for name, _ in suspects.drifted_items()), version_before)


def _are_many(comparison: ViewComparison) -> bool:
    limit = max(ALWAYS_LISTED, int(comparison.first_look.rows * LISTED_SHARE))
    return any(islice(comparison.suspects.drifted_keys(), limit, None))


def _search_topic(comparison: ViewComparison) -> None:
    """The topic may hold a row that the source does not. Unless it is deleted there, a rebuild brings it back."""
    ends = comparison.subject.ends(settled=True)
    with closing(EventScanner(comparison.subject, dict.fromkeys(ends, 0))) as trail:
        for _, parts in trail.read(ends):
            comparison.suspects.link_drifted(parts)


def _mend(comparison: ViewComparison, thorough: bool) -> None:
    subject, inspector = comparison.subject, comparison.expectation.inspector
    subject.require_unchanged()
    for kinds in map(dict, chunked(comparison.suspects.drifted_items(), comparison.first_look.page_size)):
        subject.patience.require_time()
        found = {item.id: item for item in inspector.fetch(list(kinds))}
        newest = subject.newest_version()
        chosen = [
            (name, found.get(name))
            for name, kind in kinds.items()
            if thorough or kind == "extra" or name not in found or has_future_version(found[name], newest)
        ]
        if chosen:
            inspector.mend(chosen, newest)
