"""Scaling that keeps a pytree's structure, by changing the leaves that carry its scale."""

import copy
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax.core import Tracer
from jaxtyping import Array

from .._factor.inverse import Inverse
from .._gaussian.natural import GaussianExpFam
from .._operators.arguments import ArrayLike, as_float, shaped
from .._operators.base import PSD, SYMMETRIC, Product, Scaled, Sum, Symmetrised, as_operator
from .._operators.block import Block
from .._operators.block_diag import BlockDiag
from .._operators.chain import BlockTriDiag, Chain
from .._operators.congruence import Congruence, Submatrix
from .._operators.declared import Declared
from .._operators.dense import Dense
from .._operators.diagonal import Diagonal
from .._operators.kronecker import Kronecker, KroneckerSum
from .._operators.low_rank import LowRankUpdate, Outer
from .._operators.sparse import Sparse
from .._operators.toeplitz import Toeplitz

T = TypeVar("T")

_LINEAR_IN: dict[type, tuple[str, ...]] = {
    Dense: ("matrix",),
    Diagonal: ("values",),
    Sparse: ("values",),
    Toeplitz: ("column",),
    Chain: ("diagonal", "lower", "upper"),
    BlockTriDiag: ("diagonal", "sub_diagonal"),
    LowRankUpdate: ("base", "d"),
    Outer: ("core",),
    KroneckerSum: ("A", "B"),
    BlockDiag: ("blocks",),
    Block: ("blocks",),
    Sum: ("parts",),
    Scaled: ("scalar",),
    Symmetrised: ("operator",),
    Declared: ("operator",),
    Submatrix: ("parent",),
    Congruence: ("K",),
    GaussianExpFam: ("eta1", "eta2"),
    lx.MatrixLinearOperator: ("matrix",),
    lx.PyTreeLinearOperator: ("pytree",),
    lx.DiagonalLinearOperator: ("diagonal",),
    lx.TridiagonalLinearOperator: ("diagonal", "lower_diagonal", "upper_diagonal"),
    lx.AddLinearOperator: ("operator1", "operator2"),
    lx.MulLinearOperator: ("scalar",),
    lx.DivLinearOperator: ("operator",),
    lx.NegLinearOperator: ("operator",),
    lx.TaggedLinearOperator: ("operator",),
    lx.ComposedLinearOperator: ("operator1",),
}
"""For each class, the fields that it is jointly linear in."""

_SIGNS = frozenset({lx.positive_semidefinite_tag, lx.negative_semidefinite_tag})


def _scale(alpha: Array, negative: bool, A: Any) -> Any:
    """`negative` says that `alpha` is known to be below zero."""

    def each(tree: Any, alpha: Array = alpha) -> Any:
        def is_leaf(node: Any) -> bool:
            return isinstance(node, eqx.Module)

        return jax.tree.map(lambda x: _scale(alpha, negative, x), tree, is_leaf=is_leaf)

    if not isinstance(A, eqx.Module):
        A = as_float(A, "A")
        return A * jax.lax.full_like(A, alpha, shape=())  # A weakly typed leaf stays so.
    if isinstance(A, Inverse):
        return eqx.tree_at(lambda A: A.operator, A, each(A.operator, 1 / alpha))
    if isinstance(A, Kronecker | Product):
        at = next((i for i, factor in enumerate(A.factors) if not factor.tags >= PSD), 0)
        return eqx.tree_at(lambda A: A.factors[at], A, each(A.factors[at]))
    fields = next((_LINEAR_IN[cls] for cls in type(A).__mro__ if cls in _LINEAR_IN), None)
    tags = getattr(A, "declared", None) or vars(A).get("tags", frozenset())
    if fields is None or lx.unit_diagonal_tag in tags:
        return as_operator(A, "A") * alpha
    if tags & _SIGNS:
        if negative:
            return _scale(alpha, negative, _without_sign(A, tags - _SIGNS | SYMMETRIC))
        alpha = alpha * jnp.where(alpha < 0, jnp.nan, 1.0)
    changes = {name: each(getattr(A, name), alpha) for name in fields}
    if isinstance(A, LowRankUpdate | Outer) and changes[fields[-1]] is None:
        if A.V is not None:
            changes["V"] = each(A.V)
        elif negative:
            changes[fields[-1]] = each(jnp.ones(A.U.shape[:-2] + A.U.shape[-1:], A.U.dtype))
        else:
            changes["U"] = each(A.U, jnp.sqrt(alpha))
    return _replace(A, **changes)


def _replace(A: T, /, **changes: Any) -> T:
    """A copy with those fields changed. Static ones too, which `eqx.tree_at` cannot reach."""
    A = copy.copy(A)
    for name, value in changes.items():
        object.__setattr__(A, name, value)
    return A


def _without_sign(A: Any, tags: frozenset[object]) -> Any:
    return _replace(A, **{"declared" if isinstance(A, Declared) else "tags": tags})


def scale(alpha: ArrayLike, A: T) -> T:
    """alpha · A, with the type, dtype and pytree structure of `A`.

    So the result can be a `scan` carry, and under `jit` it reuses the buffers of a donated
    `A`. `A` is an array, an operator or a `GaussianExpFam`.

    Some pytrees say by their structure that they are semi-definite: `psd(op)`, and a
    `LowRankUpdate` with no `d`. A concrete negative `alpha` drops that claim, which changes
    the structure once; a traced negative one gives NaN. An operator with no leaf to scale,
    such as a factorisation, gains a scalar.

    It costs at most one pass over the leaves.

    Example:
        >>> op = gaussx.Kronecker([[2, 1], [1, 2]], jnp.eye(3))
        >>> jax.tree.structure(gaussx.messages.scale(0.5, op)) == jax.tree.structure(op)
        True
    """
    scalar = shaped(alpha, "alpha", ())
    negative = not isinstance(alpha, Tracer) and bool(np.asarray(alpha) < 0)
    return _scale(scalar, negative, A)


def negate(A: T) -> T:
    """−A, as `scale(-1, A)` gives it.

    It costs at most one pass over the leaves.

    Example:
        >>> print(gaussx.messages.negate(gaussx.Toeplitz([2, 1])).column)
        [-2. -1.]
    """
    return scale(-1.0, A)
