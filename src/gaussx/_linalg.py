"""The linear algebra functions: checks on the arguments, then one call into `_factor`."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ._factor.base import Factorization
from ._factor.constrained import precision_form
from ._factor.inverse import invert
from ._factor.iterative.factor import Krylov
from ._factor.iterative.method import Iterative
from ._factor.sparse.factor import OneTriangleError
from ._factor.square_roots import cholesky_of, sqrt_of
from ._factor.table import factor
from ._kernels.arrays import nan_unless, total
from ._kernels.devices import on_any_mesh
from ._operators.arguments import ArrayLike, TooLargeError, promote, shaped
from ._operators.base import Operator, OperatorLike, add_all, as_operator, as_square
from ._operators.compiled import compiled, traceable
from ._operators.declared import psd
from ._operators.kronecker import Kronecker
from ._operators.normalise import diagonal, normalise
from ._operators.symmetry import negligible, skew


def factorize(op: OperatorLike, method: Iterative | None = None) -> Factorization:
    """Factorise the symmetric part of `op`, which is expected to be positive definite.

    Pass the result wherever an operator goes, to pay for the factorisation once. If `op` is
    not positive definite, `ok` is False, and solves and determinants through it are NaN.
    `explain` gives the algorithm and its cost.

    By default it is exact. With `method=Iterative(key)` it uses only products with `op`, and so
    does everything that is computed from the result.

    Example:
        >>> F = gaussx.factorize([[2, 1], [1, 2]])
        >>> print(gaussx.solve(F, [3, 3]), f"{gaussx.logdet(F):.4f}")
        [1. 1.] 1.0986
    """
    if method is not None and not isinstance(method, Iterative):
        raise TypeError(f"`method` must be None or gaussx.Iterative(key), got {method!r}.")
    return _factorize(traceable(op, "op"), method)


@jax.jit
@on_any_mesh
def _factorize(op: OperatorLike, method: Iterative | None) -> Factorization:
    op = promote(as_square(op, "op"))
    if (form := precision_form(op)) is not None and form.constraints is not None:
        raise ValueError(
            "`op` is a constrained covariance, which is singular and has no factorisation. "
            "Give it to MultivariateNormal as it is."
        )
    return factor(op, True) if method is None else Krylov.of(op, method)


@compiled
def solve(op: OperatorLike, b: ArrayLike) -> Float[Array, " n"] | Float[Array, "n k"]:
    """op⁻¹b, for any invertible `op`, and `b` of shape (n,) or (n, k).

    It costs one factorisation, and gives NaN if `op` is singular. Declare a covariance with
    `psd`: that is faster, and Kronecker products plus noise need it to stay structured.

    Example:
        >>> print(gaussx.solve([[2, 1], [0, 1]], [3, 1]))
        [1. 1.]
    """
    op = as_square(op, "op")
    op, b = promote((op, shaped(b, "b", op.shape[:1], (op.shape[0], "k"))))
    F = factor(op, False)
    return nan_unless(F.ok, F.apply_inverse(b if b.ndim == 2 else b[:, None]).reshape(b.shape))


@compiled
def logdet(op: OperatorLike) -> Float[Array, ""]:
    """log |det op|, for any invertible `op`. It costs one factorisation; NaN if singular.

    Example:
        >>> print(f"{gaussx.logdet(gaussx.Kronecker([[2, 1], [1, 2]], jnp.eye(1000))):.1f}")
        1098.6
    """
    F = factor(promote(as_square(op, "op")), False)
    return nan_unless(F.ok, F.log_abs_det())


def inv(op: OperatorLike) -> Operator:
    """op⁻¹ as an operator. It computes nothing until it is used, and `inv(inv(op))` is `op`.

    Each use factorises `op`. For many eager products, take `inv(factorize(op))`.

    Example:
        >>> print(gaussx.inv([[2, 0], [0, 4]]) @ jnp.ones(2))
        [0.5  0.25]
    """
    return invert(as_square(op, "op"))


@compiled
def cholesky(op: OperatorLike) -> Operator:
    """The lower triangular L with LLᵀ = op, for a positive definite `op`.

    L keeps the structure of diagonals, Kronecker products, the block operators, and a
    diagonal plus low rank. Other structures give a dense L, within the dense limit.

    It costs one factorisation.

    Example:
        >>> print(gaussx.cholesky([[4, 2], [2, 2]]).as_matrix())
        [[2. 0.]
         [1. 1.]]
    """
    F = factor(promote(as_square(op, "op")), True)
    return cholesky_of(F).scaled(nan_unless(F.ok, jnp.ones((), F.dtype)))


@compiled
def sqrt(op: OperatorLike) -> Operator:
    """The symmetric S with S² = op, for a positive semi-definite `op`.

    S keeps the structure of diagonals, blocks, Kronecker products and sums with or without
    d·I, and d·I plus low rank. Other structures give a dense S, within the dense limit.

    It costs one factorisation.

    Example:
        >>> print(gaussx.sqrt([[5, 4], [4, 5]]).as_matrix().round(4))
        [[2. 1.]
         [1. 2.]]
    """
    return sqrt_of(factor(promote(as_square(op, "op")), True))


@compiled
def diag(op: OperatorLike) -> Float[Array, " n"]:
    """The main diagonal, in time about linear in what `op` stores.

    Example:
        >>> print(gaussx.diag(gaussx.LowRankUpdate(jnp.eye(2), [1, 2])))
        [2. 5.]
    """
    return diagonal(promote(as_operator(op, "op")))


@compiled
def trace(op: OperatorLike) -> Float[Array, ""]:
    """The sum of the main diagonal of a square `op`, at the cost of `diag`.

    Example:
        >>> print(gaussx.trace(gaussx.Kronecker([[2, 1], [1, 2]], jnp.eye(3))))
        12.0
    """
    return diag(as_square(op, "op")).sum()


@compiled
def diag_inv(op: OperatorLike) -> Float[Array, " n"]:
    """The diagonal of op⁻¹: the marginal variances, if `op` is a precision.

    It costs about one factorisation. `op` must be symmetric and positive definite, or the
    result is NaN; `diag(inv(op))` serves other matrices.

    Example:
        >>> print(gaussx.diag_inv([[2, 1], [1, 1]]).round(4))
        [1. 2.]
    """
    op = promote(as_square(op, "op"))
    F = factor(op, True)
    return nan_unless(F.ok & negligible(_skew_by_parts(op) ** 2), F.inverse_diagonal())


def _skew_by_parts(op: Operator) -> Float[Array, ""]:
    """`skew`, of each Kronecker factor by itself: far cheaper than a product with them all."""
    terms = normalise(op)
    kroneckers = [t for t in terms if isinstance(t, Kronecker) and t.is_square_by_factor]
    others = [t for t in terms if all(t is not kronecker for kronecker in kroneckers)]
    parts = [factor for kronecker in kroneckers for factor in kronecker.factors]
    return total(map(skew, [*parts, *([add_all(others)] if others else [])]))


def explain(op: OperatorLike) -> str:
    """The algorithm at each node of `op`, its cost, and any dense step. It computes nothing.

    Example:
        >>> op = gaussx.add_diagonal(gaussx.Kronecker(jnp.eye(30), jnp.eye(40)), 0.1)
        >>> print(gaussx.explain(gaussx.psd(op)))
        n = 1,200: Kronecker terms on a 30 × 40 grid, by eigenvectors: O(Σnᵢ³ + nΣnᵢ)
    """
    plans: list[str] = []

    def plan(op: Any) -> None:
        op = promote(as_square(op, "op"))
        for reading in (psd(op), op):
            try:
                plans.append("\n".join(factor(reading, False).describe()))
            except TooLargeError as refusal:
                plans.append(f"REFUSED. {refusal}")
            except OneTriangleError as mistake:
                plans.append(str(mistake))

    jax.eval_shape(plan, traceable(op, "op"))
    if plans[0] == plans[1]:
        return plans[0]
    return (
        f"As a covariance (factorize and the Gaussian functions):\n{plans[0]}\n"
        f"As a general matrix (solve, logdet and inv, without gaussx.psd):\n{plans[1]}"
    )
