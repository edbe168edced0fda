"""The compiled decoder of _decoder.pyx, if it was built and is wanted. The plain code gives the same bytes."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from psycopg.pq.abc import PGconn

from cdc.compiled import PLAIN_VARIABLE

_EXTENSION = "cdc_postgres._decoder"

BUILT = find_spec(_EXTENSION) is not None
IN_USE = BUILT and os.environ.get(PLAIN_VARIABLE, "0") in ("", "0")

# By name, since the import linter sees no extension module, and would take this for an import of the whole package.
decoder: Any = import_module(_EXTENSION) if BUILT else None


def take_copy_data(pgconn: PGconn) -> tuple[list[bytes], bool]:
    """The messages of a COPY that libpq has read, and whether the COPY has ended."""
    if IN_USE:
        taken: tuple[list[bytes], bool] = decoder.take_copy_data(pgconn.get_copy_data)
        return taken
    messages = []
    while (copied := pgconn.get_copy_data(1))[0] > 0:
        messages.append(bytes(copied[1]))
    return messages, copied[0] < 0


def describe() -> str:
    if IN_USE:
        return "The compiled decoder is in use."
    why = f"{PLAIN_VARIABLE} is set" if BUILT else "there was no C compiler when Headrace was installed"
    return f"The slower, pure-Python decoder is in use, because {why}."
