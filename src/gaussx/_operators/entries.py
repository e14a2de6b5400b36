"""Single entries of an operator, at coordinates that are known on the host."""

from collections.abc import Iterable
from functools import singledispatch

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._kernels.arrays import total
from .._kernels.indexing import add_at, collect, take
from .base import Operator, Scaled
from .block_diag import BlockDiag
from .dense import Dense
from .kronecker import Kronecker
from .low_rank import Outer
from .pattern import Indices, product
from .sparse import Sparse
from .sparsify import as_sparse
from .toeplitz import Toeplitz


def _all(parts: Iterable[Array | None]) -> list[Array]:
    found = list(parts)
    known = [part for part in found if part is not None]
    return known if len(known) == len(found) else []


@singledispatch
def entries_at(op: Operator, rows: Indices, columns: Indices) -> Float[Array, " m"] | None:
    """op[rows[i], columns[i]] for each i, or None if that would take a product per column."""
    match op:
        case Dense():
            return op.as_matrix()[rows, columns]
        case Toeplitz():
            return take(op.column, abs(rows - columns))
        case Outer():
            return (op.transpose().weigh(take(op.U, rows).T).T * take(op.right, columns)).sum(1)
        case Scaled():
            inner = entries_at(op.operator, rows, columns)
            return None if inner is None else op.scalar * inner
        case Kronecker():
            heights, widths = zip(*(factor.shape for factor in op.factors), strict=True)
            indices = np.unravel_index(rows, heights), np.unravel_index(columns, widths)
            parts = _all(map(entries_at, op.factors, *indices))
            return jnp.stack(parts).prod(0) if parts else None
        case BlockDiag(stack=None):
            result = jnp.zeros(len(rows), op.dtype)
            for block, (height, width) in zip(op.blocks, op.shapes, strict=True):
                at = np.flatnonzero(
                    (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
                )
                if (part := entries_at(block, rows[at], columns[at])) is None:
                    return None
                result, rows, columns = add_at(result, at, part), rows - height, columns - width
            return result
    if terms := op.terms():
        parts = _all(entries_at(term, rows, columns) for term in terms)
        return total(parts) if parts else None
    sparse = as_sparse(op)
    return None if sparse is None else sparse.at(rows, columns)


def sandwich_diagonal(A: Sparse, K: Operator) -> Float[Array, " m"] | None:
    """diag(AKAᵀ), from the entries of K that a row of A joins."""
    # A long row joins more entries than a product with K would touch.
    is_long = np.diff(A.pattern.row_starts) ** 2 > 8 * A.shape[1] + 256
    if len(long := np.flatnonzero(is_long)):
        short = np.flatnonzero(~is_long[A.pattern.rows])
        coordinates = A.pattern.rows[short], A.pattern.columns[short]
        rest = sandwich_diagonal(Sparse(coordinates, take(A.values, short), A.shape), K)
        columns = A.rows(jnp.asarray(long)).T
        return None if rest is None else add_at(rest, long, (columns * K.matmul(columns)).sum(0))
    T = A.transpose()
    left, right, (pattern, slots) = product(T.pattern, A.pattern)
    if (entries := entries_at(K, pattern.rows, pattern.columns)) is None:
        return None
    entries = entries if slots is None else take(entries, slots)
    terms = take(T.values, left) * entries * take(A.values, right)
    return collect(A.shape[0], A.pattern.rows[right], terms)
