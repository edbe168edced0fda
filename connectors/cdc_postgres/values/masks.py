"""Replaces a column's values before they reach Kafka."""

import hmac
from collections.abc import Mapping

import msgspec
from msgspec import Raw, Struct

from cdc import FatalError, Kind, Type
from cdc.rows import text_of
from cdc_postgres.values.scalars import Decoder

MaskKeys = Mapping[str, bytes]  # by their fingerprints


class Mask(Struct, frozen=True, omit_defaults=True):
    """One of the two is set. This is kept in the checkpoint, so it holds a key's fingerprint and never the key."""

    constant: str | None = None
    key: str | None = None


def fingerprint(key: bytes) -> str:
    return hmac.digest(key, b"\0", "sha256")[:8].hex()  # no value's text holds a NUL


def masked(mask: Mask, keys: MaskKeys, kind: Kind, decode: Decoder) -> tuple[Type, Decoder]:
    """The codec that takes the place of a column's own."""
    constant = msgspec.json.encode(mask.constant)

    def hashed(text: bytes) -> bytes:
        if (key := keys.get(mask.key or "")) is None:
            raise FatalError("A `mask` has another key than the reader's.", "Give both the same, or restart `cdc run`.")
        value = text_of(Raw(decode(text)), kind)
        return constant if value is None else b'"%b"' % hmac.digest(key, value.encode(), "sha256").hex().encode()

    return Type("label", "text"), hashed if mask.key else lambda _: constant
