"""The parts of replication that need no server."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdc_postgres.replication import pgoutput
from cdc_postgres.replication.slot import (
    DatabaseIdentity,
    PositionTracker,
    ReplicationSlot,
    WalGap,
    WalPosition,
    require_no_gap,
)
from cdc_postgres.replication.watermarks import still_running

DATABASE = DatabaseIdentity("1", 5, "shop")
UPDATE = b"U" + struct.pack("!I", 9) + b"K\0\2t\0\0\0\0011n" + b"N\0\2t\0\0\0\0012u"


def test_value_that_was_not_sent_is_not_null():
    change = pgoutput.parse(UPDATE)
    assert (change.oid, change.old, change.old_is_whole, change.new) == (
        9,
        [b"1", None],
        False,
        [b"2", pgoutput.UNCHANGED_TOAST],
    )


@pytest.mark.parametrize("length", range(len(UPDATE)))
def test_message_that_is_cut_short_is_an_error(length):
    with pytest.raises(pgoutput.PgoutputError):
        pgoutput.parse(UPDATE[:length])


@given(next_id=st.integers(2**32 - 50, 2**32 + 50), ages=st.sets(st.integers(1, 100)), offset=st.integers(-100, 100))
def test_visibility_holds_across_the_wraparound_of_transaction_ids(next_id, ages, offset):
    running = {next_id - age for age in ages}
    snapshot = f"{min(running, default=next_id)}:{next_id}:{','.join(map(str, running))}"
    xid = next_id + offset
    assert bool(still_running(snapshot, [xid % 2**32])) == (xid >= next_id or xid in running)


@given(sizes=st.lists(st.integers(0, 4), max_size=8), data=st.data())
def test_each_change_is_taken_once_wherever_the_reader_stops_and_however_far_back_the_slot_is(sizes, data):
    transactions = [(pgoutput.Begin(100 * number, number, number), size) for number, size in enumerate(sizes, 1)]
    position, taken = WalPosition(DATABASE, 1, 1, lsn=0), []
    for budget in [*data.draw(st.lists(st.integers(1, 6), max_size=5)), 1000]:
        slot_lsn = data.draw(st.integers(0, position.lsn))
        history = PositionTracker(position, slot_lsn)
        for begin, size in transactions:
            if begin.lsn < slot_lsn or not budget:
                continue
            history.begin(begin)
            for change in range(size):
                if budget and history.advance_unless_seen():
                    taken.append((begin.xid, change))
                    budget -= 1
            if budget:
                history.commit(begin.lsn + 10)
    assert taken == [(begin.xid, change) for begin, size in transactions for change in range(size)]


def test_slot_that_was_made_after_a_fork_is_a_gap_even_below_the_checkpoint():
    saved = WalPosition(DATABASE, 1, 1, lsn=900, commit=pgoutput.Begin(100, 1, 1))
    promoted, forks = WalPosition(DATABASE, 2, 1), {1: 500}
    assert require_no_gap(saved, promoted, ReplicationSlot(400, None, False, 0, 0), 800, forks).confirmed == 400
    with pytest.raises(WalGap, match="forked"):
        require_no_gap(saved, promoted, ReplicationSlot(600, None, False, 0, 0), 800, forks)
