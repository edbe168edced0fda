"""The pytest tests that every sink must pass. Subclass `Conformance` as `Test...`, and give it a `store` fixture."""

import pytest

pytest.register_assert_rewrite(f"{__name__}.harness", f"{__name__}.suite")

from cdc.conformance.harness import Row, Store  # noqa: E402
from cdc.conformance.suite import Conformance  # noqa: E402

__all__ = ["Conformance", "Row", "Store"]
