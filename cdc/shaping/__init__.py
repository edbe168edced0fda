"""A view's `where`, `columns`, `rename` and `transform`. Workers and `verify` shape rows with the same code."""

from cdc.shaping.shape import Shape

__all__ = ["Shape"]
