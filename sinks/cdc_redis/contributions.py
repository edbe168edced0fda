"""What a row contributes to a view: its key, member, score, amounts or fields, and the bookkeeping entry for them."""

import decimal
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from datetime import date
from decimal import Decimal
from functools import cached_property
from itertools import chain
from typing import Any, Literal, TypeVar, cast

import msgspec

from cdc import Change, Schema
from cdc.compiled import compiled_module
from cdc.rows import RowTexts, decode_row, escape, joined_key, key_parts, text_of

T = TypeVar("T")
Argument = bytes | str | int  # of a script
Form = Literal["hash", "json", "set", "sorted_set", "aggregate", "invalidate"]
Texts = Mapping[str, str | None]

BOOKKEEPING_PREFIX = "_cdc:"
NUMBER = r"-?(?:\d+(?:\.\d+)?(?:[eE][+-]?\d{1,9})?|Infinity)|NaN"

_NUMBER = re.compile(NUMBER, re.ASCII)
_TIMESTAMP = re.compile(
    r"([+-]?\d{4,9})-(\d\d)-(\d\d)(?:[T ](\d\d):(\d\d):(\d\d(?:\.\d+)?)(?:Z|([+-])(\d\d)(?::?(\d\d))?)?)?", re.ASCII
)
_EXACT = decimal.Context(decimal.MAX_PREC, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX, traps=[])
_MAX_DIGITS, _MAX_DECIMALS = 131_072, 16_383  # as in Postgres's numeric
_DAYS_IN_400_YEARS = 146_097
_NEVER_MS = 2**53  # about the year 287,000, past which Lua would round a time
_MAX_PLAIN_VALUES = 1000  # Lua passes about 8,000 arguments at most
_PIECE = re.compile(r"""(?P<literal>[^{}]+|\{\{|\}\})|\{(?:"(?P<quoted>(?:[^"]|"")+)"|(?P<bare>[^{}]*))\}|[{}]""")
_ESCAPED = re.compile(r"\\(.)", re.DOTALL)

_to_json, _to_msgpack = msgspec.json.Encoder().encode, msgspec.msgpack.Encoder().encode
_compiled = compiled_module("cdc_redis._packer")


class _UnusableRow(Exception):
    """Why a row cannot be stored."""


UNUSABLE = (_UnusableRow, UnicodeError, msgspec.DecodeError, RecursionError)


class Contribution(msgspec.Struct, gc=False):
    """What one row puts into the users' keys."""

    key: str
    member: str | None = None
    score: float | None = None
    amounts: dict[str, str] | None = None
    fields: dict[str, str] | None = None
    document: bytes | None = None
    deadline: int | None = None  # the row's `expires_at`, in milliseconds since 1970


class RowEntry(msgspec.Struct, omit_defaults=True, gc=False):
    """A row's version, and enough to retract its contribution without the old row. A tombstone has no `form`."""

    version: str = msgspec.field(name="v")
    generation: str = msgspec.field(name="g")
    form: str | None = msgspec.field(default=None, name="as")
    key: str | None = None
    member: str | None = None
    score: str | None = None
    amounts: dict[str, str] | None = None
    expires: str | None = None  # set by the script, on the server's clock
    deadline: str | None = None
    unique: bool = False  # other rows can make this key too, so scripts/owners.lua writes it


