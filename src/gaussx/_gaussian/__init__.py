"""Gaussian formulas, each written once on top of `_factor`."""
