"""The functions that lineax dispatches on an operator's class, registered once for all."""

from typing import Any

import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array

from .._kernels.arrays import unit_columns
from .arguments import check_dense
from .base import Operator

TAG_TESTS: dict[object, Any] = {
    lx.symmetric_tag: lx.is_symmetric,
    lx.diagonal_tag: lx.is_diagonal,
    lx.tridiagonal_tag: lx.is_tridiagonal,
    lx.lower_triangular_tag: lx.is_lower_triangular,
    lx.upper_triangular_tag: lx.is_upper_triangular,
    lx.positive_semidefinite_tag: lx.is_positive_semidefinite,
    lx.negative_semidefinite_tag: lx.is_negative_semidefinite,
    lx.unit_diagonal_tag: lx.has_unit_diagonal,
}


def _tridiagonal(op: Operator) -> tuple[Array, Array, Array]:
    size = op.shape[0]
    rows = jnp.arange(size)
    if lx.tridiagonal_tag in op.tags:  # Columns three apart do not overlap.
        column = rows % 3
        matrix = op.matmul(unit_columns(3, column, op.dtype).T)
    else:
        check_dense(size, f"the three diagonals of this {type(op).__name__}")
        column, matrix = rows, op.as_matrix()
    return matrix[rows, column], matrix[rows[1:], column[:-1]], matrix[rows[:-1], column[1:]]


for _tag, _test in TAG_TESTS.items():
    _test.register(Operator, lambda op, tag=_tag: tag in op.tags)
for _unchanged in (lx.linearise, lx.materialise, lx.conj):
    _unchanged.register(Operator, lambda op: op)
lx.diagonal.register(Operator, lambda op: op.main_diagonal())
lx.tridiagonal.register(Operator, _tridiagonal)
