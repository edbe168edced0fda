"""Postgres's text for a value as JSON, and back. Changes from the WAL and rows from SELECT share these decoders.

Nothing passes through a float or a datetime, so nothing is rounded.
"""

import base64
import dataclasses
import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import accumulate
from typing import NamedTuple

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from cdc import Column, Kind, Type
from cdc.rows import NULL, decode_row

Decoder = Callable[[bytes], bytes]

# Money is stored as a count of the currency's smallest unit, and `lc_monetary` says how small that is. Our sessions
# pin it to C, so their text always has two decimals. The point is moved here, in both directions.
PINNED_SCALE = 2

# JSON that common parsers would refuse goes whole, as a string of Postgres's text.
MAX_JSON_DEPTH = 200
MAX_JSON_DIGITS = 1000  # Jackson's limit, and so that of Elasticsearch and Flink
_SHORT_JSON_BYTES = 2 * MAX_JSON_DEPTH  # no jsonb this short can pass either limit

_VECTORS = ("vector_out", "halfvec_out")
_BOOLEAN = Type("boolean", "boolean")

_NUMBER = re.compile(r"\d*\.?\d+")
_ARRAY_STRING = rb'"((?:[^"\\]++|\\.)*+)"'
_FIELD_STRING = rb'"((?:[^"\\]++|""|\\.)*+)"'
_STRING = re.compile(_ARRAY_STRING, re.DOTALL)  # JSON quotes as an array does
_FIELD = re.compile(rb"(?:%b|([^,]*+))," % _FIELD_STRING, re.DOTALL)
_RANGE = re.compile(rb'[\[(](?:%b|[^\])"])*+[\])]' % _FIELD_STRING, re.DOTALL)
_PAIR = re.compile(rb"%b=>(?:%b|NULL)" % (_ARRAY_STRING, _ARRAY_STRING), re.DOTALL)
_ESCAPE = re.compile(rb'["\\](.)', re.DOTALL)
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_RUN = b"0" * (MAX_JSON_DIGITS // 3)  # a number has up to three runs of digits

_to_json = msgspec.json.encode
_decode_list = msgspec.json.Decoder(list[Raw]).decode
_decode_pairs = msgspec.json.Decoder(dict[str, str | None]).decode


class IndexOperators(NamedTuple):
    """The operators of a type's index, as SQL. An extension's are in its own schema, and hstore's have other names."""

    equal: str = "="
    at_least: str = ">="
    greater: str = ">"


BUILT_IN_OPERATORS = IndexOperators()


class EnumLabel(NamedTuple):
    """A row of pg_enum. Renaming the label changes its `xmin`, even if it is renamed back."""

    enum: int
    text: str
    oid: int
    xmin: int


@dataclass(frozen=True)
class PgType:
    """What the catalog says of a type: enough to take its text apart. A domain is described as its base type."""

    name: str  # as a cast spells it, with no length
    output: str  # the function that prints it, which tells the form of its text
    delimiter: bytes = b","  # between such values in an array
    element: "PgType | None" = None  # of an array, range or multirange
    fields: tuple[tuple[str, "PgType"], ...] = ()
    underlying: str = ""  # with its size, for a domain or a record's field
    fingerprint: str = ""  # changes with any label or field, at any depth, even if it was changed back
    operators: IndexOperators = BUILT_IN_OPERATORS
    money_scale: int = PINNED_SCALE  # the decimals of money, and of an array of it
    labels: tuple[str, ...] = ()  # of an enum, in order
    entries: tuple[EnumLabel, ...] = ()  # the labels of each enum within it, at any depth
    structure: str = ""  # like `fingerprint`, but for labels
    decoder: Decoder | None = None  # of an enum, in place of the usual one

    @property
    def parts(self) -> list["PgType"]:
        return [self.element] if self.element else [field for _, field in self.fields]


def codec(pg_type: PgType, in_key: bool = False) -> tuple[Type, Decoder]:
    """A type as the schema shows it, and its decoder. In a key, a value whose JSON could be another's goes as text."""
    of, decoder = _codec(pg_type, in_key)
    return replace(of, underlying=pg_type.underlying), decoder


def _codec(pg_type: PgType, in_key: bool) -> tuple[Type, Decoder]:
    name, output = pg_type.name, pg_type.output
    if pg_type.decoder:
        return Type("label", name), pg_type.decoder
    if in_key and output == "jsonb_out":
        return Type("json", name), _jsonb_key
    if output == "cash_out" and pg_type.money_scale != PINNED_SCALE:  # to a consumer, `money` means two decimals
        return Type("decimal", f"numeric(19,{pg_type.money_scale})"), _money(pg_type.money_scale)
    if output in _SCALARS:
        kind, decoder = _SCALARS[output]
        return Type(kind, name), decoder
    if output in _VECTORS:
        return Type("array", name, Type("float", "real")), bytes
    if output == "hstore_out":
        return Type("json", name), _hstore
    parts = [codec(part, in_key) for part in pg_type.parts]
    # A key's array with bounds of its own is a string, which no store would take where it expects objects.
    ambiguous = {"json", "array", "record"} if output == "array_out" else {"json"}
    if in_key and any(part.kind in ambiguous for part, _ in parts):
        return Type("label", name), _string
    if output == "record_out":
        names = [field for field, _ in pg_type.fields]
        fields = tuple(Column(field, part) for field, (part, _) in zip(names, parts, strict=True))
        return Type("record", name, fields=fields), _record(names, [decoder for _, decoder in parts])
    if pg_type.element is None:
        return Type("label", name), _string
    [(element, decoder)] = parts
    if output == "array_out":
        return Type("array", name, element), _array(decoder, pg_type.element.delimiter, in_key)
    if output == "multirange_out":
        return Type("array", name, element), _multirange(decoder)
    bounds = [("lower", element), ("upper", element), ("lower_inc", _BOOLEAN), ("upper_inc", _BOOLEAN)]
    fields = tuple(Column(*field) for field in [*bounds, ("empty", _BOOLEAN)])
    return Type("record", name, fields=fields), _range(decoder)


def noting_labels(pg_type: PgType, known: Collection[EnumLabel], unknown: set[tuple[int, str]]) -> PgType:
    """The same type, whose decoders add to `unknown` each enum and label that they meet and that is not `known`."""
    if not pg_type.entries:
        return pg_type
    if pg_type.labels:
        return dataclasses.replace(pg_type, decoder=_LabelDecoder(pg_type.entries[0].enum, known, unknown).__getitem__)
    element = pg_type.element and noting_labels(pg_type.element, known, unknown)
    fields = tuple((name, noting_labels(each, known, unknown)) for name, each in pg_type.fields)
    return dataclasses.replace(pg_type, element=element, fields=fields)


class _LabelDecoder(dict[bytes, bytes]):
    """The JSON of each known label of one enum. As a dictionary, it costs the compiled decoder no call of Python."""

    def __init__(self, enum: int, known: Collection[EnumLabel], unknown: set[tuple[int, str]]) -> None:
        super().__init__((each.text.encode(), _to_json(each.text)) for each in known if each.enum == enum)
        self._enum = enum
        self._unknown = unknown

    def __missing__(self, text: bytes) -> bytes:
        self._unknown.add((self._enum, text.decode()))
        return _string(text)


def object_template(names: Iterable[str]) -> bytes:
    """A JSON object with a `%b` for each value."""
    return b"{%b}" % b",".join(msgspec.json.encode(name).replace(b"%", b"%%") + b":%b" for name in names)


def _string(text: bytes) -> bytes:
    return _to_json(text.decode())


def _quoted(text: bytes) -> bytes:
    return b'"%b"' % text


def _boolean(text: bytes) -> bytes:
    return b"true" if text == b"t" else b"false"


def _float(text: bytes) -> bytes:
    return text if text[-1:].isdigit() else _quoted(text)


def _bytea(text: bytes) -> bytes:
    return _quoted(base64.b64encode(base64.b16decode(text[2:], casefold=True)))


def _timestamp(text: bytes) -> bytes:
    """A date or a timestamp. ISO 8601 counts 1 BC as year 0."""
    if text.endswith(b" BC"):
        year, _, rest = text[:-3].partition(b"-")
        text = b"%+05d-%b" % (1 - int(year), rest)
    elif text[:5].isdigit():
        text = b"+" + text
    if text.endswith(b"+00"):
        text = text[:-3] + b"Z"
    return _quoted(text.replace(b" ", b"T"))


def _money(scale: int) -> Decoder:
    """Makes the decoder of a currency with this many decimals."""
    return lambda text: _quoted(_shifted(text.translate(None, b"$,.").decode(), -scale).encode())


def _shifted(number: str, places: int) -> str:
    return format(Decimal(f"{number}E{places}"), "f")  # arithmetic would round, by a context that a transform may set


def _jsonb(text: bytes) -> bytes:
    if _is_past_limits(text):
        return _string(text)
    text.decode()  # raises where a SQL_ASCII database holds something other than UTF-8
    return msgspec.json.format(text, indent=-1)


def _jsonb_key(text: bytes) -> bytes:
    """A long string is wrapped too, or it could meet the value whose text it spells."""
    return _string(text) if _is_wrapped_key(text) else _jsonb(text)


def _is_wrapped_key(value: bytes) -> bool:
    return value.startswith(b'"') and len(value) > _SHORT_JSON_BYTES


def _json(text: bytes) -> bytes:
    """Unlike jsonb, this is stored as it was typed. Of repeated keys the last is kept, as Postgres does."""
    if _is_past_limits(text):
        return _string(text)
    try:
        return msgspec.json.encode(json.loads(text.decode(), parse_int=msgspec.Raw, parse_float=msgspec.Raw))
    except UnicodeEncodeError:  # half of a surrogate pair, which strict parsers refuse
        return _string(text)


def _is_past_limits(text: bytes) -> bool:
    return len(text) > _SHORT_JSON_BYTES and (_is_too_deep(text) or _has_too_long_a_number(text))


def _is_too_deep(text: bytes) -> bool:
    if text.count(b"[") + text.count(b"{") <= MAX_JSON_DEPTH:
        return False
    brackets = re.findall(rb"[][{}]", _STRING.sub(b"", text))
    return max(accumulate(1 if bracket in b"[{" else -1 for bracket in brackets), default=0) > MAX_JSON_DEPTH


def _has_too_long_a_number(text: bytes) -> bool:
    if _LONG_RUN not in text.translate(_DIGITS_AS_ZERO):
        return False
    numbers = re.findall(rb"\d+", _STRING.sub(b"", text).translate(None, b".eE+-"))
    return any(len(digits) > MAX_JSON_DIGITS for digits in numbers)


# By output function. Any other type is a label in Postgres's own text.
_SCALARS: dict[str, tuple[Kind, Decoder]] = {
    "boolout": ("boolean", _boolean),
    "int2out": ("integer", bytes),
    "int4out": ("integer", bytes),
    "int8out": ("integer", bytes),
    "oidout": ("integer", bytes),
    "float4out": ("float", _float),
    "float8out": ("float", _float),
    "numeric_out": ("decimal", _quoted),
    "cash_out": ("decimal", _money(PINNED_SCALE)),
    "textout": ("text", _string),
    "varcharout": ("text", _string),
    "bpcharout": ("text", _string),
    "citextout": ("text", _string),
    "byteaout": ("binary", _bytea),
    "date_out": ("date", _timestamp),
    "timestamp_out": ("timestamp", _timestamp),
    "timestamptz_out": ("timestamptz", _timestamp),
    "time_out": ("time", _quoted),
    "timetz_out": ("time", _quoted),
    "interval_out": ("interval", _quoted),
    "json_out": ("json", _json),
    "jsonb_out": ("json", _jsonb),
}

# What the compiled decoder can do by itself, by the names of its forms.
COMPILED_FORMS: dict[Decoder, str] = {
    bytes: "AS_IS",
    _quoted: "QUOTED",
    _boolean: "BOOLEAN",
    _float: "FLOAT",
    _string: "STRING",
    _timestamp: "MOMENT",
    _jsonb: "JSONB",
}


def _array(element: Decoder, delimiter: bytes, keep_bounds: bool) -> Decoder:
    token = re.compile(rb'%b|([^{}"%b]++)|(.)' % (_ARRAY_STRING, re.escape(delimiter)), re.DOTALL)
    punctuation = {b"{": b"[", b"}": b"]", delimiter: b","}

    def translate(match: re.Match[bytes]) -> bytes:
        quoted, bare, mark = match.groups()
        if mark:
            return punctuation[mark]
        return NULL if bare == b"NULL" else element(bare or _unescape(quoted))

    def decode(text: bytes) -> bytes:
        if text.startswith(b"["):  # it does not count from 1: [0:1]={a,b}
            if keep_bounds:
                return _string(text)
            text = text.partition(b"=")[2]
        return token.sub(translate, text)

    return decode


def _record(names: Sequence[str], decoders: Sequence[Decoder]) -> Decoder:
    template = object_template(names)

    def decode(text: bytes) -> bytes:
        fields = _fields(text) if names or text != b"()" else []
        try:
            pairs = zip(decoders, fields, strict=True)
            decoded = template % tuple(NULL if field is None else each(field) for each, field in pairs)
            msgspec.json.decode(decoded, type=msgspec.Raw)
        except UnicodeDecodeError:
            raise
        except (ValueError, KeyError, msgspec.DecodeError):
            return _string(text)  # the type had other fields when this was written; a refresh follows
        return decoded

    return decode


def _range(bound: Decoder) -> Decoder:
    def decode(text: bytes) -> bytes:
        if text == b"empty":
            return b'{"lower":null,"upper":null,"lower_inc":false,"upper_inc":false,"empty":true}'
        lower, upper = (NULL if field is None else bound(field) for field in _fields(text))
        lower_inc, upper_inc = (b"true" if edge in b"[]" else b"false" for edge in (text[:1], text[-1:]))
        template = b'{"lower":%b,"upper":%b,"lower_inc":%b,"upper_inc":%b,"empty":false}'
        return template % (lower, upper, lower_inc, upper_inc)

    return decode


def _multirange(one_range: Decoder) -> Decoder:
    return lambda text: b"[%b]" % b",".join(one_range(match[0]) for match in _RANGE.finditer(text))


def _hstore(text: bytes) -> bytes:
    pairs = (match.groups() for match in _PAIR.finditer(text))
    return b"{%b}" % b",".join(
        b"%b:%b" % (_string(_unescape(key)), NULL if value is None else _string(_unescape(value)))
        for key, value in pairs
    )


def _fields(text: bytes) -> list[bytes | None]:
    """Splits a record or a range into its fields. An empty, unquoted field is NULL."""
    matches = _FIELD.finditer(text[1:-1] + b",")
    return [match[2] or None if match[1] is None else _unescape(match[1]) for match in matches]


def _unescape(quoted: bytes) -> bytes:
    return _ESCAPE.sub(rb"\1", quoted)


def to_text(pg_type: PgType, value: bytes) -> str | None:
    """Turns our JSON back into Postgres's text, or None for NULL. Raises `ValueError` for a wrong type."""
    output = pg_type.output
    kind = _SCALARS[output][0] if output in _SCALARS else None
    if value == NULL:
        return None
    if (kind == "json" and not _is_wrapped_key(value)) or output in _VECTORS:
        return value.decode()
    if value.startswith(b'"'):
        text = msgspec.json.decode(value, type=str)
        if output == "cash_out":
            return pinned_text(text, pg_type.money_scale)
        if kind == "binary":
            return "\\x" + base64.b64decode(text, validate=True).hex()
        return _timestamp_text(text) if kind in ("date", "timestamp", "timestamptz") else text
    if output == "hstore_out":
        return ",".join(f"{_quote(key)}=>{_quote(item, 'NULL')}" for key, item in _decode_pairs(value).items())
    if output == "record_out":
        pairs = zip(pg_type.fields, decode_row(value).values(), strict=True)
        return "(" + ",".join(_quote(to_text(field, bytes(item))) for (_, field), item in pairs) + ")"
    if pg_type.element is None:
        return value.decode()
    if output == "array_out":
        return _array_text(pg_type.element, value)
    if output == "multirange_out":
        return "{" + ",".join(to_text(pg_type.element, bytes(item)) or "" for item in _decode_list(value)) + "}"
    return _range_text(pg_type.element, value)


def pinned_text(amounts: str, scale: int) -> str:
    """How our sessions must spell the amounts of money in this text."""
    if scale == PINNED_SCALE:
        return amounts
    return _NUMBER.sub(lambda number: _shifted(number[0], scale - PINNED_SCALE), amounts)


def _array_text(element: PgType, value: bytes) -> str:
    is_list = element.output in ("array_out", "multirange_out", "json_out", "jsonb_out", *_VECTORS)
    items = (
        _array_text(element, item) if item.startswith(b"[") and not is_list else _quote(to_text(element, item), "NULL")
        for item in map(bytes, _decode_list(value))
    )
    return "{" + element.delimiter.decode().join(items) + "}"


def _range_text(bound: PgType, value: bytes) -> str:
    lower, upper, lower_inc, upper_inc, empty = map(bytes, decode_row(value).values())
    if empty == b"true":
        return "empty"
    bounds = f"{_quote(to_text(bound, lower))},{_quote(to_text(bound, upper))}"
    return ("[" if lower_inc == b"true" else "(") + bounds + ("]" if upper_inc == b"true" else ")")


def _timestamp_text(text: str) -> str:
    if not (match := re.fullmatch(r"([+-]?\d+)(-.*)", text)):
        return text  # infinity
    year, rest = int(match[1]), match[2].replace("T", " ")
    return f"{year:04}{rest}" if year > 0 else f"{1 - year:04}{rest} BC"


def _quote(text: str | None, null: str = "") -> str:
    return null if text is None else '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