class ContributionBuilder:
    """Works out the contributions of a view's rows. Raises one of `UNUSABLE` for a row that cannot be stored."""

    def __init__(
        self,
        form: Form,
        key: str,
        member: str | None,
        score: str | None,
        counts: bool,
        sums: Mapping[str, str],
        expires_at: str | None,
    ) -> None:
        self._form, self._score, self._counts, self._sums, self._expires_at = form, score, counts, sums, expires_at
        self._key, self._member = KeyTemplate(key), KeyTemplate(member or "")
        self._used = {*self._key.columns, *self._member.columns, score, expires_at, *sums.values()}
        self._prepare(Schema("", (), ()))

    def packed(self, change: Change, generation: str) -> bytes:
        """One change as `apply_changes` in scripts/apply.lua takes it."""
        if change.schema is not self._schema:
            self._prepare(change.schema)
        if self._packer and (packed := self._packer.pack(change, generation)):
            return cast(bytes, packed)
        key_texts = self._key_texts(change)
        values: list[str] = []
        if made := self._of(change, key_texts):
            score = None if made.score is None else repr(made.score)
            entry = RowEntry(str(change.version), generation, self._form, made.key, made.member, score, made.amounts)
            entry.unique = self._is_unique
            if made.deadline is not None:
                entry.deadline = str(made.deadline)
            if made.fields:
                values = list(chain.from_iterable(made.fields.items()))
            elif made.document:
                values = [made.document.decode()]
        else:
            entry = RowEntry(str(change.version), generation)
        is_plain = 0 < len(values) <= _MAX_PLAIN_VALUES and not entry.unique and entry.deadline is None
        plain_key, array = entry.key if is_plain else "", _to_msgpack(values)
        if plain_key:
            array = array[1 if len(values) < 16 else 3 :]  # without its header
        return _to_msgpack((joined_key(key_texts), _to_json(entry).decode(), plain_key))[1:] + _as_string(array)

    def row_id(self, change: Change) -> str:
        return joined_key(self._key_texts(change))

    def of(self, change: Change) -> Contribution | None:
        return self._of(change, self._key_texts(change))

    def fixed_key(self, change: Change) -> str | None:
        """The key that this row makes whatever its values, if the template has only columns of the row's key."""
        return self._key.fill(dict(zip(change.schema.key, self._key_texts(change), strict=True)))

    def _prepare(self, schema: Schema) -> None:
        """Works out once what a run of rows with one schema needs."""
        self._schema = schema
        self._kinds = {column.name: column.type.kind for column in schema.usable_columns}
        self._key_kinds = [kind for _, kind in schema.key_kinds]
        self._row_texts = RowTexts(schema)
        self._stored = {column.name for column in schema.columns}
        self._is_unique = relies_on_uniqueness(self._form, self._key, schema.key)
        self._packer: Any = None
        if _compiled and self._is_ordinary(schema):
            self._packer = _compiled.RowPacker(schema, self._form, self._key, BOOKKEEPING_PREFIX)

    def _is_ordinary(self, schema: Schema) -> bool:
        """Whether each row has a key of its own for good, and neither the key's columns nor its text need decoding."""
        literals = "".join(self._key.literals)
        return (
            self._form in ("hash", "json")
            and set(self._key.columns) == set(schema.key)
            and "json" not in self._key_kinds
            and not self._expires_at
            and 2 * len(schema.columns) <= _MAX_PLAIN_VALUES
            and _to_json(literals).decode() == f'"{literals}"'
        )

    def _key_texts(self, change: Change) -> list[str]:
        if change.schema is not self._schema:
            self._prepare(change.schema)
        return key_parts(change.key, self._key_kinds)

    def _of(self, change: Change, key_texts: list[str]) -> Contribution | None:
        if change.row is None:
            return None
        form = self._form
        stored = self._row_texts(change.row) if form == "hash" else self._texts(change.row)
        texts = stored | self._texts(change.unstored) if change.unstored else stored.copy()
        # From the key itself: whatever a transform does to these columns, two rows never meet.
        texts.update(zip(self._schema.key, key_texts, strict=True))
        if (key := self._key.fill(texts)) is None:
            return None
        if key.startswith(BOOKKEEPING_PREFIX):
            raise _UnusableRow(f"Its key would start with {BOOKKEEPING_PREFIX}, which is kept for bookkeeping.")
        if form == "hash":
            made = self._hash(key, stored, texts)
        elif form == "json":
            made = Contribution(key, document=change.row)
        else:
            return self._aggregate(key, texts) if form == "aggregate" else self._membership(key, texts)
        if made and self._expires_at:
            made.deadline = _number(_deadline_of, texts, self._expires_at)
        return made

    def _texts(self, row: bytes) -> dict[str, str | None]:
        kinds, used = self._kinds, self._used
        values = decode_row(row).items()
        return {name: text_of(value, kinds.get(name, "text")) for name, value in values if name in used}

    def _hash(self, key: str, stored: Texts, texts: Texts) -> Contribution | None:
        if stored.keys() == self._stored and None not in stored.values():
            return Contribution(key, fields=cast(dict[str, str], stored))
        known, any_field = self._stored, self._schema.open
        fields = {name: text for name, text in stored.items() if text is not None and (any_field or name in known)}
        for name in self._schema.key:
            if name in stored and texts[name] == "null":
                fields.setdefault(name, "null")  # a key's only null is JSON's
        return Contribution(key, fields=fields) if fields else None  # Redis has no empty hash

    def _membership(self, key: str, texts: Texts) -> Contribution | None:
        if (member := self._member.fill(texts)) is None:
            return None
        if (column := self._score) is None:
            return Contribution(key, member)
        score = _number(_score_of, texts, column)
        return None if score is None else Contribution(key, member, score)

    def _aggregate(self, key: str, texts: Texts) -> Contribution | None:
        numbers = ((field, _number(_amount_of, texts, column)) for field, column in self._sums.items())
        amounts = {field: amount for field, amount in numbers if amount is not None}
        return Contribution(key, amounts=amounts or None) if amounts or self._counts else None


