# cython: language_level=3
"""The ordinary case of `newest_changes` in feed.py, compiled: an upsert in the envelope that our readers write.

It decides nothing. Each other record is left to the Python code, which alone defines the results and the errors.
"""

from cdc.padding import PaddedSchema
from cdc.rows import VERSION_LIMIT, field_prefixes
from cdc.sink import Change

include "cdc/_json.pxi"

cdef struct Upsert:
    Text row
    long long version
    long long schema_id


def take_ordinary(records, long long key_since, schema_for, dict newest not None, dict unreadable not None):
    """Puts each ordinary record's change into `newest`, and yields each other record in its turn."""
    cdef Upsert upsert
    cdef long long schema_id = -1, limit = VERSION_LIMIT
    cdef tuple key_prefixes = ()
    schema = None
    for record in records:
        key, value = record.key, record.value
        if value is None or not read_upsert(value, &upsert) or not key_since <= upsert.version < limit:
            yield record
            continue
        if upsert.schema_id != schema_id:
            schema_id, schema = upsert.schema_id, schema_for(upsert.schema_id)
            key_prefixes = () if schema is None or type(schema) is PaddedSchema else field_prefixes(schema.key)
        if not (key_prefixes and is_plain_key(key, key_prefixes)):
            yield record
            continue
        held = newest.get(key)
        if held is not None:
            if held.version >= upsert.version:
                continue
            del newest[key]
        newest[key] = Change(key, upsert.version, bytes_of(upsert.row), schema, record.partition, record.offset)
        if unreadable:
            unreadable.pop(key, None)


cdef bint read_upsert(bytes value, Upsert* upsert) except -1:
    cdef Text text = text_of(value)
    if not (take_bytes(&text, b'{"before":') and skip_value(&text) and take_bytes(&text, b',"after":')):
        return False
    upsert.row.at = text.at
    if not (peek(&text) == c'{' and skip_value(&text)):
        return False
    upsert.row.end = text.at
    if not (take_bytes(&text, b',"op":"') and (take(&text, c'c') or take(&text, c'u') or take(&text, c'r'))):
        return False
    if not (take_bytes(&text, b'","ts_ms":') and skip_number(&text) and take_bytes(&text, b',"version":')):
        return False
    upsert.version = read_whole_number(&text)
    if upsert.version < 0 or not take_bytes(&text, b',"source":{'):
        return False
    while not take_bytes(&text, b'"schema_id":'):
        if not (skip_string(&text) == STRING and take(&text, c':') and skip_value(&text) and take(&text, c',')):
            return False
    upsert.schema_id = read_whole_number(&text)
    return upsert.schema_id >= 0 and take(&text, c'}') and is_closed(&text)


cdef bint is_plain_key(bytes key, tuple prefixes) except -1:
    cdef Text text = text_of(key), part
    for prefix in prefixes:
        if not read_key_part(&text, prefix, &part):
            return False
    return is_closed(&text)
