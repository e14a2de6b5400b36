"""Outer products, traces, identities and float types."""

import operator
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from .._factor.traces import trace_of_product
from .._kernels.arrays import sym
from .._kernels.products import dot
from .._operators.arguments import ArrayLike, as_float, promote, shaped
from .._operators.base import SYMMETRIC, Operator, OperatorLike, Product, as_operator
from .._operators.compiled import compiled
from .._operators.congruence import Congruence
from .._operators.diagonal import Diagonal
from .._operators.low_rank import LowRankUpdate
from ._values import Value, as_value, square_values

T = TypeVar("T")


@compiled
def add_outer(A: OperatorLike, x: ArrayLike, y: ArrayLike | None = None) -> Value:
    """A + xyᵀ, where `y` defaults to `x`.

    All are scalars, or the shapes are (n, m), (n,) and (m,). An operator `A` gives a
    `LowRankUpdate`, which computes nothing.

    Example:
        >>> print(gaussx.messages.add_outer(1, 2, 3))
        7.0
    """
    A = as_value(A, "A")
    if len(A.shape) not in (0, 2):
        raise ValueError(f"`A` must be a scalar or a matrix, got shape {A.shape}.")
    right = shaped(x if y is None else y, "x" if y is None else "y", A.shape[1:])
    A, left, right = promote((A, shaped(x, "x", A.shape[:1]), right))
    if isinstance(A, Operator):
        return LowRankUpdate(A, left, V=None if y is None else right)
    return A + jnp.outer(left, right).reshape(A.shape)


@compiled
def trace_product(A: OperatorLike, B: OperatorLike) -> Float[Array, ""]:
    """tr(AB), for two scalars or two square matrices of one size, without forming AB.

    It costs O(n²) for arrays, and keeps the structure that two operators share.

    Example:
        >>> print(gaussx.messages.trace_product([[1, 2], [3, 4]], [[5, 6], [7, 8]]))
        69.0
    """
    a, b = square_values(A=A, B=B)
    return trace_of_product(as_operator(a), as_operator(b)) if a.shape else a * b


@compiled
def scaled_outer(v: OperatorLike, a: OperatorLike) -> Value:
    """v a vᵀ.

    `v` is a scalar, a vector, or an n×k matrix or operator. `a` is a scalar, or k×k. For a
    vector and a scalar, the result is symmetric to the last bit. An operator in either place
    gives an operator, which computes nothing.

    Example:
        >>> print(gaussx.messages.scaled_outer([1, 2], 3))
        [[ 3.  6.]
         [ 6. 12.]]
    """
    v, a = promote((as_value(v, "v"), as_value(a, "a")))
    if len(v.shape) > 2 or (a.shape and a.shape != v.shape[1:] * 2):
        raise ValueError(
            "`a` must be a scalar, or k×k for an n×k `v`; "
            f"got shapes {v.shape} for `v` and {a.shape} for `a`."
        )
    if not isinstance(v, Operator) and not isinstance(a, Operator):
        if v.ndim == 0:
            return a * v * v
        if v.ndim == 1:  # Not a·vᵢ·vⱼ, which XLA is free to reorder.
            lower = jnp.tri(len(v), dtype=bool)
            return a * jnp.where(lower, v[:, None], v) * jnp.where(lower, v, v[:, None])
        return dot(dot(v, a), v.T) if a.ndim else a * sym(dot(v, v.T))
    left = as_operator(v)
    middle = as_operator(a) if a.shape else Diagonal(jnp.asarray(a), left.shape[1])
    return Congruence(left, middle) if middle.tags >= SYMMETRIC else Product(left, middle, left.T)


def diageye(n: int, dtype: DTypeLike | None = None) -> Operator:
    """The n×n identity, in O(1) memory. With no `dtype`, it adopts that of what it meets.

    Example:
        >>> print(gaussx.solve(4 * gaussx.messages.diageye(2), [1, 2]))
        [0.25 0.5 ]
    """
    if (n := operator.index(n)) < 0:
        raise ValueError(f"`n` must not be negative, got {n}.")
    return Diagonal(as_float(1.0 if dtype is None else jnp.ones((), dtype), "dtype"), n)


def promote_cluster(cluster: T, *inputs: Any) -> T:
    """`cluster`, with each float leaf in the common float type of it and of all `inputs`.

    Each argument is any pytree. Other leaves, such as integers, stay as they are and have no say.

    It costs at most one pass over the leaves.

    Example:
        >>> message = {"mean": jnp.zeros(2, "float32"), "count": 3}
        >>> promoted = gaussx.messages.promote_cluster(message, jnp.ones(1, "float64"))
        >>> print(promoted["mean"].dtype, promoted["count"])
        float64 3
    """

    def is_float(leaf: Any) -> bool:
        return eqx.is_array_like(leaf) and jnp.issubdtype(jnp.result_type(leaf), jnp.floating)

    dtype = jnp.result_type(1.0, *filter(is_float, jax.tree.leaves((cluster, inputs))))
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype) if is_float(leaf) else leaf, cluster)
