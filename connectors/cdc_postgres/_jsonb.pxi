# Part of _decoder.pyx. Checks jsonb as Postgres prints it, and copies it without its spaces, in one pass.
# Each function returns False for any other spelling, and writes no further into its output than it has read.

from libc.stdint cimport uint64_t
from libc.string cimport memcmp, memcpy

cdef extern from *:
    int lowest_bit "__builtin_ctzll"(unsigned long long) nogil

cdef enum:
    JSON_DEPTH = 200  # at and under these two, no jsonb is past the limits of values.py
    JSON_DIGITS = 300

cdef struct Copying:
    const byte* at
    const byte* end
    byte* out

cdef bint[256] IS_PLAIN = [0x20 <= code < 0x80 and code not in b'"\\' for code in range(256)]


cdef inline bint is_digit(byte c) noexcept:
    return c'0' <= c <= c'9'


cdef inline Py_ssize_t count_plain(const byte* at) noexcept:
    """How many of the next eight bytes are plain, before the first that is not."""
    cdef uint64_t ones = 0x0101010101010101ULL, word = 0, marks
    cdef int index
    for index in range(8):
        word |= <uint64_t>at[index] << 8 * index
    # The top bit marks a byte past ASCII, a control character, a quote or a backslash. Marks after the first may err.
    marks = word | (word - ones * 0x20) | ((word ^ ones * c'"') - ones) | ((word ^ ones * c'\\') - ones)
    marks &= ones * 0x80
    return lowest_bit(marks) >> 3 if marks else 8


cdef inline Py_ssize_t character_size(const byte* at, Py_ssize_t left) noexcept:
    """Of the UTF-8 character that starts with a byte past ASCII, or 0 if it is malformed."""
    cdef byte first = at[0], lowest = 0x80, highest = 0xBF
    cdef Py_ssize_t size = 2 if first < 0xE0 else 3 if first < 0xF0 else 4, index
    if first < 0xC2 or first > 0xF4 or size > left:
        return 0
    if first == 0xE0 or first == 0xF0:  # else it has a shorter form
        lowest = 0xA0 if first == 0xE0 else 0x90
    elif first == 0xED or first == 0xF4:  # else it is a surrogate, or past the last character
        highest = 0x9F if first == 0xED else 0x8F
    if not lowest <= at[1] <= highest:
        return 0
    for index in range(2, size):
        if at[index] & 0xC0 != 0x80:
            return 0
    return size


cdef inline bint copy_word(Copying* json, const char* word, Py_ssize_t size) noexcept:
    if json.end - json.at < size or memcmp(json.at, word, size):
        return False
    memcpy(json.out, word, size)
    json.at += size
    json.out += size
    return True


cdef inline bint copy_separator(Copying* json, const char* mark) noexcept:
    if json.end - json.at < 2 or json.at[1] != c' ' or not copy_word(json, mark, 1):
        return False
    json.at += 1
    return True


cdef inline bint copy_digits(Copying* json) noexcept:
    cdef Py_ssize_t count = 0
    while json.at + count < json.end and is_digit(json.at[count]):
        json.out[count] = json.at[count]
        count += 1
    json.at += count
    json.out += count
    return 0 < count <= JSON_DIGITS


cdef inline Py_ssize_t escape_size(const byte* at, Py_ssize_t left) noexcept:
    if left >= 6 and memcmp(at, b"\\u00", 4) == 0:
        return 6 if at[4] in b"01" and at[5] in b"0123456789abcdef" else 0
    return 2 if left >= 2 and at[1] in b'"\\bfnrt' else 0


cdef inline bint copy_string(Copying* json) noexcept:
    if not copy_word(json, b'"', 1):
        return False
    cdef const byte* at = json.at
    cdef const byte* end = json.end
    cdef byte* out = json.out
    cdef Py_ssize_t size
    while at < end:
        if end - at >= 8:
            memcpy(out, at, 8)
            size = count_plain(at)
            at += size
            out += size
            if size == 8:
                continue
        if IS_PLAIN[at[0]]:
            out[0], size = at[0], 1
        elif at[0] == c'"':
            break
        else:
            size = escape_size(at, end - at) if at[0] == c'\\' else character_size(at, end - at)
            if size == 0:
                break
            memcpy(out, at, size)
        at += size
        out += size
    json.at, json.out = at, out
    return copy_word(json, b'"', 1)


cdef bint copy_members(Copying* json, int depth, const char* closing) noexcept:
    if depth > JSON_DEPTH:
        return False
    if copy_word(json, closing, 1):
        return True
    while closing[0] == c']' or (copy_string(json) and copy_separator(json, b":")):
        if not copy_json(json, depth):
            return False
        if not copy_separator(json, b","):
            return copy_word(json, closing, 1)
    return False


cdef bint copy_json(Copying* json, int depth) noexcept:
    if json.at < json.end and json.at[0] == c'"':
        return copy_string(json)
    if copy_word(json, b"{", 1):
        return copy_members(json, depth + 1, b"}")
    if copy_word(json, b"[", 1):
        return copy_members(json, depth + 1, b"]")
    if copy_word(json, b"true", 4) or copy_word(json, b"false", 5) or copy_word(json, b"null", 4):
        return True
    copy_word(json, b"-", 1)
    return (copy_word(json, b"0", 1) or copy_digits(json)) and (not copy_word(json, b".", 1) or copy_digits(json))
