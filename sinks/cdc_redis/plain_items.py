"""The ordinary items of a hash or JSON view, a page at a time, for `cdc verify`.

It decides nothing. It gives None for anything unusual, so the inspector's own code alone defines each result.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import repeat
from typing import Any, NamedTuple

import msgspec
from more_itertools import chunked
from msgspec import Raw, Struct

from cdc import Change, Item, Schema
from cdc.rows import VERSION_LIMIT, decode_row, key_texts, text_of
from cdc_redis.bookkeeping import ITEMS_PER_CALL
from cdc_redis.contributions import BOOKKEEPING_PREFIX, UNUSABLE
from cdc_redis.keyspace import Keyspace

_UNQUOTED_KINDS = ("boolean", "integer", "float", "json", "array", "record")
_UNUSUAL = (*UNUSABLE, ValueError)
_Reader = Callable[[bytes], bytes]


class _PlainEntry(Struct, forbid_unknown_fields=True, gc=False, rename={"version": "v", "form": "as"}):
    """The bookkeeping entry of a row whose key neither expires nor can be another row's."""

    version: str
    g: str
    form: str
    key: str


_encode, _pack = msgspec.json.Encoder().encode, msgspec.msgpack.Encoder().encode
_decode_entry = msgspec.json.Decoder(_PlainEntry).decode


class StoredPage(NamedTuple):
    """Keys, with what `scripts.read_plain` has answered for them."""

    keys: Sequence[str]
    entries: Sequence[bytes | None]  # empty if they could not be read
    values: Sequence[bytes | None]
    size: int


def has_plain_items(keyspace: Keyspace, schema: Schema) -> bool:
    """Whether each row has a key of its own for good, and a hash's fields have names that JSON does not escape."""
    settings, names = keyspace.settings, "".join(each.name for each in schema.columns)
    is_readable = settings.form == "json" or (settings.form == "hash" and _encode(names).decode() == f'"{names}"')
    is_lasting = not (settings.ttl or settings.expires_at)
    return is_readable and is_lasting and set(keyspace.layout.template.columns) == set(schema.key)


class PlainItems:
    """Works out and reads the items of a view that `has_plain_items`."""

    def __init__(self, keyspace: Keyspace, generation: str, schema: Schema) -> None:
        self._keyspace = keyspace
        self._generation = generation
        self._schema = schema
        self._form = keyspace.settings.form
        self._of_row, self._of_value = _hash_readers(schema) if self._form == "hash" else (_document, _document)
        self._contributions = keyspace.settings.contribution_builder()

    def expect(self, changes: Sequence[Change]) -> list[Item | None]:
        with suppress(*_UNUSUAL):
            return list(map(self._expected, changes, self._keys_of(changes)))
        return [None] * len(changes)

    def scan(self) -> Iterator[StoredPage]:
        """Reads each key that the template could have made, from a single server. It does little but wait."""
        bookkeeping = self._keyspace.bookkeeping
        for page in chunked(self._keyspace.keys_with_rows(), ITEMS_PER_CALL):
            while page:
                keys, rows = zip(*page, strict=True)
                try:
                    call = 0, [_pack(keys), _pack(rows)]
                except UnicodeError:  # a key that is not UTF-8
                    yield StoredPage(keys, [], [None] * len(keys), 0)
                    break
                [(entries, values, size)] = bookkeeping.read_in("read_plain", self._generation, [call])
                yield StoredPage(keys[: len(values)], entries, values, size)
                del page[: len(values)]

    def found(self, page: StoredPage) -> list[Item | None]:
        return list(map(self._found, page.keys, page.entries or repeat(None), page.values))

    def _keys_of(self, changes: Sequence[Change]) -> list[str | None]:
        if len(literals := self._keyspace.layout.template.literals) != 2:
            return list(map(self._contributions.fixed_key, changes))
        texts = key_texts([change.key for change in changes], [kind for _, kind in self._schema.key_kinds])
        return [text.join(literals) for text in texts]

    def _expected(self, change: Change, key: str | None) -> Item | None:
        if not (key and change.row) or change.schema is not self._schema:
            return None
        # An id doubles a backslash, and a hash keeps a null in the row's key.
        if "\\" in key or "null" in key or BOOKKEEPING_PREFIX in key:
            return None
        try:
            content = self._of_row(change.row)
        except _UNUSUAL:
            return None
        return None if content == b"{}" else Item(key, content)

    def _found(self, key: str, stored_entry: bytes | None, value: bytes | None) -> Item | None:
        if not (stored_entry and value) or "\\" in key:
            return None
        try:
            entry, content = _decode_entry(stored_entry), self._of_value(value)
            version = int(entry.version)
        except _UNUSUAL:
            return None
        is_sound = entry.version.isdigit() and entry.version.isascii() and version <= VERSION_LIMIT
        return Item(key, content, version) if is_sound and entry.key == key and entry.form == self._form else None


def _document(text: bytes) -> bytes:
    decode_row(text.decode())
    return text


def _hash_readers(schema: Schema) -> tuple[_Reader, _Reader]:
    """Makes a hash's sorted JSON from its row, and from its stored value. Structs spare them a step for each field."""
    columns = {f"column{at}": each for at, each in enumerate(sorted(schema.columns, key=lambda each: each.name))}
    unquoted = {field: each.type.kind for field, each in columns.items() if each.type.kind in _UNQUOTED_KINDS}

    def struct(raw: Collection[str]) -> Any:
        fields = [(field, Raw if field in raw else str | None, None) for field in columns]
        names = {field: each.name for field, each in columns.items()}
        return msgspec.defstruct("Hash", fields, rename=names, omit_defaults=True, forbid_unknown_fields=True, gc=False)

    decode, unpack = msgspec.json.Decoder(struct(unquoted)).decode, msgspec.msgpack.Decoder(struct(())).decode

    def of_row(row: bytes) -> bytes:
        fields = decode(row)
        for field, kind in unquoted.items():
            if (value := getattr(fields, field)) is not None:
                text = bytes(value).decode()
                setattr(fields, field, text_of(value, kind) if text[0] in '"n' else text)
        return _encode(fields)

    return of_row, lambda value: _encode(unpack(value))
