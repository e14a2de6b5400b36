"""Where the entries of a sparse matrix are. All of this runs on the host, when tracing."""

import hashlib
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from .arguments import TooLargeError

Indices = Int[np.ndarray, " entries"]

ENTRY_LIMIT = 2 * 10**8
"""The most terms that a product of sparse matrices may have, since each takes an index."""


class Pattern:
    """Distinct coordinates, sorted by row and then by column.

    Patterns with the same entries are equal, so that they share one analysis and one
    compiled program.
    """

    def __init__(self, rows: Indices, columns: Indices, shape: tuple[int, int]):
        self.rows, self.columns = rows.astype(np.int32), columns.astype(np.int32)
        self.rows.flags.writeable = self.columns.flags.writeable = False
        self.shape = int(shape[0]), int(shape[1])
        self._key = (
            self.shape,
            *(hashlib.sha256(x.data).digest() for x in (self.rows, self.columns)),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Pattern(shape={self.shape}, entries={len(self)})"

    @cached_property
    def row_starts(self) -> Int[np.ndarray, " n+1"]:
        """The index of each row's first entry."""
        return np.searchsorted(self.rows, np.arange(self.shape[0] + 1))

    @cached_property
    def transposed(self) -> "Layout":
        return arrange(self.columns, self.rows, (self.shape[1], self.shape[0]))

    def find(self, rows: Indices, columns: Indices) -> Indices:
        """The index of each of those entries, or `len(self)` where there is none."""
        own, wanted = _keys(self.rows, self.columns, self.shape), _keys(rows, columns, self.shape)
        at = np.searchsorted(own, wanted)
        return np.where(np.append(own, -1)[at] == wanted, at, len(self))


class Layout(NamedTuple):
    """A pattern, and the entry of it that each of some coordinates adds to."""

    pattern: Pattern
    slots: Indices | None
    """None if the coordinates were the pattern's own, in order."""


def _keys(rows: Indices, columns: Indices, shape: tuple[int, int]) -> Indices:
    return rows.astype(np.int64) * shape[1] + columns


def arrange(rows: Indices, columns: Indices, shape: tuple[int, int]) -> Layout:
    """The pattern of coordinates that may repeat and come in any order."""
    keys = _keys(rows, columns, shape)
    if (keys[1:] > keys[:-1]).all():
        return Layout(Pattern(rows, columns, shape), None)
    keys, slots = np.unique(keys, return_inverse=True)
    return Layout(Pattern(*np.divmod(keys, shape[1]), shape), slots.astype(np.int32))


def ranges(starts: Indices, counts: Indices) -> Indices:
    """range(start, start + count) for each pair, end to end."""
    return np.arange(counts.sum()) + np.repeat(starts - np.cumsum(counts) + counts, counts)


def _check_terms(count: int, what: str) -> None:
    if count > ENTRY_LIMIT:
        raise TooLargeError(
            f"This sparse {what} has {count:,} terms, above the limit of {ENTRY_LIMIT:,}. "
            "A few dense rows are better kept apart, as a LowRankUpdate. For the covariance of "
            "Ax + ε, use MultivariateNormal.predict, which does not multiply it out."
        )


@lru_cache(maxsize=32)
def diagonal_pattern(size: int) -> Pattern:
    return Pattern(np.arange(size), np.arange(size), (size, size))


@lru_cache(maxsize=32)
def union(a: Pattern, b: Pattern) -> Layout:
    """The entries of `a`, followed by those of `b`."""
    return arrange(np.r_[a.rows, b.rows], np.r_[a.columns, b.columns], a.shape)


@lru_cache(maxsize=32)
def product(a: Pattern, b: Pattern) -> tuple[Indices, Indices, Layout]:
    """The terms of a @ b: the entry of `a` in each, the entry of `b`, and where it adds."""
    counts = np.diff(b.row_starts)[a.columns]
    _check_terms(counts.sum(), "product")
    left = np.repeat(np.arange(len(a), dtype=np.int32), counts)
    right = ranges(b.row_starts[a.columns], counts).astype(np.int32)
    return left, right, arrange(a.rows[left], b.columns[right], (a.shape[0], b.shape[1]))


@lru_cache(maxsize=32)
def kronecker(a: Pattern, b: Pattern) -> Layout:
    """The entries of a ⊗ b, in the order of the outer product of their values."""
    _check_terms(len(a) * len(b), "Kronecker product")
    rows = a.rows[:, None].astype(np.int64) * b.shape[0] + b.rows
    columns = a.columns[:, None].astype(np.int64) * b.shape[1] + b.columns
    shape = a.shape[0] * b.shape[0], a.shape[1] * b.shape[1]
    return arrange(rows.ravel(), columns.ravel(), shape)
