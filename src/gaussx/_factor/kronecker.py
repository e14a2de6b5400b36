"""Kronecker products, scalings and matrix products, factor by factor."""

from functools import reduce

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._kernels.arrays import total
from .._kernels.products import kron_apply
from .._operators.base import Operator, Product, Scaled
from .._operators.diagonal import Diagonal
from .._operators.kronecker import Kronecker
from .base import Factorization, Root
from .inverse import inverse_of
from .roots import inverse_root, kronecker_root, positive_factors
from .square_roots import cholesky_of, sqrt_of
from .table import Terms, factor


class Factorwise(Factorization):
    """A Kronecker product of factorisations."""

    factors: tuple[Factorization, ...]

    def expanded(self) -> Operator:
        return Kronecker(*self.factors)

    def apply_inverse(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        sizes = [F.shape[0] for F in self.factors]
        return kron_apply([F.apply_inverse for F in self.factors], sizes, b)

    def log_abs_det(self) -> Float[Array, ""]:
        return total(self.shape[0] // max(F.shape[0], 1) * F.log_abs_det() for F in self.factors)

    def inverse(self) -> Operator:
        return Kronecker(*map(inverse_of, self.factors))

    def inverse_root(self) -> Root:
        return kronecker_root([inverse_root(F) for F in self.factors])

    def cholesky(self) -> Operator:
        return Kronecker(*map(cholesky_of, self.factors))

    def sqrt(self) -> Operator:
        return Kronecker(*map(sqrt_of, self.factors))

    def describe(self) -> list[str]:
        return self.node("Kronecker product of", *(F.describe() for F in self.factors))


class Rescaled(Factorwise):
    """cK, as the Kronecker product of the 1×1 matrix c and K."""

    def _scale(self, op: Operator, power: float) -> Operator:
        return op.scaled(self.factors[0].main_diagonal()[0] ** power)

    def expanded(self) -> Operator:
        return self._scale(self.factors[1], 1)

    def inverse(self) -> Operator:
        return self._scale(inverse_of(self.factors[1]), -1)

    def cholesky(self) -> Operator:
        return self._scale(cholesky_of(self.factors[1]), 0.5)

    def sqrt(self) -> Operator:
        return self._scale(sqrt_of(self.factors[1]), 0.5)

    def describe(self) -> list[str]:
        return self.node("a scalar times", self.factors[1].describe())


class InTurn(Factorization):
    """A matrix product of factorisations."""

    factors: tuple[Factorization, ...]

    def expanded(self) -> Operator:
        return Product(*self.factors)

    def apply_inverse(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return reduce(lambda b, F: F.apply_inverse(b), self.factors, b)

    def log_abs_det(self) -> Float[Array, ""]:
        return total(F.log_abs_det() for F in self.factors)

    def describe(self) -> list[str]:
        return self.node("matrix product of", *(F.describe() for F in self.factors))


def _all_ok(factors: tuple[Factorization, ...]) -> Bool[Array, ""]:
    return jnp.stack([F.ok for F in factors]).all()


def kronecker_rule(terms: Terms, definite: bool) -> Factorization | None:
    match terms:
        case [Kronecker() as op] if op.is_square_by_factor:
            parts = positive_factors(op) if definite else op.factors
            factors = tuple(factor(part, definite) for part in parts)
            return Factorwise(_all_ok(factors), factors, definite=definite)
    return None


def scaling_rule(terms: Terms, definite: bool) -> Factorization | None:
    match terms:
        case [Scaled() as op] if not definite or isinstance(op.operator, Factorization):
            factors = factor(Diagonal(op.scalar, 1), definite), factor(op.operator, definite)
            return Rescaled(_all_ok(factors), factors, definite=definite)
    return None


def product_rule(terms: Terms, definite: bool) -> Factorization | None:
    match terms:
        case [Product() as op] if all(part.shape == op.shape for part in op.factors):
            factors = tuple(factor(part, False) for part in op.factors)
            return InTurn(_all_ok(factors), factors, definite=False)
    return None
