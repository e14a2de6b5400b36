"""Roots for sampling: R with RRᵀ = K, for any positive semi-definite K.

A root need not be square, so the root of a sum is the roots of its terms side by side.
That is why sampling works on structures that have no factorisation.
"""

import math
from collections.abc import Callable
from functools import singledispatch
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._kernels.arrays import nan_unless, rarely, safe_sqrt, total
from .._kernels.derivatives import frozen
from .._kernels.products import dot, kron_apply, tdot
from .._kernels.roots import symmetric_root, update_root
from .._operators.arguments import DENSE_LIMIT
from .._operators.base import PSD, Operator, Scaled, Sum, add_all
from .._operators.block_diag import BlockDiag
from .._operators.congruence import Congruence, Submatrix
from .._operators.declared import Declared
from .._operators.dense import Dense
from .._operators.diagonal import Diagonal
from .._operators.kronecker import Kronecker
from .._operators.low_rank import Outer
from .._operators.normalise import is_dense, normalise, split_low_rank
from .base import Factorization, Root
from .table import SMALL, factor


@singledispatch
def root(op: Operator) -> Root:
    """A root of the symmetric part of `op`. It gives NaN if there is none."""
    terms = normalise(op.symmetric_part())
    outer, rest = split_low_rank(terms)
    if outer is not None and 2 * outer.rank < op.shape[0]:
        return _low_rank_root(outer, rest)
    lazy = len(terms) > 1 and any(term.inverted() for term in terms)
    if outer is not None or (lazy and (op.shape[0] <= SMALL or any(map(is_dense, terms)))):
        return root(factor(op, True))
    if len(terms) > 1:
        return side_by_side([root(term) for term in terms])
    match term := terms[0]:
        case Diagonal():
            return Root(term.size, Diagonal(safe_sqrt(term.values), term.size).matmul)
        case Kronecker() if term.is_square_by_factor:
            return kronecker_root([root(factor) for factor in positive_factors(term)])
        case BlockDiag() if term.is_square_by_block:
            return block_root(term, root)
        case Factorization() | Scaled(operator=Factorization()) | Submatrix():
            return root(term)
        case _ if (precision := term.inverted()) is not None:
            return inverse_root(factor(precision, True))
    F = factor(term, True)
    if F.root() is None and [*map(type, normalise(F.expanded().symmetric_part()))] == [type(term)]:
        return root(Dense(F.checked_matrix("root")))  # Its rule found no simpler form.
    return root(F)


def inverse_root(F: Factorization) -> Root:
    """A root of K⁻¹, from a factorisation of K."""
    R = F.inverse_root()
    if R is None:
        S = root(F)
        R = Root(S.width, lambda z: F.apply_inverse(S.apply(z)))
    return Root(R.width, lambda z: nan_unless(F.ok, R.apply(z)))


def whiten(F: Factorization, b: Float[Array, "n k"]) -> Float[Array, "width k"]:
    """W with WᵀW = bᵀK⁻¹b."""
    R = inverse_root(F)
    return jax.vjp(R.apply, jnp.zeros((R.width, b.shape[1]), b.dtype))[1](b)[0]


def side_by_side(roots: list[Root]) -> Root:
    """The root of a sum of independent parts."""
    *cuts, width = accumulate(R.width for R in roots)

    def apply(z: Array) -> Array:
        return total(R.apply(part) for R, part in zip(roots, jnp.split(z, cuts), strict=True))

    return Root(width, apply)


def kronecker_root(roots: list[Root]) -> Root:
    """The Kronecker product of roots."""
    widths, maps = [R.width for R in roots], [R.apply for R in roots]
    return Root(math.prod(widths), lambda z: kron_apply(maps, widths, z))


