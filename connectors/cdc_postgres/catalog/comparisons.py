"""What the catalog says of how a column's values compare, which a view's `where` must follow."""

from typing import Any

from msgspec.structs import replace

from cdc.schema import Lowercasing, ValueComparison
from cdc_postgres.connection import Connection, one_row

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


def text_comparison(connection: Connection, collation: str, ignores_case: bool) -> ValueComparison:
    """`collation` is as SQL, or empty for the database's."""
    found = connection.execute(_COLLATION, {"name": collation}).fetchone()
    name, exact, provider, locale = found or (collation, True, "", "")  # it has been dropped since
    encoding = connection.info.parameter_status("server_encoding")
    name = name if collation else locale
    if provider == "b" or (provider == "c" and locale.lower() in _BYTEWISE_LOCALES):
        name = "" if encoding in _BYTES_ARE_IN_CODE_POINT_ORDER else f"{name} in {encoding}"
    comparison = ValueComparison(collation=name, inexact=not exact)
    if not ignores_case:
        return comparison
    # citext lowers both texts by the database's locale, whatever the column's, and equal ones have equal bytes.
    if encoding == "UTF8":
        lowercasing = _LOWERCASINGS.get(one_row(connection, "SELECT lower(%s::text)", _CAPITALS)[0], "other")
    else:
        lowercasing = "ascii" if encoding == "SQL_ASCII" else "other"
    return replace(comparison, inexact=False, lowercasing=lowercasing)
