"""The symmetric root of a matrix that has been diagonalised."""

import abc

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._kernels.derivatives import frozen
from .._kernels.roots import root_spectrum
from .._operators.base import SYMMETRIC, Operator, Tags
from .base import Factorization, Frozen
from .table import Terms

_NODES = 80


class Diagonalised(Frozen):
    """A factorisation PᵀKP = diag(λ)."""

    @abc.abstractmethod
    def spectrum(self) -> Float[Array, " n"]:
        """λ."""

    @abc.abstractmethod
    def filter(self, weights: Float[Array, " n"], b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """P diag(weights) Pᵀ b."""


class SpectralRoot(Operator):
    """√K, where P is orthogonal."""

    square: Diagonalised

    @property
    def shape(self) -> tuple[int, int]:
        return self.square.shape

    @property
    def tags(self) -> Tags:
        return SYMMETRIC

    def transpose(self) -> Operator:
        return self

    def matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        # As the inverse of K^(−1/2), which is then evaluated only for derivatives.
        F = frozen(self.square)
        roots = root_spectrum(F.spectrum(), 0)
        return lax.custom_linear_solve(
            self._inverse_by_quadrature, x, lambda _, x: F.filter(roots, x), symmetric=True
        )

    def _inverse_by_quadrature(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """K^(−1/2) x = (2/π) ∫ (K + t²)⁻¹ x dt, to round-off and with no eigenvalue gaps.

        The rule is trapezoidal in log t across the spectrum, with stretched tails.
        """
        F = frozen(self.square)
        spectrum = F.spectrum()
        low, high = 0.5 * jnp.log(spectrum.min()) - 2, 0.5 * jnp.log(spectrum.max()) + 2
        s, spacing = jnp.linspace(low - 3.6, high + 3.6, _NODES, retstep=True, dtype=x.dtype)
        above, below = jnp.exp(s - high), jnp.exp(low - s)
        t = jnp.exp(jnp.minimum(s + above - below, 0.45 * jnp.log(jnp.finfo(x.dtype).max)))
        weights = 2 / jnp.pi * spacing * t * (1 + above + below)

        @jax.checkpoint
        def add(result: Array, node: tuple[Array, Array]) -> tuple[Array, None]:
            shift, weight = node
            solved = lax.custom_linear_solve(
                lambda y: self.square.matmul(y) + shift * y,
                weight * x,
                lambda _, y: F.filter(1 / (spectrum + shift), y),
                symmetric=True,
            )
            return result + solved, None

        return lax.scan(add, jnp.zeros_like(x), (t * t, weights))[0]


class HalfPower(Factorization):
    """Solves with √K, as √K K⁻¹."""

    operator: SpectralRoot

    def expanded(self) -> Operator:
        return self.operator

    def apply_inverse(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return self.operator.matmul(self.operator.square.apply_inverse(b))

    def log_abs_det(self) -> Float[Array, ""]:
        return 0.5 * self.operator.square.log_abs_det()

    def describe(self) -> list[str]:
        return self.node("the symmetric root of", self.operator.square.describe())


def spectral_root_rule(terms: Terms, definite: bool) -> Factorization | None:
    match terms:
        case [SpectralRoot() as op]:
            return HalfPower(op.square.ok, op)
    return None
