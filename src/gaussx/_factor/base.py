"""What every factorisation offers, and the derivatives that most kinds share."""

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._kernels.arrays import epsilon, probe, sym
from .._kernels.derivatives import frozen, implicit
from .._kernels.products import dot
from .._operators.alias import Alias
from .._operators.arguments import check_dense
from .._operators.base import PSD, Operator, Scaled, Tags, add_all
from .._operators.congruence import rescale
from .._operators.method import method_of
from .._operators.normalise import expand


class Root(NamedTuple):
    """A matrix R of `width` columns, by its product. If z is white, Rz has covariance RRᵀ."""

    width: int
    apply: Callable[[Float[Array, "width k"]], Float[Array, "n k"]]


class Factorization(Alias):
    """A factorised matrix K, from `factorize`. It is accepted wherever an operator is.

    It is a pytree, so it crosses `jit` and `scan` boundaries, and gradients flow through it
    to the operator it came from. Its leaves depend on each other, so do not train them:
    train the operator, and factorise inside the loss.

    A new kind gives `expanded`, `apply_inverse` and `log_abs_det`; the other methods have
    defaults. None of them need look at `ok`: the public functions turn that into NaN.

    Attributes:
        ok: A boolean array. False if K is not positive definite to working precision.

    Example:
        >>> print(gaussx.factorize([[2, 1], [1, 2]]).ok, gaussx.factorize([[1, 2], [2, 1]]).ok)
        True False
    """

    ok: Bool[Array, ""]
    definite: bool = eqx.field(static=True, default=True, kw_only=True)
    """False for the factorisations of general matrices, which stay inside `solve`."""

    @abc.abstractmethod
    def apply_inverse(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """K⁻¹b."""

    @abc.abstractmethod
    def log_abs_det(self) -> Float[Array, ""]:
        """log |det K|."""

    def mahalanobis(self, b: Float[Array, "n k"]) -> Float[Array, " k"]:
        """bᵀK⁻¹b for each column."""
        return (b * self.apply_inverse(b)).sum(0)

    def mahalanobis_plus_logdet(self, b: Float[Array, "n k"]) -> Float[Array, " k"]:
        """bᵀK⁻¹b + log |det K| for each column. A kind may share work between the two."""
        return self.mahalanobis(b) + self.log_abs_det()

    def gram(self, U: Float[Array, "n k"]) -> Float[Array, "k k"]:
        """UᵀK⁻¹U, for a symmetric K. Its gradient takes one n×k×k product, not two."""

        def rule(at: tuple[Factorization, Array], moving: tuple[Factorization, Array]) -> Array:
            (F, U), (G, V) = at, moving
            return sym(dot(U.T, F.apply_inverse(2 * V) + G.apply_inverse(U)))

        return implicit(lambda at: at[0]._gram(at[1]), rule, (self, U))

    def _gram(self, U: Float[Array, "n k"]) -> Float[Array, "k k"]:
        return sym(dot(self.apply_inverse(U).T, U))

    def inverse(self) -> Operator | None:
        """K⁻¹ in terms of simpler operators, if it has such a form."""
        return None

    def inverse_matrix(self) -> Float[Array, "n n"]:
        """K⁻¹, dense."""
        if (inverse := self.inverse()) is not None:
            return inverse.as_matrix()
        return self.apply_inverse(jnp.eye(self.shape[0], dtype=self.dtype))

    def inverse_diagonal(self) -> Float[Array, " n"]:
        """The diagonal of K⁻¹."""
        if (inverse := self.inverse()) is not None:
            return inverse.main_diagonal()
        return self.diagonal_by_columns(self.apply_inverse)

    def inverse_trace(self, term: Operator) -> Float[Array, ""]:
        """tr(K⁻¹ term), for a term that is not diagonal, low rank or dense."""
        return self.diagonal_by_columns(lambda x: self.apply_inverse(term.matmul(x))).sum()

    def root(self) -> Root | None:
        """R with RRᵀ = K, if this kind has a better one than its operator's terms give."""
        return None

    def inverse_root(self) -> Root | None:
        """R with RRᵀ = K⁻¹, if this kind has a better one than K⁻¹ times a root of K."""
        return None

    def cholesky(self) -> Operator | None:
        """The Cholesky factor, if it has structure."""
        return None

    def sqrt(self) -> Operator | None:
        """The symmetric root, if it has structure."""
        return None

    def describe(self) -> list[str]:
        """The lines that `explain` prints."""
        return self.node(type(self).__name__)

    def node(self, text: str, *children: Sequence[str]) -> list[str]:
        """One line of `describe`, with those of the parts indented below it."""
        return [f"n = {self.shape[0]:,}: {text}", *(f"  {line}" for c in children for line in c)]

    def checked_matrix(self, purpose: str) -> Float[Array, "n n"]:
        """K as a dense matrix, if its size allows."""
        if method_of(self) is not None:
            raise ValueError(
                f"Iterative gives no {purpose}, which would be dense. MultivariateNormal.sample "
                "needs none. Pass op.as_matrix() to go dense on purpose."
            )
        check_dense(self.shape[0], f"the {purpose} of this operator")
        return self.as_matrix()

    @property
    def template(self) -> str:
        return f"Factorization(ok={{}}, kind={type(self).__name__!r})"

    @property
    def rank(self) -> int:
        """The dimension of the space that a Gaussian with this covariance lives in."""
        return self.shape[0]

    @property
    def tags(self) -> Tags:
        return PSD if self.definite else frozenset()

    def terms(self) -> None:
        return None

    def rescaled(self, scales: Float[Array, " n"]) -> Operator | None:
        return rescale(self.expanded(), scales)

    def transpose(self) -> Operator:
        return self if self.definite else self.expanded().T

    def symmetric_part(self) -> Operator:
        return self if self.definite else self.expanded().symmetric_part()


class Frozen(Factorization):
    """A factorisation of a symmetric K whose factors are never differentiated.

    Derivatives come from identities in K itself, so they cost less than differentiating the
    algorithm, and they hold where its factors are not smooth.
    """

    @abc.abstractmethod
    def _solve(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]: ...

    @abc.abstractmethod
    def _logdet(self) -> Float[Array, ""]: ...

    @abc.abstractmethod
    def _logdet_rule(self, moving: "Frozen") -> Float[Array, ""]:
        """tr(K⁻¹ moving), in which K⁻¹ must itself be differentiable."""

    def _mahalanobis(self, b: Float[Array, "n k"]) -> Float[Array, " k"]:
        return (b * self._solve(b)).sum(0)

    def _quadratic(self, x: Float[Array, "n k"]) -> Float[Array, " k"]:
        return (x * self.matmul(x)).sum(0)

    def apply_inverse(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        solve = frozen(self)._solve
        return lax.custom_linear_solve(self.matmul, b, lambda _, b: solve(b), symmetric=True)

    def log_abs_det(self) -> Float[Array, ""]:
        return implicit(lambda F: F._logdet(), lambda F, G: F._logdet_rule(G), self)

    def mahalanobis(self, b: Float[Array, "n k"]) -> Float[Array, " k"]:
        def rule(at: tuple[Frozen, Array], moving: tuple[Frozen, Array]) -> Array:
            x = at[0].apply_inverse(at[1])
            return 2 * (x * moving[1]).sum(0) - moving[0]._quadratic(x)

        return implicit(lambda at: at[0]._mahalanobis(at[1]), rule, (self, b))


def verified(F: Factorization) -> Factorization:
    """`F`, marked as failed unless it solves a test problem.

    For routes that can lose every digit on a well-conditioned matrix: elimination without
    pivoting, or a detour through a larger matrix.
    """
    G = frozen(F)
    b = G.matmul(probe(G.shape[0], G.dtype))
    error = abs(G.matmul(G.apply_inverse(b)) - b).max(initial=0)
    sound = error <= epsilon(b) ** 0.5 * abs(b).max(initial=0)
    return eqx.tree_at(lambda F: F.ok, F, F.ok & sound)


def unwrapped(op: Operator) -> Operator:
    """`op`, with each factorisation among its terms replaced by the operator it stands for."""

    def unwrap(term: Operator) -> Operator:
        match term:
            case Factorization():
                return unwrapped(term.expanded())
            case Scaled(operator=Factorization()):
                return Scaled(unwrap(term.operator), term.scalar)
        return term

    return add_all([unwrap(term) for term in expand(op)])
