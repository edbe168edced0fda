"""What every sink owes, as tests for pytest. Subclass `Conformance` as `Test...`, and give it a `store` fixture."""

import pytest

_ASSERTING = ("harness", "suite")
pytest.register_assert_rewrite(*(f"{__name__}.{module}" for module in _ASSERTING))

from cdc.conformance.harness import Row, Store  # noqa: E402
from cdc.conformance.suite import Delivery, Generations, Inspection, Offsets  # noqa: E402

__all__ = ["Conformance", "Row", "Store"]


class Conformance(Delivery, Generations, Offsets, Inspection):
    """A test of something optional passes for a sink that does without it."""
