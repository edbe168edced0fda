"""Decodes stored records, each of which states the number of its format."""

from functools import cache
from typing import TypeVar

import msgspec

from cdc.errors import FatalError

StoredStruct = TypeVar("StoredStruct", bound=msgspec.Struct)


class _Numbered(msgspec.Struct):
    """The one field that every stored record has."""

    format: int


def open_stored(data: bytes | msgspec.Raw, shape: type[StoredStruct], what: str) -> StoredStruct:
    """Each struct has a number of its own, which is the default of its field `format`. Any other is refused."""
    try:
        require_format(msgspec.json.decode(data, type=_Numbered).format, _format_of(shape), what)
        return msgspec.json.decode(data, type=shape)
    except msgspec.DecodeError as error:
        raise FatalError(f"{what} cannot be read: {error}.", "Only Headrace may write there.") from None


def require_format(found: int, known: int, what: str) -> None:
    if found != known:
        raise FatalError(f"{what} has format {found}, and this release reads format {known}.", "Upgrade Headrace.")


@cache
def _format_of(shape: type[msgspec.Struct]) -> int:
    [field] = (each for each in msgspec.structs.fields(shape) if each.name == "format")
    return int(field.default_factory() if field.default is msgspec.NODEFAULT else field.default)
