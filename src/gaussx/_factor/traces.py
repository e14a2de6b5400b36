"""tr(AB) without the product."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._kernels.arrays import nan_unless, total
from .._operators.base import PSD, Operator, Product, Scaled
from .._operators.block_diag import BlockDiag
from .._operators.chain import Chain
from .._operators.dense import Dense
from .._operators.diagonal import Diagonal
from .._operators.entries import entries_at
from .._operators.kronecker import Kronecker
from .._operators.low_rank import Outer
from .._operators.normalise import diagonal, normalise
from .._operators.sparse import holds_sparse
from .._operators.sparsify import as_sparse
from .._operators.toeplitz import Toeplitz
from .base import unwrapped
from .inverse import Inverse
from .table import factor


def trace_of_product(A: Operator, B: Operator) -> Float[Array, ""]:
    """tr(AB) for square operators of one size, term by term."""
    return total(_pair(a, b) for a in _terms(A) for b in _terms(B))


def _terms(op: Operator) -> list[Operator]:
    return normalise(unwrapped(op))


def _pair(a: Operator, b: Operator) -> Array:
    """Try each identity on the pair both ways round, the cheapest first."""
    for identity in (_scaled, _diagonal, _low_rank, _dense, _alike, _sparse, _inverse):
        for first, second in ((a, b), (b, a)):
            if (result := identity(first, second)) is not None:
                return result
    return diagonal(Product(a, b)).sum()


def _scaled(a: Operator, b: Operator) -> Array | None:
    return a.scalar * _pair(a.operator, b) if isinstance(a, Scaled) else None


def _diagonal(a: Operator, b: Operator) -> Array | None:
    return (a.values * diagonal(b)).sum() if isinstance(a, Diagonal) else None


def _low_rank(a: Operator, b: Operator) -> Array | None:
    if not isinstance(a, Outer):
        return None
    weights_are_diagonal = a.core is None or a.core.ndim == 1
    if isinstance(b, Inverse) and b.tags >= PSD and a.V is None and weights_are_diagonal:
        F = factor(b.operator, True)
        return nan_unless(F.ok, a.weigh(F.mahalanobis(a.U)[:, None]).sum())
    return (a.weigh(a.right.T).T * b.matmul(a.U)).sum()


def _dense(a: Operator, b: Operator) -> Array | None:
    return (a.as_matrix() * b.as_matrix().T).sum() if isinstance(a, Dense) else None


def _sparse(a: Operator, b: Operator) -> Array | None:
    if not holds_sparse(a) or (sparse := as_sparse(a)) is None:
        return None
    entries = entries_at(b, sparse.pattern.columns, sparse.pattern.rows)
    return None if entries is None else (sparse.values * entries).sum()


def _alike(a: Operator, b: Operator) -> Array | None:
    match a, b:
        case Kronecker(), Kronecker() if a.is_square_by_factor:
            if [f.shape for f in a.factors] == [f.shape for f in b.factors]:
                return math.prod(map(trace_of_product, a.factors, b.factors))  # pyright: ignore[reportReturnType]
        case BlockDiag(), _ if pair := a.aligned(b):
            return pair[0].add_up(pair[0].map(trace_of_product, pair[1].blocks))
        case Toeplitz(), Toeplitz():
            counts = 2 * jnp.arange(a.shape[0], 0, -1, dtype=a.dtype).at[:1].divide(2)
            return (counts * a.column * b.column).sum()
        case Chain(), _ if isinstance(c := jax.tree.map(jnp.zeros_like, a).merged(b), Chain):
            pairs = (a.diagonal, c.diagonal), (a.lower, c.upper), (a.upper, c.lower)
            return total((x * y.mT).sum() for x, y in pairs)
    return None


def _inverse(a: Operator, b: Operator) -> Array | None:
    if not isinstance(a, Inverse):
        return None
    F = factor(a.operator, False)
    inverse = F.inverse()
    return nan_unless(F.ok, F.inverse_trace(b) if inverse is None else trace_of_product(inverse, b))
