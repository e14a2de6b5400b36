"""The Cholesky factor and the symmetric root: structured if the kind has one, else dense."""

from .._operators.base import Operator
from .base import Factorization
from .dense import Cholesky


def cholesky_of(F: Factorization) -> Operator:
    """The lower triangular L with LLᵀ = K."""
    return F.cholesky() or Cholesky.of(F.checked_matrix("Cholesky factor")).cholesky()


def sqrt_of(F: Factorization) -> Operator:
    """The positive semi-definite S with S² = K."""
    return F.sqrt() or Cholesky.of(F.checked_matrix("symmetric root")).sqrt()
