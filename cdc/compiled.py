"""Finds the compiled modules. Each is optional, and the Python code gives the same results without it."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import Any

PLAIN_VARIABLE = "CDC_PURE_PYTHON"


def compiled_module(name: str) -> Any:
    """Returns None unless it was built and is wanted. By name, since the import linter sees no extension module."""
    return import_module(name) if os.environ.get(PLAIN_VARIABLE, "0") in ("", "0") and find_spec(name) else None
