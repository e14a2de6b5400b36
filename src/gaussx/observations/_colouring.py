"""Sparse Jacobians and Hessians from one product per group of columns that share no row."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float
from scipy.sparse import csr_array

from .._kernels.indexing import table, take
from .._operators.arguments import DENSE_LIMIT, TooLargeError
from .._operators.base import Operator
from .._operators.dense import Dense, DenseSymmetric
from .._operators.diagonal import Diagonal
from .._operators.pattern import ENTRY_LIMIT, Indices, Pattern, diagonal_pattern
from .._operators.sparse import Sparse, SparseSymmetric
from ._detect import Incidence


class Colouring(NamedTuple):
    """Entry e of `pattern` is at row `rows[e]` of the product with colour `products[e]`."""

    pattern: Pattern
    colours: Indices
    products: Indices
    rows: Indices


def check_size(rows: int, columns: int, what: str) -> None:
    """Refuse a dense derivative that is too large."""
    if rows * columns > DENSE_LIMIT**2:
        raise TooLargeError(
            f"The {what} may be dense, and {rows:,}×{columns:,} is above the limit of "
            f"{DENSE_LIMIT:,}² entries. Loops, dense matrices, traced indices and unknown "
            "primitives count as dense. If it is sparse, pass its pattern as `sparsity=`."
        )


def _greedy(matrix: Incidence) -> Indices:
    """For each column in turn, the first colour that none of its rows has seen."""
    by_column = matrix.tocsc()
    rows, starts = by_column.indices.tolist(), by_column.indptr.tolist()
    seen, colours = [0] * matrix.shape[0], []  # Each row's colours, as the bits of an integer.
    for j in range(matrix.shape[1]):
        own, used = rows[starts[j] : starts[j + 1]], 0
        for row in own:
            used |= seen[row]
        free = ~used & (used + 1)
        for row in own:
            seen[row] |= free
        colours.append(free.bit_length() - 1)
    return np.array(colours, int)


def _pattern(matrix: Incidence | None) -> Pattern | None:
    """None if the matrix is better stored dense."""
    if matrix is None or matrix.nnz > max(np.prod(matrix.shape) / 2, min(matrix.shape)):
        return None
    rows, columns = matrix.sorted_indices().tocoo().coords
    return Pattern(rows, columns, (matrix.shape[0], matrix.shape[1]))


def colour_jacobian(matrix: Incidence | None) -> Colouring | None:
    """The colouring of a Jacobian's pattern, or None if it is dense."""
    if matrix is None or (pattern := _pattern(matrix)) is None:
        return None
    if (widest := np.diff(pattern.row_starts).max(initial=0)) > DENSE_LIMIT:
        raise TooLargeError(
            f"One output may depend on {widest:,} latents, above the limit of {DENSE_LIMIT:,} for "
            "a dense block. Give such outputs a model of their own in a composite, or pass the "
            "true pattern as `sparsity=`."
        )
    colours = _greedy(matrix)
    return Colouring(pattern, colours, colours[pattern.columns], pattern.rows)


def colour_hessian(matrix: Incidence | None) -> Colouring | None:
    """The colouring of a Hessian's pattern, made symmetric and given a diagonal.

    A full row would need a colour per column. So the fullest columns get a colour each, and
    their rows are read from them by symmetry.
    """
    if matrix is None:
        return None
    n = matrix.shape[0]
    identity = csr_array((np.ones(n, bool), (np.arange(n),) * 2), shape=(n, n))
    matrix = csr_array(matrix + matrix.T + identity)
    if (pattern := _pattern(matrix)) is None:
        return None
    degrees = np.diff(pattern.row_starts)
    order = np.argsort(-degrees, kind="stable")
    count = int(np.argmin(np.arange(n + 1) + np.append(degrees[order], 0)))
    rest, colours, rank = np.sort(order[count:]), np.empty(n, int), np.argsort(order)
    colours[order[:count]] = np.arange(count)
    colours[rest] = count + _greedy(matrix[rest][:, rest])
    # Both of a mirrored pair are read from the fuller column, so they are exactly equal.
    mirror = rank[pattern.rows] < rank[pattern.columns]
    rows, columns = np.where(
        mirror, (pattern.columns, pattern.rows), (pattern.rows, pattern.columns)
    )
    return Colouring(pattern, colours, colours[columns], rows)


def derivative(
    fn: Callable[[Array], Array],
    x: Float[Array, " n"],
    colouring: Colouring | None,
    symmetric: bool = False,
) -> Operator:
    """The Jacobian of `fn`, as a diagonal, sparse or dense operator."""
    out, push = jax.linearize(fn, x)
    what = "Hessian" if symmetric else "Jacobian"

    def products(apply: Callable[[Array], Array], colours: Indices, like: Array) -> Array:
        count, seeds = int(colours.max(initial=0)) + 1, table(colours)
        batch = max(1, 2**22 // max(len(x), len(out), 1))  # It bounds the temporaries.

        def one(colour: Array) -> Array:
            return apply((seeds == colour).astype(like.dtype))

        every = jnp.arange(count, dtype=seeds.dtype)
        return jax.vmap(one)(every) if count <= batch else lax.map(one, every, batch_size=batch)

    if colouring is None:
        check_size(len(out), len(x), what)
        if 2 * len(out) < len(x):
            pull = jax.vjp(fn, x)[1]
            return Dense(products(lambda u: pull(u)[0], np.arange(len(out)), out))
        matrix = products(push, np.arange(len(x)), x)
        return DenseSymmetric(matrix) if symmetric else Dense(matrix.T)
    pattern, colours = colouring.pattern, colouring.colours
    if (count := int(colours.max()) + 1) * len(out) > ENTRY_LIMIT:
        raise TooLargeError(
            f"The {what} needs {count:,} products of length {len(out):,}, which is above the "
            f"limit of {ENTRY_LIMIT:,} entries."
        )
    at = colouring.products * len(out) + colouring.rows
    values = take(products(push, colours, x).ravel(), at)
    if pattern == diagonal_pattern(len(x)):
        return Diagonal(values, len(x))
    return (SparseSymmetric if symmetric else Sparse)(pattern, values)
