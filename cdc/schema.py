"""What the rows on a topic look like, in terms that no database owns."""

from typing import Literal

from msgspec import Struct

Kind = Literal[
    "boolean",
    "integer",
    "float",  # a number, or "NaN", "Infinity", "-Infinity"
    "decimal",  # an exact number in a string
    "text",  # prose
    "label",  # a string that is only ever matched whole: a uuid, an enum, an address
    "binary",  # base64
    "date",
    "time",
    "timestamp",
    "timestamptz",
    "interval",
    "json",  # any JSON value
    "array",  # of `element`, nested to any depth
    "record",  # an object of `fields`
]


class Type(Struct, frozen=True, omit_defaults=True):
    """The type of a column, of an array's elements, or of a record's field."""

    kind: Kind
    name: str  # as the source calls it
    element: "Type | None" = None
    fields: "tuple[Column, ...]" = ()
    underlying: str = ""  # the type with its size, where `name` is a domain's or lacks the size


Lowercasing = Literal[
    "ascii",  # of A to Z alone
    "simple",  # Unicode's, letter by letter
    "full",  # Unicode's, with its rules for a final sigma and a dotted I
    "other",
]


class ValueComparison(Struct, frozen=True, omit_defaults=True):
    """How the source compares a column's values, where its type's name does not tell."""

    labels: tuple[str, ...] | None = None  # an enum's, in order. When one is renamed, every row must be sent again.
    collation: str = ""  # unless it orders text by code point
    inexact: bool = False  # the collation treats some different strings as equal
    lowercasing: Lowercasing | None = None  # how a type that ignores case lowers its values
    masked: bool = False
    mask: str = ""  # a digest that changes with the mask, and so with every value


class Column(Struct, frozen=True, omit_defaults=True):
    """A column of a topic's rows, or a field of a record."""

    name: str
    type: Type
    comparison: ValueComparison | None = None

    @property
    def labels(self) -> tuple[str, ...] | None:
        return self.comparison.labels if self.comparison else None


FieldPath = tuple[str, ...]  # a column, and then the fields of records within it


class NullField(Struct, frozen=True, omit_defaults=True):
    """A field that came or went with no refresh, since it is NULL in the rows of earlier schemas. See `cdc.padding`."""

    path: FieldPath
    declared_ms: int
    may_be_refreshed: bool = False  # a migration may yet give it a value in some of them, as in a merged topic


class Schema(Struct, frozen=True):
    """One shape of a topic's rows. Events name theirs in `source.schema_id`."""

    topic: str
    columns: tuple[Column, ...]
    key: tuple[str, ...]
    id: int = 0
    key_since: int = 0  # events of a lower version were keyed by other columns
    format: int = 1
    declared_ms: int = 0  # 0 if it is not known
    null_fields: tuple[NullField, ...] = ()

    @property
    def unstored(self) -> tuple[Column, ...]:
        """Columns that a view does not store, though its keys, scores and routing may use them."""
        return ()

    @property
    def usable_columns(self) -> tuple[Column, ...]:
        return (*self.columns, *self.unstored)

    @property
    def open(self) -> bool:
        """Whether a row may have other fields than `columns`, lack some, or hold other types in them."""
        return False

    def null_since(self, since_ms: int) -> list[FieldPath]:
        """The `null_fields` that came or went at this time or later."""
        return [each.path for each in self.null_fields if each.declared_ms >= since_ms]

    def type_of(self, column: str) -> Type:
        return next(each.type for each in (*self.unstored, *self.columns) if each.name == column)

    @property
    def key_kinds(self) -> list[tuple[str, Kind]]:
        """While these stay the same, equal keys have equal bytes and different keys have different text."""
        return [(name, self.type_of(name).kind) for name in self.key]


class ViewSchema(Schema, frozen=True):
    """The schema of rows as a view is given them, after shaping or from a foreign topic. It is never stored.

    `key` holds the names after any renaming, in the order of the key's fields.
    """

    unstored: tuple[Column, ...] = ()
    open: bool = False
