# cython: language_level=3
"""The ordinary case of `ContributionBuilder.packed`, compiled: a hash or a JSON string whose key is the row's own.

It decides nothing. Given anything unusual it returns None, so the Python code alone defines the results and the errors.
"""

from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.string cimport memchr, memcpy

import msgspec

from cdc.rows import field_prefixes

include "cdc/_json.pxi"

cdef enum:
    MAX_KEY_COLUMNS = 32
    KEPT_BYTES = 1 << 16  # of a buffer, between rows

cdef object decode_string = msgspec.json.Decoder(str).decode


cdef class Buffer:
    """Bytes that grow as they are written."""

    cdef byte* start
    cdef Py_ssize_t size, room

    def __dealloc__(self):
        PyMem_Free(self.start)

    cdef void clear(self) noexcept:
        self.size = 0
        if self.room > KEPT_BYTES:
            PyMem_Free(self.start)
            self.start, self.room = NULL, 0

    cdef Text text(self) noexcept:
        return between(self.start, self.start + self.size)

    cdef int add(self, Text text) except -1:
        cdef Py_ssize_t size = text.end - text.at
        cdef void* grown
        if size <= 0:
            return 0
        if size > self.room - self.size:
            grown = PyMem_Realloc(self.start, 2 * (self.size + size))
            if not grown:
                raise MemoryError
            self.start, self.room = <byte*>grown, 2 * (self.size + size)
        memcpy(self.start + self.size, text.at, size)
        self.size += size
        return 0

    cdef int add_string(self, Text text) except -1:
        """As MessagePack, with the shortest header."""
        cdef Py_ssize_t size = text.end - text.at
        cdef int width = 0 if size < 32 else 1 if size < 1 << 8 else 2 if size < 1 << 16 else 4, at
        cdef byte header[5]
        header[0] = 0xa0 + size if width == 0 else 0xd9 + width // 2
        for at in range(width):
            header[width - at] = size >> 8 * at & 0xff
        self.add(between(header, header + width + 1))
        return self.add(text)


cdef class RowPacker:
    """Packs the upserts of one schema, for one thread at a time."""

    cdef bytes form, reserved, separators
    cdef tuple key_prefixes, literals, key_places, row_prefixes, names, are_json
    cdef Buffer row_id, key, entry, values, packed

    def __cinit__(self, schema, str form, template, str reserved):
        """The `template` has only columns of the schema's key. No key may start with `reserved`."""
        self.form, self.reserved = form.encode(), reserved.encode()
        self.key_prefixes = field_prefixes(schema.key)
        self.literals = tuple([each.encode() for each in template.literals])
        self.key_places = tuple([schema.key.index(name) for name in template.columns])
        self.separators = b":" + b"".join([each[:1] for each in self.literals[1:-1]])
        self.row_prefixes = field_prefixes([each.name for each in schema.columns])
        self.names = tuple([msgspec.msgpack.encode(each.name) for each in schema.columns])
        self.are_json = tuple([each.type.kind == "json" for each in schema.columns])
        self.row_id, self.key, self.entry, self.values, self.packed = Buffer(), Buffer(), Buffer(), Buffer(), Buffer()

    def pack(self, change, str generation not None):
        """A generation's id needs no escape."""
        cdef bytes row = change.row
        if row is None or not self.write_key(change.key) or not is_utf8(row):
            return None
        self.values.clear()
        if self.form == b"json":
            self.values.add_string(text_of(row))
        elif not self.write_fields(row):
            return None
        self.write_entry(change.version, generation.encode())
        self.packed.clear()
        self.packed.add_string(self.row_id.text())
        self.packed.add_string(self.entry.text())
        self.packed.add_string(self.key.text())
        self.packed.add_string(self.values.text())
        return bytes_of(self.packed.text())

    cdef bint write_key(self, bytes key) except -1:
        """Writes the row's id too. It declines a part that may need an escape, or be taken for JSON's null."""
        cdef Text text = text_of(key), part
        cdef Text parts[MAX_KEY_COLUMNS]
        cdef Py_ssize_t count = len(self.key_prefixes), at
        cdef byte separator
        if count > MAX_KEY_COLUMNS:
            return False
        self.row_id.clear()
        for at in range(count):
            if not read_key_part(&text, self.key_prefixes[at], &parts[at]):
                return False
            part = parts[at]
            if count > 1 or len(self.key_places) > 1:
                for separator in self.separators:
                    if memchr(part.at, separator, part.end - part.at):
                        return False
            if at:
                self.row_id.add(text_of(b":"))
            self.row_id.add(part)
            if take_bytes(&part, b"null") and part.at == part.end:
                return False
        if not is_closed(&text):
            return False
        self.key.clear()
        for at in range(len(self.key_places)):
            self.key.add(text_of(self.literals[at]))
            self.key.add(parts[<Py_ssize_t>self.key_places[at]])
        self.key.add(text_of(self.literals[-1]))
        text = self.key.text()
        return self.key.size > 0 and not take_bytes(&text, self.reserved)

    cdef bint write_fields(self, bytes row) except -1:
        cdef Text text = text_of(row), value
        cdef Py_ssize_t at
        cdef int found
        cdef bytes unescaped
        for at in range(len(self.names)):
            if not take_bytes(&text, self.row_prefixes[at]):
                return False
            if take_bytes(&text, b"null"):
                continue
            value.at = text.at
            found = skip_string(&text) if peek(&text) == c'"' else skip_value(&text)
            if not found:
                return False
            value.end = text.at
            if peek(&value) == c'"' and not self.are_json[at]:
                if found & ESCAPED:
                    unescaped = (<str>decode_string(bytes_of(value))).encode()
                    value = text_of(unescaped)
                else:
                    value = between(value.at + 1, value.end - 1)
            self.values.add(text_of(self.names[at]))
            self.values.add_string(value)
        return self.values.size > 0 and is_closed(&text)

    cdef int write_entry(self, unsigned long long version, bytes generation) except -1:
        cdef byte digits[20]
        cdef int first = 20
        while version or first == 20:
            first -= 1
            digits[first], version = c'0' + version % 10, version // 10
        self.entry.clear()
        self.entry.add(text_of(b'{"v":"'))
        self.entry.add(between(digits + first, digits + 20))
        self.entry.add(text_of(b'","g":"'))
        self.entry.add(text_of(generation))
        self.entry.add(text_of(b'","as":"'))
        self.entry.add(text_of(self.form))
        self.entry.add(text_of(b'","key":"'))
        self.entry.add(self.key.text())
        return self.entry.add(text_of(b'"}'))


cdef bint is_utf8(bytes data) except -1:
    try:
        data.decode()
    except UnicodeError:
        return False
    return True
