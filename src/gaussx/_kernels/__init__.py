"""Routines on plain arrays, with no knowledge of operators."""
