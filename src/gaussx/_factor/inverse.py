"""The inverse as an operator."""

import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Float

from .._kernels.arrays import nan_unless
from .._operators.base import DIAGONAL, SYMMETRIC, Operator, Scaled, Tags
from .._operators.block_diag import BlockDiag
from .._operators.declared import psd, undeclared
from .._operators.diagonal import Diagonal
from .._operators.kronecker import Kronecker
from .._operators.normalise import normalise
from .._operators.symmetry import negligible, skew
from .base import Factorization
from .table import factor


class Inverse(Operator):
    """operator⁻¹. It holds only `operator`, and factorises that when it is applied."""

    operator: Operator
    template = "inv({})"

    @property
    def shape(self) -> tuple[int, int]:
        return self.operator.shape

    @property
    def tags(self) -> Tags:
        tags = self.operator.tags - {lx.unit_diagonal_tag}
        return tags if tags >= DIAGONAL else tags - {lx.tridiagonal_tag}

    def matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        F = factor(self.operator, False)
        return nan_unless(F.ok, F.apply_inverse(x))

    def transpose(self) -> Operator:
        return Inverse(self.operator.T)

    def as_matrix(self) -> Float[Array, "n n"]:
        F = factor(self.operator, False)
        return nan_unless(F.ok, F.inverse_matrix())

    def main_diagonal(self) -> Float[Array, " n"]:
        F = factor(self.operator, False)
        return nan_unless(F.ok, F.inverse_diagonal())

    def terms(self) -> list[Operator] | None:
        definite = lx.positive_semidefinite_tag in self.tags
        op = self.operator
        op, ok = (op.expanded(), op.ok) if isinstance(op, Factorization) else (op, jnp.array(True))
        match normalise(op):
            case [Diagonal() as D]:
                ok &= (D.values > 0).all() if definite else (D.values != 0).all()
                inverse = Diagonal(1 / D.values, D.size)
            case [BlockDiag() as B] if B.is_square_by_block:
                inverse = B.map_blocks(lambda block: invert(psd(block) if definite else block))
            case [term] if (inverse := term.inverted()) is not None:
                pass
            case _:
                return None
        return [inverse.scaled(nan_unless(ok, jnp.ones((), self.dtype)))]

    def symmetric_part(self) -> Operator:
        """The inverse of the symmetric part, which is the same thing to second order."""
        if self.tags >= SYMMETRIC:
            return Inverse(self.operator.symmetric_part())
        valid = negligible(skew(self.operator) ** 2)
        one = nan_unless(valid, jnp.ones((), self.dtype))
        return Inverse(Scaled(self.operator.symmetric_part(), one))

    def inverted(self) -> Operator:
        return self.operator


def invert(op: Operator) -> Operator:
    """op⁻¹, taken inside the structures that allow it. It factorises nothing."""
    if (inner := undeclared(op).inverted()) is not None and not isinstance(op, Kronecker):
        return inner
    match op:
        case Kronecker() if op.is_square_by_factor:
            return Kronecker(*map(invert, op.factors))
        case BlockDiag() if op.is_square_by_block:
            return op.map_blocks(invert)
    return Inverse(op)


def inverse_of(F: Factorization) -> Operator:
    """K⁻¹ in its most structured form, from a factorisation of K."""
    inverse = F.inverse()
    return Inverse(F) if inverse is None else inverse
