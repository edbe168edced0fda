# cython: language_level=3, boundscheck=False, wraparound=False
"""The ordinary cases of pgoutput, COPY and row encoding, compiled.

It decides nothing. Given anything unusual or damaged it returns None, or calls the column's plain decoder, so the
plain code alone defines each result and each error.
"""

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Realloc
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memchr, memcmp, memcpy

ctypedef unsigned char byte

include "_jsonb.pxi"

cpdef enum Form:
    OTHER, AS_IS, QUOTED, BOOLEAN, FLOAT, STRING, MOMENT, JSONB

cdef enum:
    IS_NULL = -1
    IS_UNSENT = -2
    TABLE_AT = 26  # in a frame, past its header and the kind of change
    TUPLE_AT = 30
    KEPT_BYTES = 1 << 16  # of a writer's buffer, between rows

cdef struct Text:
    const byte* start
    Py_ssize_t size  # or IS_NULL or IS_UNSENT

cdef const char* HEX = b"0123456789abcdef"


cdef inline uint32_t read32(const byte* at) noexcept:
    return <uint32_t>at[0] << 24 | <uint32_t>at[1] << 16 | <uint32_t>at[2] << 8 | at[3]


cdef inline bytes as_bytes(const byte* start, Py_ssize_t size):
    return PyBytes_FromStringAndSize(<const char*>start, size)


cdef Py_ssize_t read_value(const byte* data, Py_ssize_t size, Py_ssize_t at, Text* value) noexcept:
    """One value of a pgoutput tuple. Returns where the next starts, or -1."""
    if at >= size:
        return -1
    if data[at] == c'n' or data[at] == c'u':
        value.size = IS_NULL if data[at] == c'n' else IS_UNSENT
        return at + 1
    if data[at] != c't' or size - at < 5 or <uint64_t>read32(data + at + 1) > <uint64_t>(size - at - 5):
        return -1
    value.start, value.size = data + at + 5, read32(data + at + 1)
    return at + 5 + value.size


cdef Text unescape_copy(Text text, byte* out) noexcept:
    """Writes a value of COPY without its escapes, in no more bytes than it had."""
    cdef Py_ssize_t at = 0, size = 0
    cdef const char* letters = b"btnvfr"  # of the characters from 8 on
    cdef const char* letter
    while at < text.size:
        out[size] = text.start[at]
        if text.start[at] == c'\\' and at + 1 < text.size:
            at += 1
            letter = <const char*>memchr(letters, text.start[at], 6)
            out[size] = c'\b' + (letter - letters) if letter else text.start[at]
        at += 1
        size += 1
    return Text(out, size)


def take_copy_data(get_copy_data):
    cdef list messages = []
    cdef Py_ssize_t size
    cdef Py_buffer held
    while True:
        size, data = get_copy_data(1)
        if size <= 0:
            return messages, size < 0
        PyObject_GetBuffer(data, &held, PyBUF_SIMPLE)
        try:
            messages.append(as_bytes(<const byte*>held.buf, held.len))
        finally:
            PyBuffer_Release(&held)


def split_tuple(bytes data not None, Py_ssize_t at, unsent):
    cdef const byte* start = data
    cdef Py_ssize_t size = len(data)
    cdef Text value
    if at < 0 or size - at < 2:
        return None
    cdef int count = start[at] << 8 | start[at + 1], index
    cdef list values = []
    at += 2
    for index in range(count):
        at = read_value(start, size, at, &value)
        if at < 0:
            return None
        values.append(as_bytes(value.start, value.size) if value.size >= 0 else None if value.size == IS_NULL else unsent)
    return values, at


def split_copy_line(const byte[::1] line, unescape):
    """`line` ends with its line feed."""
    if line.shape[0] == 0:
        return [b""]
    cdef const byte* at = &line[0]
    cdef const byte* end = at + line.shape[0] - 1
    cdef const byte* stop
    cdef list values = []
    while at <= end:
        stop = <const byte*>memchr(at, c'\t', end - at)
        if stop == NULL:
            stop = end
        if stop - at == 2 and at[0] == c'\\' and at[1] == c'N':
            values.append(None)
        elif memchr(at, c'\\', stop - at):
            values.append(unescape(as_bytes(at, stop - at)))
        else:
            values.append(as_bytes(at, stop - at))
        at = stop + 1
    return values


