"""Factorisations: one file per kind, and one table of rules that chooses among them."""

from . import rules as rules  # Fills `table.RULES`.
