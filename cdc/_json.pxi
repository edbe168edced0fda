# Reads compact JSON. Each function accepts only what msgspec accepts, and may decline more, such as white space.
# No byte is read but through `peek`, `take_bytes` and `skip_string`, which check the bounds.

from libc.string cimport memcmp

ctypedef unsigned char byte

cdef struct Text:
    const byte* at  # the next byte to read
    const byte* end

cdef enum:
    MAX_DEPTH = 64
    MAX_DIGITS = 18  # which fit in 64 bits
    # What `skip_string` found. Its result is 0 if there was no string.
    STRING = 1
    ESCAPED = 2
    NOT_ASCII = 4


cdef inline Text between(const byte* start, const byte* end) noexcept:
    cdef Text text
    text.at, text.end = start, end
    return text


cdef inline Text text_of(bytes data):
    """Valid while `data` is."""
    cdef const byte* start = data
    return between(start, start + len(data))


cdef inline bytes bytes_of(Text text):
    return text.at[:text.end - text.at]


cdef inline int peek(Text* text) noexcept:
    return text.at[0] if text.at < text.end else -1


cdef inline bint take(Text* text, int wanted) noexcept:
    if peek(text) != wanted:
        return False
    text.at += 1
    return True


cdef inline bint take_bytes(Text* text, bytes wanted) except -1:
    cdef Py_ssize_t size = len(wanted)
    if text.end - text.at < size or memcmp(text.at, <const byte*>wanted, size):
        return False
    text.at += size
    return True


cdef inline bint skip_digits(Text* text) noexcept:
    cdef const byte* start = text.at
    while c'0' <= peek(text) <= c'9':
        text.at += 1
    return text.at > start


cdef inline bint skip_integer(Text* text) noexcept:
    take(text, c'-')
    return take(text, c'0') or skip_digits(text)


cdef inline long long read_whole_number(Text* text) noexcept:
    """Returns -1 if there is none."""
    cdef long long number = 0
    cdef int digits = 0
    if take(text, c'0'):
        return 0
    while digits < MAX_DIGITS and c'0' <= peek(text) <= c'9':
        number, digits = number * 10 + peek(text) - c'0', digits + 1
        text.at += 1
    return number if digits else -1


cdef bint skip_number(Text* text) noexcept:
    if not skip_integer(text) or (take(text, c'.') and not skip_digits(text)):
        return False
    if not (take(text, c'e') or take(text, c'E')):
        return True
    if not take(text, c'+'):
        take(text, c'-')
    return skip_digits(text)


cdef bint skip_escape(Text* text) noexcept:
    """What follows a backslash. It declines all from \\uD000 to \\uDFFF, where the surrogates lie."""
    cdef int count
    if take(text, c'u'):
        if peek(text) in (c'd', c'D'):
            return False
        for count in range(4):
            if not (c'0' <= peek(text) <= c'9' or c'a' <= peek(text) | 32 <= c'f'):
                return False
            text.at += 1
    elif peek(text) in (c'"', c'\\', c'/', c'b', c'f', c'n', c'r', c't'):
        text.at += 1
    else:
        return False
    return True


cdef int skip_string(Text* text) noexcept:
    cdef int found = STRING
    cdef const byte* at
    if not take(text, c'"'):
        return 0
    while True:
        at = text.at
        while at < text.end and 0x20 <= at[0] < 0x80 and at[0] != c'"' and at[0] != c'\\':
            at += 1
        text.at = at
        if take(text, c'"'):
            return found
        if peek(text) >= 0x80:
            text.at += 1
            found |= NOT_ASCII
        elif take(text, c'\\') and skip_escape(text):
            found |= ESCAPED
        else:
            return 0


cdef bint skip_value(Text* text, int depth=0) except -1:
    cdef int first = peek(text), last
    if first == c'"':
        return skip_string(text) != 0
    if first == c'-' or c'0' <= first <= c'9':
        return skip_number(text)
    if first != c'{' and first != c'[':
        return take_bytes(text, b"null") or take_bytes(text, b"true") or take_bytes(text, b"false")
    text.at += 1
    last = c'}' if first == c'{' else c']'
    if take(text, last):
        return True
    while depth < MAX_DEPTH:
        if (first == c'{' and not (skip_string(text) and take(text, c':'))) or not skip_value(text, depth + 1):
            return False
        if not take(text, c','):
            return take(text, last)
    return False


cdef bint read_key_part(Text* key, bytes prefix, Text* part) except -1:
    """One column of a key, if it is an integer, or a string of ASCII with no escape. `part` lacks the quotes."""
    if not take_bytes(key, prefix):
        return False
    cdef const byte* start = key.at
    cdef bint is_quoted = peek(key) == c'"'
    if not (skip_string(key) == STRING if is_quoted else skip_integer(key)):
        return False
    part[0] = between(start + is_quoted, key.at - is_quoted)
    return True


cdef inline bint is_closed(Text* text) noexcept:
    """Whether all that is left is the end of an object."""
    return take(text, c'}') and text.at == text.end
