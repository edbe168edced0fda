"""Reads types and collations from the catalog."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from cdc.schema import Lowercasing, ValueComparison
from cdc_postgres.connection import PgConnection
from cdc_postgres.values import PINNED_SCALE, EnumLabel, IndexOperators, PgType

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
                   FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder),
           ARRAY(SELECT ARRAY[oid::int8, xmin::text::int8] FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder)
      FROM pg_type t JOIN pg_proc output ON output.oid = t.typoutput
     WHERE t.oid = ANY(%s::oid[])
"""
# The database's own columns for this differ between versions.
_COLLATION = """
    SELECT collname, collisdeterministic,
           CASE WHEN collprovider = 'd' THEN coalesce(d ->> 'datlocprovider', 'c') ELSE collprovider::text END,
           CASE WHEN collprovider = 'd' THEN coalesce(d ->> 'datlocale', d ->> 'daticulocale', d ->> 'datcollate')
                ELSE collcollate::text END
      FROM pg_collation, (SELECT to_jsonb(pg_database) FROM pg_database WHERE datname = current_database()) own (d)
     WHERE CASE %(name)s WHEN '' THEN collprovider = 'd' ELSE oid::regcollation::text = %(name)s END
"""
_BYTEWISE_LOCALES = ("c", "posix", "c.utf8", "c.utf-8")
_BYTES_ARE_IN_CODE_POINT_ORDER = ("UTF8", "LATIN1", "SQL_ASCII")

_CAPITALS = "IÉİ"
_LOWERCASINGS: dict[Any, Lowercasing] = {"iÉİ": "ascii", "iéi": "simple", "iéi\u0307": "full"}

# A type that was dropped after its values were written. They go as text until the snapshot that follows.
_DROPPED = PgType("text", "unknownout")


class TypeCatalog:
    """A cache of the database's types by oid, and of how text compares in each collation."""

    def __init__(self, connection: PgConnection) -> None:
        self.connection = connection
        self._rows: dict[int, tuple[Any, ...] | None] = {}
        self._built: dict[int, PgType] = {}
        self.text_comparison = cache(partial(_text_comparison, connection))

    def forget_user_types(self) -> None:
        self.text_comparison.cache_clear()
        self._rows = {oid: row for oid, row in self._rows.items() if oid < FIRST_USER_OID}
        self._built = {oid: built for oid, built in self._built.items() if oid < FIRST_USER_OID}

    def load(self, oids: Iterable[int]) -> None:
        """Fetches many at once, which `get` would fetch one by one."""
        while missing := set(oids) - self._rows.keys() - {0}:
            self._rows |= dict.fromkeys(missing)
            oids = []
            for oid, *row in self.connection.execute(_DESCRIBE, [list(missing)]):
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
        name, output, delimiter, base, element, fields, fingerprint, operators, labels, versions = row
        if base:
            return self._declared_as(base, name)
        if output == "cash_out":
            scale = self._money_scale()
            fingerprint = "" if scale == PINNED_SCALE else f"scale {scale}"
            return PgType(name, output, fingerprint=fingerprint, money_scale=scale, structure=fingerprint)
        fields = tuple((field, self._declared_as(field_type, sized)) for field, field_type, sized in fields)
        inner = self.get(element) if element else None
        built = PgType(name, output, delimiter.encode(), inner, fields, operators=IndexOperators(*operators))
        shape = "" if labels else "no labels" if output == "enum_out" else fingerprint
        structure = _digest(shape + "".join(part.structure for part in built.parts))
        digest = _digest(fingerprint + "".join(part.fingerprint for part in built.parts))
        labels = tuple(label.decode(errors="replace") for label in labels)
        own = (EnumLabel(oid, label, *version) for label, version in zip(labels, versions, strict=True))
        entries = tuple(dict.fromkeys((*own, *(each for part in built.parts for each in part.entries))))
        scale = inner.money_scale if inner else PINNED_SCALE
        return replace(
            built, fingerprint=digest, money_scale=scale, labels=labels, entries=entries, structure=structure
        )

    def _money_scale(self) -> int:
        """The decimals of money, by the `lc_monetary` that this session started with."""
        with self.connection.transaction(force_rollback=True):
            self.connection.execute("SET LOCAL lc_monetary TO DEFAULT")
            return int(self.connection.one_row("SELECT scale(0::money::numeric)")[0])


def _digest(fingerprint: str) -> str:
    return hashlib.sha256(fingerprint.encode()).hexdigest()[:16] if fingerprint else ""


def _text_comparison(connection: PgConnection, collation: str, ignores_case: bool) -> ValueComparison:
    """How text compares, which a view's `where` must follow. `collation` is SQL, or empty for the database's."""
    found = connection.execute(_COLLATION, {"name": collation}).fetchone()
    name, exact, provider, locale = found or (collation, True, "", "")  # it has been dropped since
    encoding = connection.info.parameter_status("server_encoding")
    name = name if collation else locale
    if provider == "b" or (provider == "c" and locale.lower() in _BYTEWISE_LOCALES):
        name = "" if encoding in _BYTES_ARE_IN_CODE_POINT_ORDER else f"{name} in {encoding}"
    if not ignores_case:
        return ValueComparison(collation=name, inexact=not exact)
    # citext lowers both texts by the database's locale, whatever the column's, and equal ones have equal bytes.
    if encoding == "UTF8":
        lowercasing = _LOWERCASINGS.get(connection.one_row("SELECT lower(%s::text)", _CAPITALS)[0], "other")
    else:
        lowercasing = "ascii" if encoding == "SQL_ASCII" else "other"
    return ValueComparison(collation=name, lowercasing=lowercasing)
