"""Operators say what a matrix is. They hold no solver."""

from . import adapters as adapters  # Registers the cases of `base.as_operator`.
