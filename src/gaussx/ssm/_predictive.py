"""The covariance of a process at new times, given its values at others."""

import abc
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._factor.base import Factorization, Root
from .._factor.roots import root
from .._factor.table import factor, register_rule
from .._kernels.arrays import nan_unless
from .._operators.base import SYMMETRIC, Operator, Tags
from .._operators.diagonal import Diagonal


class Sequential(Operator):
    """A covariance whose submatrices, scalings and sums with a diagonal are again of its kind."""

    @abc.abstractmethod
    def smoothed(
        self, values: Float[Array, "m 1"]
    ) -> tuple[Float[Array, " r"], Float[Array, " r"]]:
        """The means and variances of the last entries, given that the first m are `values`."""


class Predictive(Operator):
    """K_rr − K_ro K_oo⁻¹ K_or, where o are the first `count` entries of `joint`, and r the rest."""

    joint: Any
    count: int = eqx.field(static=True)

    @classmethod
    def of(
        cls, K: Sequential, seen: Int[Array, " m"], rest: Int[Array, " r"], values: Array
    ) -> tuple[Float[Array, "r 1"], "Predictive"]:
        """The mean and covariance at `rest`, given the `values` at `seen`."""
        op = cls(K.submatrix(jnp.concatenate([seen, rest])), len(seen))
        return op.joint.smoothed(values)[0][:, None], op

    @property
    def shape(self) -> tuple[int, int]:
        return (size := self.joint.shape[0] - self.count), size

    @property
    def tags(self) -> Tags:
        return SYMMETRIC

    def transpose(self) -> Operator:
        return self

    def observed(self) -> Factorization:
        """The factorisation of K_oo."""
        return factor(self.joint.submatrix(jnp.arange(self.count)), True)

    def embed(self, x: Float[Array, "r ..."], fill: float = 0) -> Float[Array, "n ..."]:
        """`x`, below rows for the observed entries."""
        return jnp.pad(x, [(self.count, 0)] + [(0, 0)] * (x.ndim - 1), constant_values=fill)

    def residual(self, x: Float[Array, "n k"]) -> Float[Array, "r k"]:
        """x_r − K_ro K_oo⁻¹ x_o."""
        F = self.observed()
        weights = jnp.pad(F.apply_inverse(x[: self.count]), ((0, self.shape[0]), (0, 0)))
        return nan_unless(F.ok, (x - self.joint.matmul(weights))[self.count :])

    def matmul(self, x: Float[Array, "r k"]) -> Float[Array, "r k"]:
        return self.residual(self.joint.matmul(self.embed(x)))

    def main_diagonal(self) -> Float[Array, " r"]:
        return self.joint.smoothed(jnp.zeros((self.count, 1), self.dtype))[1]

    def scaled(self, scalar: Float[Array, ""]) -> Operator:
        return Predictive(self.joint.scaled(scalar), self.count)

    def merged(self, other: Operator) -> Operator | None:
        if not isinstance(other, Diagonal):
            return None
        noise = Diagonal(self.embed(other.main_diagonal()), self.joint.shape[0])
        return Predictive(self.joint.merged(noise), self.count)

    def rescaled(self, scales: Float[Array, " r"]) -> Operator:
        return Predictive(self.joint.rescaled(self.embed(scales, 1)), self.count)

    def _with_observed(self, idx: Int[Array, " k"]) -> Int[Array, " m"]:
        return jnp.concatenate([jnp.arange(self.count), idx + self.count])

    def submatrix(self, idx: Int[Array, " k"]) -> Operator:
        return Predictive(self.joint.submatrix(self._with_observed(idx)), self.count)

    def conditioned(
        self, seen: Int[Array, " m"], rest: Int[Array, " k"], values: Float[Array, "m 1"]
    ) -> tuple[Float[Array, "k 1"], Operator] | None:
        both = self._with_observed(seen)
        return self.joint.conditioned(both, rest + self.count, self.embed(values))


@root.register
def _(op: Predictive) -> Root:
    """A draw of the joint, less what its observed entries predict."""
    R = root(op.joint)
    return Root(R.width, lambda z: op.residual(R.apply(z)))


class PredictiveFactor(Factorization):
    """The inverse of a Schur complement is a block of the joint's inverse."""

    operator: Predictive
    joint: Factorization
    observed: Factorization

    def expanded(self) -> Operator:
        return self.operator

    def apply_inverse(self, b: Float[Array, "r k"]) -> Float[Array, "r k"]:
        return self.joint.apply_inverse(self.operator.embed(b))[self.operator.count :]

    def mahalanobis(self, b: Float[Array, "r k"]) -> Float[Array, " k"]:
        return self.joint.mahalanobis(self.operator.embed(b))

    def log_abs_det(self) -> Float[Array, ""]:
        return self.joint.log_abs_det() - self.observed.log_abs_det()

    def inverse_diagonal(self) -> Float[Array, " r"]:
        return self.joint.inverse_diagonal()[self.operator.count :]

    def root(self) -> Root:
        return root(self.operator)

    def describe(self) -> list[str]:
        text = f"given {self.operator.count:,} observed entries, through the joint"
        return self.node(text, self.joint.describe())


@register_rule(Predictive)
def _(op: Predictive, definite: bool) -> Factorization:
    joint, observed = factor(op.joint, definite), op.observed()
    return PredictiveFactor(joint.ok & observed.ok, op, joint, observed, definite=definite)
