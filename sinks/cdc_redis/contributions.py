"""What a row puts into Redis: its bookkeeping entry, and the values that go with it."""

import msgspec

from cdc import Change, Schema
from cdc.rows import KeyText, decode_row, text_of
from cdc_redis.settings import RedisViewSettings
from cdc_redis.template import Template

BOOKKEEPING_PREFIX = "_cdc:"

Argument = bytes | str | int


class Unusable(Exception):
    pass


class Entry(msgspec.Struct, omit_defaults=True, gc=False):
    """Enough to take the contribution back, with no need for the old row. A deleted row has no `form`."""

    version: str = msgspec.field(name="v")
    generation: str = msgspec.field(name="g")
    form: str | None = msgspec.field(default=None, name="as")
    key: str | None = None


class Contributions:
    """For the rows of one schema."""

    def __init__(self, settings: RedisViewSettings, schema: Schema) -> None:
        self._form = settings.form
        self._template = Template(settings.key)
        self._key_text = KeyText(schema)
        self._key = schema.key
        wanted = self._template.columns if self._form == "json" else [column.name for column in schema.columns]
        self._kinds = {column.name: column.type.kind for column in schema.columns if column.name in wanted}

    def arguments(self, change: Change, generation: str) -> list[Argument]:
        """The script's arguments for one change."""
        entry = Entry(str(change.version), generation)
        values: list[Argument] = []
        if change.row is not None:
            entry.key, values = self.of_row(change.row)
            entry.form = None if entry.key is None else self._form
        return [self._key_text(change.key), change.version, msgspec.json.encode(entry), len(values), *values]

    def of_row(self, row: bytes) -> tuple[str | None, list[Argument]]:
        """The key that a row writes, if any, and what it writes there."""
        kinds = self._kinds
        texts = {name: text_of(value, kinds[name]) for name, value in decode_row(row).items() if name in kinds}
        for name in self._key:
            if texts.get(name) is None:
                texts[name] = "null"  # a key's only null is JSON's
        if (key := self._template.fill(texts)) is None:
            return None, []
        if key.startswith(BOOKKEEPING_PREFIX):
            raise Unusable(f"Its key would start with {BOOKKEEPING_PREFIX}, which is kept for bookkeeping.")
        if self._form == "json":
            return key, [row]
        return key, [part for name, text in texts.items() if text is not None for part in (name, text)]
