"""Proves that a view equals its source, or says where it does not, and repairs it."""

from cdc.verify.report import Difference, Drift, Report, StreamReport
from cdc.verify.verification import verify, why_unverifiable

__all__ = ["Difference", "Drift", "Report", "StreamReport", "verify", "why_unverifiable"]
