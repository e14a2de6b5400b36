"""The factorisation of a Matérn covariance: the Kalman filter turns data into innovations."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._factor.base import Factorization, Frozen, Root
from .._factor.dense import factor_matrix
from .._factor.roots import root, side_by_side
from .._factor.table import SMALL, factor, register_rule
from .._kernels.arrays import nan_unless
from .._kernels.chain import recur
from .._kernels.derivatives import frozen, implicit
from .._kernels.products import product
from .._operators.arguments import DENSE_LIMIT, promote
from .._operators.base import Operator, Sum
from .._operators.diagonal import Diagonal
from ._filter import (
    Steps,
    curvatures,
    differentiable,
    links,
    logdet_change,
    mahalanobis_change,
    scores,
)
from ._matern import Markov
from ._process import Process, time_order, unsort
from ._stacked import as_series, as_system, ascends, or_dense, resolved
from ._sweep import System


class Innovations(Frozen):
    """K = MSMᵀ in the order of time, where S holds the variances of the innovations M⁻¹y."""

    operator: Markov
    order: Int[Array, " n"]
    steps: Steps

    def expanded(self) -> Operator:
        return self.operator

    def matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return self.operator.matmul(x, self.order)

    def _system(self) -> System:
        return as_system(self.operator.submatrix(self.order))

    def _live(self) -> tuple[System, Steps]:
        system = self._system()
        return system, differentiable(system, self.steps.innovation, self.steps)

    def _predict(self, b: Float[Array, "n k"], live: bool) -> Float[Array, "n d k"]:
        """The mean of each state, given the earlier rows of `b`."""
        system, steps = self._live() if live else (self._system(), self.steps)
        push = product(system.A, steps.gain, b[self.order][:, None])
        return recur(links(system, steps), push, jnp.zeros_like(push[0]))[0]

    def _innovations(self, b: Float[Array, "n k"], means: Array) -> Float[Array, "n 1 k"]:
        return b[self.order][:, None] - product(self._system().H, means)

    def _solve(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        v = self._innovations(b, self._predict(b, live=False))
        return unsort(scores(self._system(), self.steps, v)[2][:, 0], self.order)

    def mahalanobis(self, b: Float[Array, "n k"]) -> Float[Array, " k"]:
        def value(at: tuple[Innovations, Array, Array]) -> Array:
            return (at[0].steps.precision * at[0]._innovations(*at[1:]) ** 2).sum((0, 1))

        def rule(at: tuple[Innovations, Array, Array], moving: Any) -> Array:
            (F, b, _), (G, change, _) = at, moving
            means = implicit(lambda at: at[2], lambda _, to: to[0]._predict(to[1], True), at)
            (system, steps), v = F._live(), F._innovations(b, means)
            steps = steps._replace(mean=means + product(steps.gain, v), innovation=v)
            return mahalanobis_change(system, steps, G._system(), change[F.order][:, None])

        return implicit(value, rule, (self, b, frozen(self)._predict(frozen(b), live=False)))

    def _logdet(self) -> Float[Array, ""]:
        return -jnp.log(self.steps.precision).sum()

    def _logdet_rule(self, moving: Any) -> Float[Array, ""]:
        return logdet_change(*self._live(), moving._system())

    def inverse_diagonal(self) -> Float[Array, " n"]:
        return unsort(curvatures(*self._live())[2][:, 0, 0], self.order)

    def inverse_trace(self, term: Operator) -> Float[Array, ""]:
        if not isinstance(term, Markov) or self.shape[0] <= SMALL:
            return super().inverse_trace(term)

        def logdet(weight: Array) -> Array:
            F = factor(Sum(self.operator, term.scaled(weight)), True)
            return nan_unless(F.ok, F.log_abs_det())

        return jax.jacfwd(logdet)(jnp.zeros((), self.dtype))

    def root(self) -> Root:
        return root(self.operator)

    def describe(self) -> list[str]:
        states = sum(process.states for process in self.operator.processes)
        return self.node(f"Matérn terms, by a Kalman filter with d = {states} states: O(nd³)")


class Guarded(Factorization):
    """`linear`, or a dense factorisation if its values turn out not to suit the filter."""

    linear: Innovations
    usable: Bool[Array, ""]

    def expanded(self) -> Operator:
        return self.linear.operator

    def either(self, method: Callable[[Factorization], Array]) -> Array:
        """`method` of the factorisation that applies."""

        def dense() -> Array:
            return method(factor_matrix(self.as_matrix(), self.definite))

        return or_dense(self.usable, self.shape[0], dense, lambda: method(self.linear))

    def apply_inverse(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return self.either(lambda F: F.apply_inverse(b))

    def mahalanobis(self, b: Float[Array, "n k"]) -> Float[Array, " k"]:
        return self.either(lambda F: F.mahalanobis(b))

    def log_abs_det(self) -> Float[Array, ""]:
        return self.either(lambda F: F.log_abs_det())

    def inverse_diagonal(self) -> Float[Array, " n"]:
        return self.either(lambda F: F.inverse_diagonal())

    def root(self) -> Root:
        return root(self.linear.operator)

    def describe(self) -> list[str]:
        unless = "their times differ" if self.definite else "it is not positive definite"
        return [f"{self.linear.describe()[0]}; dense if {unless}"]


@register_rule(Markov)
def _(op: Markov, definite: bool) -> Factorization | None:
    op, size = promote(op), op.shape[0]
    if op.times == "different" or size == 0 or (not definite and size <= SMALL):
        return None
    order = op.order()
    ordered = frozen(op).submatrix(order)
    sweep = as_series(ordered, jnp.zeros((size, 1, 0), op.dtype), None).sweep()
    ok = resolved(ordered, sweep.gains.precision).all()
    F = Innovations(ok, op, order, Steps.of(sweep), definite=definite)
    if size > DENSE_LIMIT or (definite and op.times == "same"):
        return F
    usable = ascends(ordered) if definite else ok
    ok = frozen(Guarded(ok, F, usable, definite=definite)).either(lambda F: F.ok)
    return Guarded(ok, F, usable, definite=definite)


@root.register
def _(op: Markov) -> Root:
    """Each process is simulated by itself, so repeated times need no noise."""
    op, size = promote(op), op.shape[0]

    def simulated(process: Process) -> Root:
        def apply(z: Array) -> Array:
            order = op.order() if op.times == "same" else time_order(process.t)
            z = z.reshape(size, process.states, z.shape[1])
            return unsort(process.take(order).simulate(z), order)

        return Root(size * process.states, apply)

    processes = op.processes if size else ()
    return side_by_side([root(Diagonal(op.noise, size)), *map(simulated, processes)])
