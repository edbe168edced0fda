"""The rows of a merged topic: one schema for tables that may differ, and `_schema` and `_table` in each row and key."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import msgspec
from more_itertools import map_reduce
from msgspec import Raw
from msgspec.structs import replace

from cdc import Column, Schema, Type
from cdc.rows import NULL, decode_row
from cdc.schema import ValueComparison
from cdc_postgres.scope import MERGE_COLUMNS, is_member, merged_topic

_ORIGIN = tuple(Column(name, Type("label", "name")) for name in MERGE_COLUMNS)
_STRING = rb'"(?:[^"\\]|\\.)*"'
_PREFIX = re.compile(rb'\{"_schema":(%b),"_table":(%b),' % (_STRING, _STRING), re.DOTALL)
_QUALIFIER = re.compile(r'(?:"(?:[^"]|"")*"|[^".(]+)\.')
_SIZED_NUMERIC = re.compile(r"numeric\((\d+),(-?\d+)\)")
_WIDEST = {"integer": "bigint", "float": "double precision", "decimal": "numeric", "text": "text", "label": "text"}
_NUMBERS = {"integer", "float", "decimal"}
_NULL = Raw(NULL)

_encode = msgspec.json.Encoder().encode


def key_prefix(schema: str, table: str) -> bytes:
    """How each key and row of one table starts."""
    return _encode(dict(zip(MERGE_COLUMNS, (schema, table), strict=True)))[:-1] + b","


def split_key(key: bytes) -> tuple[tuple[str, str], bytes] | None:
    """The table that a merged key is of, and its key there."""
    if not (found := _PREFIX.match(key)):
        return None
    try:
        schema, table = (msgspec.json.decode(each, type=str) for each in found.groups())
    except (ValueError, msgspec.DecodeError):
        return None
    return (schema, table), b"{" + key[found.end() :]


def merged_schema(topic: str, members: Sequence[Schema], last: Schema | None = None) -> Schema:
    """Has each column that any member has, in a type that fits them all. The members must have one key."""
    by_name: dict[str, list[Column]] = defaultdict(list)
    for columns in dict.fromkeys(each.columns for each in members):
        for column in columns:
            by_name[column.name].append(column)
    order = dict.fromkeys(
        [*(each.name for each in last.columns if each.name in by_name), *by_name] if last else by_name
    )
    columns = tuple(_common_column(by_name[name]) for name in order)
    return Schema(topic, (*_ORIGIN, *columns), (*MERGE_COLUMNS, *members[0].key))


def merged_schemas(schemas: Mapping[str, Schema]) -> dict[str, Schema]:
    """These schemas by their real topics, with one for all the members of each merged topic."""
    members = map_reduce(filter(is_member, schemas), merged_topic, schemas.__getitem__)
    own = {topic: schema for topic, schema in schemas.items() if not is_member(topic)}
    return own | {topic: merged_schema(topic, each) for topic, each in members.items()}


def columns_with_new_form(old: Schema, new: Schema) -> set[str]:
    """The columns whose values are written or compared in another way, so that rows with them must be sent again."""
    before = {each.name: _form(each) for each in old.columns}
    return {each.name for each in new.columns if before.get(each.name, _form(each)) != _form(each)}


class RowMerger:
    """Turns the keys and rows of one table into those of the merged topic."""

    def __init__(self, prefix: bytes, own: Schema, merged: Schema) -> None:
        self._prefix = prefix
        columns, kinds = merged.columns[len(_ORIGIN) :], {each.name: _kinds(each.type) for each in own.columns}
        self._names = [each.name for each in columns]
        self._as_text = [each.name for each in columns if kinds.get(each.name) not in (None, _kinds(each.type))]
        self._fits = self._names == list(kinds) and not self._as_text

    def key(self, key: bytes) -> bytes:
        return self._prefix + key[1:]

    def row(self, row: bytes) -> bytes:
        if not self._fits:
            fields = decode_row(row)
            for name in self._as_text:
                if (value := bytes(fields[name])) != NULL and not value.startswith(b'"'):
                    fields[name] = Raw(_encode(value.decode()))
            row = _encode({name: fields.get(name, _NULL) for name in self._names})
        return self._prefix + row[1:]


def _common_column(columns: Sequence[Column]) -> Column:
    common = _common_type([each.type for each in columns])
    comparisons = [each.comparison or ValueComparison() for each in columns]
    if all(each.labels for each in comparisons):
        comparison = ValueComparison(labels=_common_labels(each.labels or () for each in comparisons))
    elif len(set(comparisons)) == 1:
        comparison = comparisons[0]
    else:  # a `where` may then ask only what each of them could answer
        collation = max(each.collation for each in comparisons)
        comparison = ValueComparison(collation=collation, inexact=any(each.inexact for each in comparisons))
    return Column(columns[0].name, common, None if comparison == ValueComparison() else comparison)


def _common_type(types: Sequence[Type]) -> Type:
    """Types of different kinds meet in `numeric` or `text`, both of which are strings."""
    first = types[0]
    if len(set(map(_kinds, types))) > 1:
        return Type("decimal", "numeric") if {each.kind for each in types} <= _NUMBERS else Type("text", "text")
    element = first.element and _common_type([each.element for each in types if each.element])
    fields = tuple(map(_common_column, zip(*(each.fields for each in types), strict=True)))
    # Each tenant may have its own copy of an enum or a domain.
    names = {(_unqualified(each.name), _unqualified(each.underlying)) for each in types}
    name, underlying = names.pop() if len(names) == 1 else (_widest(first, {base or own for own, base in names}), "")
    return replace(first, name=name, element=element, fields=fields, underlying=underlying)


def _widest(of: Type, names: set[str]) -> str:
    sizes = [found for name in names if (found := _SIZED_NUMERIC.fullmatch(name))]
    if len(sizes) == len(names) and len({each[2] for each in sizes}) == 1:
        return max(sizes, key=lambda each: int(each[1]))[0]
    return _WIDEST.get(of.kind, min(names)) if len(names) > 1 else min(names)


def _common_labels(enums: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    """Each label comes after the one that it follows in its own enum."""
    labels: list[str] = []
    for each in sorted(set(enums), key=lambda each: (-len(each), each)):
        at = 0
        for label in each:
            if label not in labels:
                labels.insert(at, label)
            at = labels.index(label) + 1
    return tuple(labels)


def _unqualified(name: str) -> str:
    return name[found.end() :] if (found := _QUALIFIER.match(name)) else name


def _kinds(of: Type) -> object:
    return of.kind, of.element and _kinds(of.element), tuple((each.name, _kinds(each.type)) for each in of.fields)


def _form(column: Column) -> object:
    comparison = column.comparison or ValueComparison()
    return _kinds(column.type), comparison.lowercasing, comparison.masked
