"""Arrays and lineax's operators, as gaussx operators."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from .arguments import as_float, unbatched
from .base import (
    LOWER,
    PSD,
    SYMMETRIC,
    UPPER,
    Operator,
    Product,
    Scaled,
    Sum,
    Tags,
    as_operator,
)
from .chain import Chain
from .contract import TAG_TESTS
from .declared import Declared
from .dense import Dense
from .diagonal import Diagonal
from .sparse import from_library


class Foreign(Operator):
    """A lineax operator that gaussx knows only by its products."""

    arrays: list[Array]
    unit: Float[Array, ""]
    """Carries the float type, which gaussx may raise above the one `original` needs."""
    layout: Any = eqx.field(static=True)
    sizes: tuple[int, int] = eqx.field(static=True)

    def __init__(self, op: lx.AbstractLinearOperator):
        leaves, tree = jax.tree.flatten(op)
        self.arrays = [jnp.asarray(leaf) for leaf in leaves if eqx.is_array(leaf)]
        self.unit = jnp.ones((), jnp.result_type(*jax.tree.leaves(op.in_structure())))
        static = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)
        self.layout = tree, static, tuple(array.dtype for array in self.arrays)
        self.sizes = op.out_size(), op.in_size()

    @property
    def original(self) -> lx.AbstractLinearOperator:
        tree, static, dtypes = self.layout
        arrays = (array.astype(dtype) for array, dtype in zip(self.arrays, dtypes, strict=True))
        return tree.unflatten([next(arrays) if leaf is None else leaf for leaf in static])

    @property
    def shape(self) -> tuple[int, int]:
        return self.sizes

    def matmul(self, x: Float[Array, "m k"]) -> Float[Array, "n k"]:
        op = self.original
        flat, unravel = ravel_pytree(jax.tree.map(jnp.zeros_like, op.in_structure()))

        def column(v: Array) -> Array:
            return ravel_pytree(op.mv(unravel(v.astype(flat.dtype))))[0].astype(x.dtype)

        return jax.vmap(column, 1, 1)(x)

    def transpose(self) -> Operator:
        return as_operator(self.original.T)


def _chain(op: lx.AbstractLinearOperator) -> Chain:
    diagonal, lower, upper = (as_float(band, "op")[:, None, None] for band in lx.tridiagonal(op))
    return Chain(diagonal, lower, upper)


def _with_tags(op: Operator, has: Callable[[object], bool]) -> Operator:
    tags: Tags = frozenset(filter(has, TAG_TESTS))
    if not tags or op.shape[0] != op.shape[1]:
        return op
    size = op.shape[0]
    if lx.diagonal_tag in tags:
        op = Diagonal(op.matmul(jnp.ones((size, 1), op.dtype))[:, 0], size)
    elif lx.tridiagonal_tag in tags and size > 1:
        op = _chain(Declared(op, frozenset({lx.tridiagonal_tag})))
    elif isinstance(op, Dense) and tags & (LOWER | UPPER):
        op = Dense(op.matrix, tags & (LOWER | UPPER))
    if tags & {lx.positive_semidefinite_tag, lx.negative_semidefinite_tag}:
        tags |= SYMMETRIC
    tags &= PSD | LOWER | UPPER
    return op if op.tags >= tags else Declared(op, tags)


def _adapt(op: Any, name: str = "op") -> Operator:
    match op:
        case lx.MatrixLinearOperator():
            return _with_tags(Dense(as_float(op.matrix, name)), op.tags.__contains__)
        case lx.TaggedLinearOperator():
            return _with_tags(as_operator(op.operator, name), op.tags.__contains__)
        case lx.DiagonalLinearOperator():
            is_vector = eqx.is_array(op.diagonal) and len(unbatched(op.diagonal, 1)) == 1
            return Diagonal(as_float(op.diagonal if is_vector else lx.diagonal(op), name))
        case lx.IdentityLinearOperator() if op.in_size() == op.out_size():
            one = jnp.ones((), jnp.result_type(*jax.tree.leaves(op.in_structure())))
            return Declared(Diagonal(as_float(one, name), op.in_size()), PSD)
        case lx.TridiagonalLinearOperator():
            return _chain(op)
        case lx.AddLinearOperator():
            return Sum(as_operator(op.operator1, name), as_operator(op.operator2, name))
        case lx.MulLinearOperator():
            return Scaled(as_operator(op.operator, name), as_float(op.scalar, name))
        case lx.DivLinearOperator():
            return as_operator(op.operator, name) / op.scalar
        case lx.NegLinearOperator():
            return -as_operator(op.operator, name)
        case lx.ComposedLinearOperator():
            return Product(as_operator(op.operator1, name), as_operator(op.operator2, name))
        case lx.PyTreeLinearOperator():
            return _with_tags(Dense(as_float(op.as_matrix(), name)), op.tags.__contains__)
        case lx.AbstractLinearOperator():
            return _with_tags(Foreign(op), lambda tag: TAG_TESTS[tag](op))
    if (sparse := from_library(op)) is not None:
        return sparse
    if isinstance(op, eqx.Module):
        raise TypeError(
            f"`{name}` must be an operator or a matrix, got {type(op).__name__}. "
            "The covariance of a distribution is its `cov_operator`."
        )
    matrix = as_float(op, name)
    if matrix.ndim != 2:
        hint = "For a batch, use jax.vmap; for blocks, BlockDiag.stacked."
        if matrix.ndim < 2:
            hint = "For a diagonal, use gaussx.Diagonal."
        raise ValueError(f"`{name}` must have shape (n, m), got {matrix.shape}. {hint}")
    return Dense(matrix)


as_operator.register(object, _adapt)
as_operator.register(Operator, lambda op, name="op": op)