cdef class ObjectWriter:
    """Writes some of a row's values as a JSON object. One thread at a time uses one."""

    cdef list prefixes, decoders
    cdef Py_ssize_t count, width
    cdef int* forms
    cdef Py_ssize_t* indexes
    cdef Text* texts
    cdef bint nullable
    cdef byte* buffer
    cdef Py_ssize_t used, capacity

    def __cinit__(self, fields, Py_ssize_t width, bint nullable):
        self.prefixes, self.decoders = [], []
        self.count, self.width, self.nullable = len(fields), width, nullable
        self.forms = <int*>PyMem_Calloc(self.count + 1, sizeof(int))
        self.indexes = <Py_ssize_t*>PyMem_Calloc(self.count + 1, sizeof(Py_ssize_t))
        self.texts = <Text*>PyMem_Calloc(width + 1, sizeof(Text))
        if not (self.forms and self.indexes and self.texts):
            raise MemoryError
        for number in range(self.count):
            name, index, form, decoder = fields[number]
            if not 0 <= index < width:
                raise ValueError("a field lies outside the row")
            self.prefixes.append(b"%b%b:" % (b"," if number else b"", name))
            self.decoders.append(decoder)
            self.indexes[number], self.forms[number] = index, form

    def __dealloc__(self):
        PyMem_Free(self.forms)
        PyMem_Free(self.indexes)
        PyMem_Free(self.texts)
        PyMem_Free(self.buffer)

    def write(self, values):
        cdef tuple held = tuple(values)  # keeps the values alive, whatever a decoder does
        cdef Py_ssize_t index
        if len(held) != self.width:
            return None
        for index in range(self.width):
            value = held[index]
            if value is None:
                self.texts[index].size = IS_NULL
            elif type(value) is bytes:
                self.texts[index] = Text(<bytes>value, len(<bytes>value))
            else:
                return None
        return self.write_texts(self.texts)

    cdef bytes write_texts(self, Text* texts):
        cdef Py_ssize_t number
        cdef Text text
        self.used = 0
        try:
            self.add(b"{", 1)
            for number in range(self.count):
                text = texts[self.indexes[number]]
                if text.size == IS_UNSENT or (text.size == IS_NULL and not self.nullable):
                    return None
                self.add_bytes(self.prefixes[number])
                if text.size == IS_NULL:
                    self.add(b"null", 4)
                elif not self.add_ordinary(self.forms[number], text):
                    self.add_bytes(self.decoders[number](as_bytes(text.start, text.size)))
            self.add(b"}", 1)
            return as_bytes(self.buffer, self.used)
        except Exception:  # the plain code meets it again, if it needs that value
            return None
        finally:
            if self.capacity > KEPT_BYTES:
                PyMem_Free(self.buffer)
                self.buffer, self.capacity = NULL, 0

    cdef bint add_ordinary(self, int form, Text text) except -1:
        """False, having added nothing, if the value is for the plain decoder."""
        if form == AS_IS or (form == FLOAT and text.size and is_digit(text.start[text.size - 1])):
            self.add(text.start, text.size)
        elif form == QUOTED:
            self.add(b'"', 1)
            self.add(text.start, text.size)
            self.add(b'"', 1)
        elif form == BOOLEAN:
            self.add_bytes(b"true" if text.size == 1 and text.start[0] == c't' else b"false")
        elif form == STRING:
            return self.add_string(text)
        elif form == MOMENT and text.size >= 10 and text.start[4] == c'-' and is_digit(text.start[text.size - 1]):
            self.add_moment(text)
        elif form == JSONB:
            return self.add_jsonb(text)
        else:
            return False
        return True

    cdef bint add_jsonb(self, Text text) except -1:
        self.reserve(text.size)
        cdef Copying json = Copying(text.start, text.start + text.size, self.buffer + self.used)
        if not copy_json(&json, 0) or json.at != json.end:
            return False
        self.used = json.out - self.buffer
        return True

    cdef bint add_string(self, Text text) except -1:
        cdef Py_ssize_t began = self.used, copied = 0, at = 0, size
        cdef byte c
        self.add(b'"', 1)
        while at < text.size:
            c, size = text.start[at], 1
            if IS_PLAIN[c]:
                size = count_plain(text.start + at) if text.size - at >= 8 else 1
            elif c >= 0x80:
                size = character_size(text.start + at, text.size - at)
                if size == 0:
                    self.used = began
                    return False
            else:
                self.add(text.start + copied, at - copied)
                self.add_escape(c)
                copied = at + 1
            at += size
        self.add(text.start + copied, at - copied)
        self.add(b'"', 1)
        return True

    cdef int add_escape(self, byte c) except -1:
        cdef char[6] escape = [c'\\', c'u', c'0', c'0', HEX[c >> 4], HEX[c & 15]]
        if c >= 0x20:
            escape[1] = c
        elif c'\b' <= c <= c'\r':
            escape[1] = (<const char*>b"btnufr")[c - c'\b']
        return self.add(<byte*>escape, 6 if escape[1] == c'u' else 2)

    cdef int add_moment(self, Text text) except -1:
        cdef const byte* last = text.start + text.size - 3
        cdef bint utc = last[0] == c'+' and last[1] == c'0' and last[2] == c'0'
        cdef Py_ssize_t began = self.used, at
        self.add(b'"', 1)
        self.add(text.start, text.size - 3 if utc else text.size)
        for at in range(began, self.used):
            if self.buffer[at] == c' ':
                self.buffer[at] = c'T'
        return self.add_bytes(b'Z"' if utc else b'"')

    cdef inline int add_bytes(self, bytes data) except -1:
        return self.add(data, len(data))

    cdef inline int add(self, const byte* data, Py_ssize_t size) except -1:
        self.reserve(size)
        memcpy(self.buffer + self.used, data, size)
        self.used += size
        return 0

    cdef inline int reserve(self, Py_ssize_t size) except -1:
        cdef byte* grown
        cdef Py_ssize_t needed = self.used + size
        if needed > self.capacity:
            grown = <byte*>PyMem_Realloc(self.buffer, needed + needed // 2 + 256)
            if grown == NULL:
                raise MemoryError
            self.buffer, self.capacity = grown, needed + needed // 2 + 256
        return 0


cdef class ChangeDecoder:
    """From a frame of pgoutput, or a line of COPY, to the parts of an event. Both writers take the sent columns."""

    cdef ObjectWriter row, key

    def __cinit__(self, ObjectWriter row not None, ObjectWriter key not None):
        if row.width != key.width or row is key:
            raise ValueError("the writers must be two, for one row")
        self.row, self.key = row, key

    def take_changes(self, frames, unknown_labels):
        """Takes the ordinary changes of one table that a deque starts with, up to one that adds to `unknown_labels`."""
        cdef list events = []
        cdef bytes first = frames[0], frame
        if len(first) <= TUPLE_AT:
            return events
        for frame in frames:
            if len(frame) <= TUPLE_AT or memcmp(<char*>frame + TABLE_AT, <char*>first + TABLE_AT, 4):
                break
            event = self.decode(frame)
            if event is None or unknown_labels:
                break
            events.append(event)
        take = frames.popleft
        for _ in range(len(events)):
            take()
        return events

    cpdef tuple decode(self, bytes frame):
        """The op, key, before, after and LSN."""
        cdef Py_ssize_t size = len(frame), at = TUPLE_AT
        cdef const byte* data = frame
        cdef Text* old = self.key.texts
        cdef Text* new = self.row.texts
        if size <= at or data[0] != c'w':
            return None
        cdef byte kind = data[25], marker = data[at]
        cdef bint has_old = marker != c'N', has_new = kind != c'D'
        if not (kind == c'U' or kind == (c'D' if has_old else c'I')):
            return None
        if has_old:
            at = self.read_tuple(data, size, at + 1, old)
        if has_new and at >= 0:
            at = self.read_tuple(data, size, at + 1, new)
        if at != size:
            return None

        key = self.key.write_texts(new if has_new else old)
        if key is None or (has_old and has_new and key != self.key.write_texts(old)):
            return None
        after = self.row.write_texts(new) if has_new else b"null"
        before = self.row.write_texts(old) if marker == c'O' else b"null" if has_new else key
        if after is None or before is None:
            return None
        op = b"c" if kind == c'I' else b"u" if has_new else b"d"
        return op, key, before, after, <uint64_t>read32(data + 1) << 32 | read32(data + 5)

    def add_lines(self, list lines not None, dict chunk not None, split):
        """Adds each line's key and row. `split` gives those of a line that is not ordinary."""
        cdef Text* texts = self.row.texts
        cdef bytes line, room
        for line in lines:
            key = row = room = None
            if len(line) and memchr(<char*>line, c'\\', len(line)):
                room = PyBytes_FromStringAndSize(NULL, len(line))
            if self.read_line(line, len(line), texts, NULL if room is None else <byte*>PyBytes_AS_STRING(room)):
                key, row = self.key.write_texts(texts), self.row.write_texts(texts)
            if key is None or row is None:
                key, row = split(line)
            chunk[key] = row

    cdef bint read_line(self, const byte* data, Py_ssize_t size, Text* texts, byte* room) noexcept:
        """`room` is as large as the line, for values without their escapes. It is NULL if there is no backslash."""
        cdef Py_ssize_t index, at = 0, length
        cdef const byte* stop
        for index in range(self.row.width):
            if at >= size:
                return False
            stop = <const byte*>memchr(data + at, c'\t', size - 1 - at)
            length = size - 1 - at if stop == NULL else stop - data - at
            texts[index] = Text(data + at, length)
            if room and length == 2 and data[at] == c'\\' and data[at + 1] == c'N':
                texts[index].size = IS_NULL
            elif room and memchr(data + at, c'\\', length):
                texts[index] = unescape_copy(texts[index], room + at)
            at += length + 1
        return at == size

    cdef Py_ssize_t read_tuple(self, const byte* data, Py_ssize_t size, Py_ssize_t at, Text* texts) noexcept:
        cdef Py_ssize_t index
        if size - at < 2 or data[at] << 8 | data[at + 1] != self.row.width:
            return -1
        at += 2
        for index in range(self.row.width):
            at = read_value(data, size, at, texts + index)
            if at < 0:
                break
        return at
