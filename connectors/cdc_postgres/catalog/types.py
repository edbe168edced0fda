"""What the catalog says of a type: enough to take its text apart."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

from cdc_postgres.catalog.comparisons import text_comparison
from cdc_postgres.connection import Connection, one_row
from cdc_postgres.values import PINNED_SCALE

FIRST_USER_OID = 16384

_DESCRIBE = """
    SELECT t.oid, format_type(coalesce(nullif(t.typbasetype, 0), t.oid), t.typtypmod),
           output.proname, t.typdelim, t.typbasetype,
           CASE WHEN output.proname = 'array_out' THEN t.typelem
                ELSE coalesce((SELECT rngsubtype FROM pg_range WHERE rngtypid = t.oid),
                              (SELECT rngtypid FROM pg_range WHERE rngmultitypid = t.oid), 0) END,
           (SELECT coalesce(json_agg(json_build_array(attname, atttypid::int8, CASE WHEN atttypmod >= 0
                                     THEN format_type(atttypid, atttypmod) END) ORDER BY attnum), '[]')
              FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped),
           concat((SELECT string_agg(concat(attnum, '@', xmin), ' ' ORDER BY attnum)
                     FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0),
                  (SELECT string_agg(concat(oid, '@', xmin), ' ' ORDER BY oid) FROM pg_enum WHERE enumtypid = t.oid)),
           ARRAY(SELECT 'OPERATOR(' || oprnamespace::regnamespace || '.' || oprname || ')'
                   FROM pg_opclass
                   JOIN pg_amop ON (amopfamily, amoplefttype, amoprighttype) = (opcfamily, t.oid, t.oid)
                   JOIN pg_operator o ON o.oid = amopopr
                  WHERE opcintype = t.oid AND opcdefault AND opcmethod = (SELECT oid FROM pg_am WHERE amname = 'btree')
                    AND amopstrategy >= 3 AND oprnamespace <> 'pg_catalog'::regnamespace
                  ORDER BY amopstrategy),
           -- As bytes, since a SQL_ASCII database may hold a label that is no UTF-8.
           ARRAY(SELECT convert_to(enumlabel::text, CASE getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII'
                                                    ELSE 'UTF8' END::name)
                   FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder)
      FROM pg_type t JOIN pg_proc output ON output.oid = t.typoutput
     WHERE t.oid = ANY(%s::oid[])
"""


class IndexOperators(NamedTuple):
    """Those of a type's index, as SQL. An extension's are in its own schema, and hstore's have other names."""

    equal: str = "="
    at_least: str = ">="
    greater: str = ">"


BUILT_IN_OPERATORS = IndexOperators()


@dataclass(frozen=True)
class PgType:
    """A domain is described as its base type."""

    name: str  # as a cast spells it, with no length
    output: str  # the function that prints it, which tells the form of its text
    delimiter: bytes = b","  # between such values in an array
    element: "PgType | None" = None  # of an array, range or multirange
    fields: tuple[tuple[str, "PgType"], ...] = ()
    underlying: str = ""  # with its size, for a domain or a record's field
    stamp: str = ""  # changes with any label or field, at any depth, even if it was changed back
    operators: IndexOperators = BUILT_IN_OPERATORS
    money_scale: int = PINNED_SCALE  # the decimals of money, and of an array of it
    labels: tuple[str, ...] = ()  # of an enum, in order

    @property
    def parts(self) -> list["PgType"]:
        return [self.element] if self.element else [field for _, field in self.fields]


# A type that was dropped after its values were written. They go as text until the refresh that follows.
_DROPPED = PgType("text", "unknownout")


class TypeCatalog:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._rows: dict[int, tuple[Any, ...] | None] = {}
        self._built: dict[int, PgType] = {}
        self.text_comparison = cache(partial(text_comparison, connection))

    def forget_user_types(self) -> None:
        self.text_comparison.cache_clear()
        self._rows = {oid: row for oid, row in self._rows.items() if oid < FIRST_USER_OID}
        self._built = {oid: built for oid, built in self._built.items() if oid < FIRST_USER_OID}

    def load(self, oids: Iterable[int]) -> None:
        """Fetch many at once, which `get` would fetch one by one."""
        while missing := set(oids) - self._rows.keys() - {0}:
            self._rows |= dict.fromkeys(missing)
            oids = []
            for oid, *row in self._connection.execute(_DESCRIBE, [list(missing)]):
                self._rows[oid] = tuple(row)
                _, _, _, base, element, fields, *_ = row
                oids += [base, element, *(field_type for _, field_type, _ in fields)]

    def get(self, oid: int) -> PgType:
        if oid not in self._built:
            self.load([oid])
            self._built[oid] = self._build(oid)
        return self._built[oid]

    def _declared_as(self, oid: int, declared: str | None) -> PgType:
        pg_type = self.get(oid)
        return replace(pg_type, underlying=pg_type.underlying or declared or "")

    def _build(self, oid: int) -> PgType:
        if (row := self._rows[oid]) is None:
            return _DROPPED
        name, output, delimiter, base, element, fields, stamp, operators, labels = row
        if base:
            return self._declared_as(base, name)
        if output == "cash_out":
            scale = self._money_scale()
            return PgType(name, output, stamp="" if scale == PINNED_SCALE else f"scale {scale}", money_scale=scale)
        fields = tuple((field, self._declared_as(field_type, sized)) for field, field_type, sized in fields)
        built = PgType(name, output, delimiter.encode(), self.get(element) if element else None, fields)
        stamp += "".join(part.stamp for part in built.parts)
        digest = hashlib.sha256(stamp.encode()).hexdigest()[:16] if stamp else ""
        money_scale = built.element.money_scale if built.element else PINNED_SCALE
        labels = tuple(label.decode(errors="replace") for label in labels)
        return replace(
            built, stamp=digest, operators=IndexOperators(*operators), money_scale=money_scale, labels=labels
        )

    def _money_scale(self) -> int:
        """By the `lc_monetary` that this session started with."""
        with self._connection.transaction(force_rollback=True):
            self._connection.execute("SET LOCAL lc_monetary TO DEFAULT")
            return int(one_row(self._connection, "SELECT scale(0::money::numeric)")[0])