def or_dense(F: Factorization, R: Root, singular: Array | None = None) -> Root:
    """`R`, or the symmetric root where K is `singular`; by default, where `F` failed."""
    size = F.shape[0]
    if singular is None and size > DENSE_LIMIT:
        return Root(R.width, lambda z: nan_unless(F.ok, R.apply(z)))

    def apply(z: Array) -> Array:
        return rarely(
            ~F.ok if singular is None else singular,
            lambda: dot(symmetric_root(F.as_matrix()), z[:size]),
            lambda: R.apply(z),
        )

    return Root(R.width, apply)


def definite_sign(op: Operator) -> Int[Array, ""]:
    """−1 if `op` could be negative definite, else 1."""
    return jnp.where(frozen(op).main_diagonal().sum() < 0, -1, 1)


def positive_factors(op: Kronecker) -> list[Operator]:
    """The factors with their signs moved into one, since (−A) ⊗ (−B) = A ⊗ B."""
    unsure = [i for i, factor in enumerate(op.factors) if not factor.tags >= PSD]
    factors = list(op.factors)
    for i in unsure[1:]:
        sign = definite_sign(factors[i]).astype(op.dtype)
        factors[i], factors[unsure[0]] = factors[i].scaled(sign), factors[unsure[0]].scaled(sign)
    return factors


def _low_rank_root(outer: Outer, rest: list[Operator]) -> Root:
    (size, rank), U = outer.U.shape, outer.U
    base = add_all(rest or [Diagonal(jnp.zeros((), outer.dtype), size)])
    R = root(base)
    if outer.core is None:
        return side_by_side([R, Root(rank, lambda z: dot(U, z))])
    core, F = outer.core, factor(base, True)

    def signed(z: Array) -> Array:
        # (I + U T UᵀB⁻¹) R, which is smooth in the weights through zero.
        x = R.apply(z[: R.width])
        T = update_root(F.gram(U), outer.core_matrix())
        return x + dot(U, dot(T, tdot(U, F.apply_inverse(x))))

    def weighted(z: Array) -> Array:
        if core.ndim == 1:
            return dot(U, safe_sqrt(core)[:, None] * z)
        # UCUᵀ can be semi-definite where C is not. With U = QS for orthonormal Q, SCS then is.
        S = symmetric_root(tdot(U, U))
        return dot(U, dot(jnp.linalg.pinv(S), dot(symmetric_root(dot(dot(S, core), S)), z)))

    apart = side_by_side([R, Root(rank, weighted)])
    return Root(apart.width, lambda z: rarely(~F.ok, lambda: apart.apply(z), lambda: signed(z)))


def block_root(op: BlockDiag, root_of: Callable[[Any], Root]) -> Root:
    """The block diagonal matrix of `root_of` each block."""
    widths: list[int] = []
    op.map(lambda block: widths.append(root_of(block).width))

    def apply(z: Array) -> Array:
        return op.join(op.map(lambda block, z: root_of(block).apply(z), op.split(z, widths)))

    return Root(sum(widths) * (1 if op.stack is None else op.stack[0]), apply)


@root.register
def _(op: Factorization) -> Root:
    return op.root() or root(op.expanded())


@root.register
def _(op: Declared) -> Root:
    return root(op.operator)


@root.register
def _(op: Scaled) -> Root:
    if not op.operator.tags >= PSD:
        return root.dispatch(Operator)(op)
    R = root(op.operator)
    return Root(R.width, lambda z: safe_sqrt(op.scalar) * R.apply(z))


@root.register
def _(op: Sum) -> Root:
    # Merging would turn a sum of lazy covariances into one large dense matrix.
    if op.tags >= PSD:
        return side_by_side([root(part) for part in op.parts])
    return root.dispatch(Operator)(op)


@root.register
def _(op: Congruence) -> Root:
    R = root(op.K)
    return Root(R.width, lambda z: op.A.matmul(R.apply(z)))


@root.register
def _(op: Submatrix) -> Root:
    R = root(op.parent)
    return Root(R.width, lambda z: R.apply(z)[op.idx])
