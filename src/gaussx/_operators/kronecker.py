"""Kronecker products and sums."""

import math
from functools import reduce
from itertools import combinations

import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Float, Int

from .._kernels.arrays import nan_unless, total
from .._kernels.products import kron_apply
from .alias import Alias
from .base import (
    DIAGONAL,
    SYMMETRIC,
    Operator,
    OperatorLike,
    Sum,
    Symmetrised,
    Tags,
    as_operator,
    as_square,
    shared_tags,
)
from .diagonal import Diagonal, is_scalar
from .symmetry import negligible, skew


class Kronecker(Operator):
    """factors[0] ⊗ factors[1] ⊗ …, in the order of `jnp.kron`.

    A factorisation costs one per factor. With d·I added, or a second Kronecker product,
    it costs one eigendecomposition per factor. A product or a solve then costs O(n Σnᵢ).

    Factors of size nᵢ give size n = Πnᵢ.

    Example:
        >>> op = gaussx.Kronecker([[2, 1], [1, 2]], [[3, 1], [1, 2]])
        >>> print(op @ jnp.ones(4))
        [12.  9. 12.  9.]
    """

    factors: tuple[Operator, ...]

    def __init__(self, *factors: OperatorLike):
        if len(factors) < 2:
            raise ValueError(
                f"Kronecker needs two or more factors, got {len(factors)}. Unpack a list with *."
            )
        parts = [as_operator(factor, f"factors[{i}]") for i, factor in enumerate(factors)]
        self.factors = tuple(
            g for f in parts for g in (f.factors if isinstance(f, Kronecker) else [f])
        )

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = zip(*(factor.shape for factor in self.factors), strict=True)
        return math.prod(rows), math.prod(columns)

    @property
    def is_square_by_factor(self) -> bool:
        return all(factor.shape[0] == factor.shape[1] for factor in self.factors)

    @property
    def tags(self) -> Tags:
        shared = shared_tags(*self.factors) - {lx.negative_semidefinite_tag}
        return shared if shared >= DIAGONAL else shared - {lx.tridiagonal_tag}

    def matmul(self, x: Float[Array, "m k"]) -> Float[Array, "n k"]:
        return kron_apply([f.matmul for f in self.factors], [f.shape[1] for f in self.factors], x)

    def transpose(self) -> Operator:
        return Kronecker(*(factor.T for factor in self.factors))

    def as_matrix(self) -> Float[Array, "n m"]:
        return reduce(jnp.kron, (factor.as_matrix() for factor in self.factors)).astype(self.dtype)

    def main_diagonal(self) -> Float[Array, " n"]:
        if not self.is_square_by_factor:
            return super().main_diagonal()
        return reduce(jnp.kron, (factor.main_diagonal() for factor in self.factors))

    def rows(self, idx: Int[Array, " r"]) -> Float[Array, "r m"]:
        indices = jnp.unravel_index(idx, [factor.shape[0] for factor in self.factors])
        parts = (factor.rows(i) for factor, i in zip(self.factors, indices, strict=True))
        return reduce(jax.vmap(jnp.kron), parts)

    def entries(self, rows: Int[Array, " r"], columns: Int[Array, " c"]) -> Float[Array, "r c"]:
        result = jnp.ones((len(rows), len(columns)), self.dtype)
        for factor in reversed(self.factors):
            (rows, i), (columns, j) = (
                divmod(rows, factor.shape[0]),
                divmod(columns, factor.shape[1]),
            )
            result = result * factor.entries(i, j)
        return result

    def scaled(self, scalar: Float[Array, ""]) -> Operator:
        # An identity factor takes the scalar for free, and leaves the others as they were.
        at = next((i for i, factor in enumerate(self.factors) if is_scalar(factor)), 0)
        return Kronecker(*(f.scaled(scalar) if i == at else f for i, f in enumerate(self.factors)))

    def symmetric_part(self) -> Operator:
        """The product of the factors' symmetric parts, which is exact if all but one are."""
        if not self.is_square_by_factor:
            return Symmetrised(self)
        result = Kronecker(*(factor.symmetric_part() for factor in self.factors))
        doubtful = [factor for factor in self.factors if not factor.tags >= SYMMETRIC]
        if len(doubtful) < 2:
            return result
        error = total(a * b for a, b in combinations(map(skew, doubtful), 2))
        return result.scaled(nan_unless(negligible(error), jnp.ones((), self.dtype)))

    def inverted(self) -> Operator | None:
        inverses = [factor.inverted() for factor in self.factors]
        if all(inverse is None for inverse in inverses):
            return None
        for i, factor in enumerate(self.factors):
            if isinstance(factor, Diagonal) and factor.is_scalar:
                inverses[i] = Diagonal(1 / factor.values, factor.size)
        known = [inverse for inverse in inverses if inverse is not None]
        return Kronecker(*known) if len(known) == len(inverses) else None


class KroneckerSum(Alias):
    """A ⊗ I + I ⊗ B, for square A and B. Nest it for more axes.

    A factorisation costs one eigendecomposition of each, also with d·I added.

    Sizes a and b give size ab.

    Example:
        >>> op = gaussx.KroneckerSum([[2, 1], [1, 2]], [[3, 1], [1, 2]])
        >>> print(gaussx.diag(op))
        [5. 4. 5. 4.]
    """

    A: Operator
    B: Operator

    def __init__(self, A: OperatorLike, B: OperatorLike):
        self.A, self.B = as_square(A, "A"), as_square(B, "B")

    @property
    def shape(self) -> tuple[int, int]:
        size = self.A.shape[0] * self.B.shape[0]
        return size, size

    @property
    def tags(self) -> Tags:
        shared = shared_tags(self.A, self.B) - {lx.unit_diagonal_tag}
        return shared if shared >= DIAGONAL else shared - {lx.tridiagonal_tag}

    def expanded(self) -> Sum:
        def summands(op: Operator) -> tuple[Operator, ...]:
            return op.expanded().parts if isinstance(op, KroneckerSum) else (op,)

        left, right = (Diagonal(jnp.ones((), self.dtype), op.shape[0]) for op in (self.A, self.B))
        return Sum(
            *(Kronecker(part, right) for part in summands(self.A)),
            *(Kronecker(left, part) for part in summands(self.B)),
        )

    def transpose(self) -> Operator:
        return KroneckerSum(self.A.T, self.B.T)