def _as_string(data: bytes) -> bytes:
    """As a string of MessagePack, with the shortest header. Redis cannot read its type for bytes."""
    size = len(data)
    if size < 32:
        return b"%c%b" % (0xA0 + size, data)
    width = 1 if size < 1 << 8 else 2 if size < 1 << 16 else 4
    return b"%c%b%b" % (0xD9 + width // 2, size.to_bytes(width), data)


def relies_on_uniqueness(form: Form | None, key: "KeyTemplate", row_key: Iterable[str]) -> bool:
    """Whether a key holds one row, and yet is not made from that row's whole key."""
    return form in ("hash", "json") and not set(row_key) <= set(key.columns)


def _number(read: Callable[[str], T], texts: Texts, column: str) -> T | None:
    if (text := texts.get(column)) is None:
        return None
    try:
        return read(text)
    except ValueError as reason:
        raise _UnusableRow(f"Its {column} {reason}.") from None


def _score_of(text: str) -> float | None:
    """A number as the nearest double, or a timestamp as seconds since 1970 in UTC. None for NaN."""
    if _NUMBER.fullmatch(text) or text in ("infinity", "-infinity"):
        return None if math.isnan(score := float(text)) else score + 0.0  # which makes -0 into 0
    if not (timestamp := _TIMESTAMP.fullmatch(text)):
        raise ValueError("is not a number, a date or a timestamp")
    return float(_seconds_of(timestamp))


def _deadline_of(text: str) -> int | None:
    """A timestamp as whole milliseconds since 1970 in UTC, from 0 up. None if it never comes."""
    if text in ("infinity", "-infinity"):
        return None if text == "infinity" else 0
    if not (timestamp := _TIMESTAMP.fullmatch(text)):
        raise ValueError("is not a date or a timestamp")
    milliseconds = max(int(_EXACT.multiply(_seconds_of(timestamp), 1000)), 0)
    return milliseconds if milliseconds < _NEVER_MS else None


def _seconds_of(timestamp: re.Match[str]) -> Decimal:
    year, month, day, hour, minute, second, sign, zone_hour, zone_minute = timestamp.groups("0")
    # The calendar repeats every 400 years, and `date` knows only the years 1 to 9999.
    cycles, year_in_cycle = divmod(int(year) - 2000, 400)
    try:
        days = (date(2000 + year_in_cycle, int(month), int(day)) - date(1970, 1, 1)).days + cycles * _DAYS_IN_400_YEARS
    except ValueError:
        raise ValueError("is not a day of the calendar") from None
    zone = (int(zone_hour) * 60 + int(zone_minute)) * (-1 if sign == "-" else 1)
    return _EXACT.add(((days * 24 + int(hour)) * 60 + int(minute) - zone) * 60, Decimal(second))


def _amount_of(text: str) -> str:
    """A number with no exponent and with all its decimals, or NaN, Infinity or -Infinity."""
    if not _NUMBER.fullmatch(text):
        raise ValueError("is not a number")
    amount = Decimal(text)
    exponent = amount.as_tuple().exponent
    if isinstance(exponent, int) and (amount.adjusted() >= _MAX_DIGITS or exponent < -_MAX_DECIMALS):
        raise ValueError(f"has more than {_MAX_DIGITS} digits before the point, or {_MAX_DECIMALS} after it")
    return _printed(amount)


def totals(rows: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """The sum of each field's amounts, as scripts/totals.lua works it out."""
    sums: dict[str, Decimal] = defaultdict(Decimal)
    for amounts in rows:
        for field, amount in amounts.items():
            sums[field] = _EXACT.add(sums[field], Decimal(amount))
    return {field: _printed(amount) for field, amount in sums.items()}


def _printed(amount: Decimal) -> str:
    return format(amount.copy_abs() if amount.is_zero() else amount, "f")


class KeyTemplate:
    """A template such as `product:{id}`, in which different values never give the same text."""

    def __init__(self, text: str) -> None:
        """Raises `ValueError`, with the reason, for a bad template."""
        self.literals = [""]
        self.columns: list[str] = []
        for piece in _PIECE.finditer(text):
            literal, quoted, bare = piece.groups()
            if literal:
                self.literals[-1] += literal[0] if literal in ("{{", "}}") else literal
                continue
            if quoted is None and bare is None:
                raise ValueError("a brace has no partner. Write {column}, or {{ and }} for literal braces.")
            if not quoted and not re.fullmatch(r"[^:!]+", bare):
                raise ValueError('braces must hold a column\'s name, and nothing else. Quote an odd one: {"a:b"}.')
            if self.columns and self.literals[-1][:1] in ("", "\\"):
                raise ValueError("put a separator such as ':' between two columns, or two rows could share a key.")
            self.columns.append(quoted.replace('""', '"') if quoted else bare)
            self.literals.append("")

    def fill(self, values: Mapping[str, str | None]) -> str | None:
        """Returns None if a column is NULL. In each value but the last, the separator that follows it is escaped."""
        text = self.literals[0]
        if len(self.columns) == 1:
            value = values.get(self.columns[0])
            return None if value is None else text + value + self.literals[1]
        for number, column in enumerate(self.columns, 1):
            if (value := values.get(column)) is None:
                return None
            following = self.literals[number]
            text += (value if number == len(self.columns) else escape(value, following[0])) + following
        return text

    def parse(self, text: str) -> dict[str, str] | None:
        """The values that `fill` makes this text from, if there are any."""
        if not (match := self._pattern.fullmatch(text)):
            return None
        values: dict[str, str] = {}
        for number, (column, value) in enumerate(zip(self.columns, match.groups(), strict=True), 1):
            plain = _ESCAPED.sub(r"\1", value) if "\\" in value and number < len(self.columns) else value
            if values.setdefault(column, plain) != plain:
                return None
        return values

    @property
    def glob(self) -> str:
        """A pattern for SCAN, which matches all that the template makes, and more."""
        return "*".join(re.sub(r"[][*?\\]", r"\\\g<0>", literal) for literal in self.literals)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        pattern = re.escape(self.literals[0])
        for number, following in enumerate(self.literals[1:], 1):
            special = re.escape("\\" + following[:1])
            pattern += "(.*)" if number == len(self.columns) else rf"((?:[^{special}]|\\[{special}])*+)"
            pattern += re.escape(following)
        return re.compile(pattern, re.DOTALL)
