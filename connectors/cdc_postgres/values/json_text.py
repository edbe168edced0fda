"""json and jsonb. A value that common parsers would refuse goes whole, as a string of Postgres's text."""

import json
import re
from itertools import accumulate

import msgspec

MAX_DEPTH = 200
MAX_DIGITS = 1000  # Jackson's limit, and so that of Elasticsearch and Flink
ALWAYS_NESTED_BYTES = 2 * MAX_DEPTH  # no jsonb this short can pass either limit

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"', re.DOTALL)
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_RUN = b"0" * (MAX_DIGITS // 3)  # a number has up to three runs of digits


def from_jsonb(text: bytes) -> bytes:
    if _is_past_limits(text):
        return _as_string(text)
    text.decode()  # raises where a SQL_ASCII database holds something other than UTF-8
    return msgspec.json.format(text, indent=-1)


def from_jsonb_key(text: bytes) -> bytes:
    """A long string is wrapped too, or it could meet the value whose text it spells."""
    return _as_string(text) if is_wrapped_key(text) else from_jsonb(text)


def is_wrapped_key(value: bytes) -> bool:
    return value.startswith(b'"') and len(value) > ALWAYS_NESTED_BYTES


def from_json(text: bytes) -> bytes:
    """Unlike jsonb, this is stored as it was typed. Of repeated keys the last is kept, as Postgres does."""
    if _is_past_limits(text):
        return _as_string(text)
    try:
        return msgspec.json.encode(json.loads(text.decode(), parse_int=msgspec.Raw, parse_float=msgspec.Raw))
    except UnicodeEncodeError:  # half of a surrogate pair, which strict parsers refuse
        return _as_string(text)


def _as_string(text: bytes) -> bytes:
    return msgspec.json.encode(text.decode())


def _is_past_limits(text: bytes) -> bool:
    return len(text) > ALWAYS_NESTED_BYTES and (_is_too_deep(text) or _has_too_long_a_number(text))


def _is_too_deep(text: bytes) -> bool:
    if text.count(b"[") + text.count(b"{") <= MAX_DEPTH:
        return False
    brackets = re.findall(rb"[][{}]", _STRING.sub(b"", text))
    return max(accumulate(1 if bracket in b"[{" else -1 for bracket in brackets), default=0) > MAX_DEPTH


def _has_too_long_a_number(text: bytes) -> bool:
    if _LONG_RUN not in text.translate(_DIGITS_AS_ZERO):
        return False
    numbers = re.findall(rb"\d+", _STRING.sub(b"", text).translate(None, b".eE+-"))
    return any(len(digits) > MAX_DIGITS for digits in numbers)
