"""Builds the row format of a table, of a document and its embeds, or of columns as the stream sends them."""

from collections.abc import Sequence
from dataclasses import dataclass

from cdc import Column, Type
from cdc_postgres.catalog.table import Part, Table
from cdc_postgres.connection import Connection, one_row
from cdc_postgres.stream.pgoutput import RelationColumn
from cdc_postgres.values.masks import MaskKeys
from cdc_postgres.values.rows import RowFormat
from cdc_postgres.values.types import Types

_DECLARED = "SELECT ARRAY(SELECT format_type(type, modifier) FROM unnest(%s::oid[], %s::int4[]) c (type, modifier))"


@dataclass(frozen=True)
class Formats:
    types: Types
    mask_keys: MaskKeys

    def of(self, table: Table) -> RowFormat:
        """Of the rows on a table's topic."""
        if part := table.document:
            return self._format(table, part.columns, table.key, part.embeds)
        return self._format(table, table.selected, table.key)

    def of_embed(self, embed: Part) -> RowFormat:
        return self._format(embed.hops[-1].table, embed.columns, (), embed.embeds)

    def of_key(self, table: Table) -> RowFormat:
        return self._format(table, table.key, table.key)

    def as_sent(
        self, connection: Connection, table: Table, columns: Sequence[RelationColumn], key: Sequence[str]
    ) -> RowFormat:
        oids, modifiers = [column.type_oid for column in columns], [column.type_modifier for column in columns]
        (declared,) = one_row(connection, _DECLARED, oids, modifiers)
        typed = [(c.name, self.types.get(c.type_oid), d) for c, d in zip(columns, declared, strict=True)]
        return RowFormat(table.topic, typed, key, table.masks, self.mask_keys)

    def _format(self, table: Table, names: Sequence[str], key: Sequence[str], embeds: Sequence[Part] = ()) -> RowFormat:
        by_name = {each.name: each for each in table.attributes}
        typed = [(name, self.types.get(by_name[name].type_oid), by_name[name].declared) for name in names]
        return RowFormat(table.topic, typed, key, table.masks, self.mask_keys, [self._column(each) for each in embeds])

    def _column(self, embed: Part) -> Column:
        label = embed.hops[-1].table.label
        record = Type("record", label, fields=self.of_embed(embed).schema.columns)
        return Column(embed.name, Type("array", f"{label}[]", record) if embed.many else record)
