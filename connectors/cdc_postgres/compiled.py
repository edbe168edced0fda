"""The compiled decoder, if it was built and is wanted. The plain code gives the same bytes without it."""

import os
from importlib.util import find_spec

PLAIN_VARIABLE = "CDC_PURE_PYTHON"

BUILT = find_spec("cdc_postgres._decoder") is not None
IN_USE = BUILT and os.environ.get(PLAIN_VARIABLE, "0") in ("", "0")

if BUILT:
    from cdc_postgres import _decoder as decoder

__all__ = ["IN_USE", "decoder", "describe"]


def describe() -> str:
    if IN_USE:
        return "The compiled decoder is in use."
    why = f"{PLAIN_VARIABLE} is set" if BUILT else "there was no C compiler when Headrace was installed"
    return f"The slower, pure-Python decoder is in use, because {why}."
