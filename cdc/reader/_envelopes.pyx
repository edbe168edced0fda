# cython: language_level=3, boundscheck=False, wraparound=False
"""The ordinary case of `EventWriter.emit`, compiled, for many events at a time. That method defines each result."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

cdef enum:
    GAPS = 5  # in an envelope: before, after, op, version and LSN
    MOST_DIGITS = 20

cdef struct Text:
    const char* start
    Py_ssize_t size


cdef inline Text text_of(bytes data) except *:
    if data is None:
        raise TypeError("expected bytes")
    return Text(PyBytes_AS_STRING(data), PyBytes_GET_SIZE(data))


cdef inline Text digits_of(uint64_t number, char* room) noexcept:
    cdef Py_ssize_t at = MOST_DIGITS
    while number or at == MOST_DIGITS:
        at -= 1
        room[at] = c'0' + number % 10
        number //= 10
    return Text(room + at, MOST_DIGITS - at)


def wrap(events, tuple pieces not None, uint64_t version, Py_ssize_t limit, set rejected not None):
    """Takes events from an iterator, up to one that is a delete, is larger than `limit`, or has a `rejected` key.

    `pieces` lie around an envelope's gaps, and `version` is the first event's.
    Returns the records, the size of their values, and the event that it stopped at, if any.
    """
    cdef Text[2 * GAPS + 1] parts
    cdef char[MOST_DIGITS] version_digits, lsn_digits
    cdef Py_ssize_t index, size, total = 0
    cdef bytes op, key, before, after, value
    cdef char* out
    cdef list records = []
    if len(pieces) != GAPS + 1:
        raise ValueError("an envelope has six pieces")
    for index in range(GAPS + 1):
        parts[2 * index] = text_of(pieces[index])

    for event in events:
        op, key, before, after, lsn = event
        parts[1], parts[3], parts[5] = text_of(before), text_of(after), text_of(op)
        parts[7], parts[9] = digits_of(version, version_digits), digits_of(lsn, lsn_digits)
        size = 0
        for index in range(2 * GAPS + 1):
            size += parts[index].size
        if op == b"d" or len(key) + size > limit or (rejected and key in rejected):
            return records, total, event
        value = PyBytes_FromStringAndSize(NULL, size)
        out = PyBytes_AS_STRING(value)
        for index in range(2 * GAPS + 1):
            memcpy(out, parts[index].start, parts[index].size)
            out += parts[index].size
        records.append({"key": key, "value": value})
        total += size
        version += 1
    return records, total, None
