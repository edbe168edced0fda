"""Opens records that state their format number."""

from typing import TypeVar

import msgspec

from cdc.errors import FatalError

FORMAT = 1

T = TypeVar("T")


class _Numbered(msgspec.Struct):
    format: int


def open_stored(data: bytes | msgspec.Raw, shape: type[T], what: str) -> T:
    try:
        require_format(msgspec.json.decode(data, type=_Numbered).format, what)
        return msgspec.json.decode(data, type=shape)
    except msgspec.DecodeError as error:
        raise FatalError(f"{what} cannot be read: {error}.", "Only Headrace may write there.") from None


def require_format(number: int, what: str) -> None:
    if number != FORMAT:
        raise FatalError(f"{what} has format {number}, and this release reads format {FORMAT}.", "Upgrade Headrace.")
