from contextlib import closing

from cdc.spill import KeyedSpill


def test_buffered_value_is_listed_replaced_and_cleared_like_any_other():
    with closing(KeyedSpill()) as spill:
        spill.set(b"a", b"buffered")
        assert list(spill.entries()) == [(b"a", b"buffered", 0)]
        spill.set(b"a", b"earlier")
        spill.put([(b"a", b"later", 0, 0)])
        assert spill.get(b"a") == b"later"
        spill.set(b"b", b"buffered")
        spill.clear()
        assert (spill.get(b"b"), list(spill.entries())) == (None, [])
