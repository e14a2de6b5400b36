"""The backward pass: smoothed moments and draws.

Values come from a recurrence on the whitened states, whose links cannot amplify an error and
whose covariances only add. Derivatives come from the equal formulas in the scores.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._kernels.arrays import sym
from .._kernels.chain import recur
from .._kernels.derivatives import frozen, implicit
from .._kernels.loops import by_platform
from .._kernels.products import TINY, product
from .._kernels.triangles import gram
from ._filter import Series, Steps, curvatures, differentiable, hindsight, links, scores
from ._step import Backward, Sweep
from ._sweep import System

T = TypeVar("T")


def _with_derivative_of(formula: Callable[..., T], value: T, *args: Any) -> T:
    """`value`, which equals `formula(*args)` but is more accurate."""
    return implicit(lambda at: at[0], lambda _, moving: formula(*moving[1]), (value, args))


def _ahead(system: System, cov: Float[Array, "T d d"]) -> Float[Array, "T d d"]:
    return sym(product(system.A, cov, system.A.mT)) + system.Q


def _unwhiten(half: Array, root: Array) -> Array:
    """A variance that later data remove entirely may come out a rounding error below zero."""
    cov = sym(product(half, root.mT))
    diagonal = jnp.eye(root.shape[-1], dtype=bool).reshape((1,) * (cov.ndim - 2) + cov.shape[-2:])
    return jnp.where(diagonal & (cov < 0), 0, cov)


def _moments_at_once(root: Array, link: Array, noise: Array) -> tuple[Array, Array]:
    """Cov(xₜ) and Cov(xₜ, xₜ₊₁), from the `Backward` steps. The last of the latter is void."""
    eye = jnp.eye(root.shape[1], dtype=root.dtype)
    half = product(root, recur(link, noise, eye, reverse=True, two_sided=True)[0])
    return _unwhiten(half, root), product(root, jnp.roll(product(half, link), -1, axis=0).mT)


def _moments_in_turn(scan: Callable[..., Any], *items: Array) -> tuple[Array, Array]:
    """The same in one pass, since a CPU spends longer on temporaries than on the products."""

    def step(_: None, carry: tuple[Array, Array], item: tuple[Array, ...]) -> Any:
        (white, later), (root, link, noise) = carry, item
        half = product(root, white)
        earlier = product(link.T, product(white, link)) + noise, product(half, link)
        return earlier, (_unwhiten(half, root), product(root, later.T))

    eye = jnp.eye(items[0].shape[1], dtype=items[0].dtype)
    return scan(step, None, (eye, eye), items, reverse=True)[1]


class Posterior(NamedTuple):
    """A filtered series."""

    system: System
    steps: Steps
    sweep: Sweep

    @classmethod
    def of(cls, series: Series, backward: bool) -> "Posterior":
        sweep = series.sweep(backward)
        return cls(series.system, differentiable(series.system, series.y, Steps.of(sweep)), sweep)

    def _backward(self) -> Backward:
        assert self.sweep.gains.backward is not None
        return self.sweep.gains.backward

    def predictions(self) -> tuple[Float[Array, "T d 1"], Float[Array, "T d d"]]:
        """The moments of each state, given the data before it."""
        system, steps, fixed = self.system, self.steps, frozen(self.system)
        means = product(system.A, steps.mean) + system.b
        covs = gram(product(fixed.A, self.sweep.gains.root)) + fixed.Q
        covs = _with_derivative_of(_ahead, covs, system, steps.cov)
        return (
            jnp.concatenate([system.mean[None], means[:-1]]),
            jnp.concatenate([system.cov[None], covs[:-1]]),
        )

    def hindsight(self, v: Float[Array, "T m k"]) -> Float[Array, "T d k"]:
        """What the later of the innovations `v` add to each filtered mean."""

        def formula(system: System, steps: Steps, v: Array) -> Array:
            return product(steps.cov, product(system.A.mT, scores(system, steps, v)[0]))

        value = hindsight(self.sweep, frozen(v))
        return _with_derivative_of(formula, value, self.system, self.steps, v)

    def means(self) -> Float[Array, "T d 1"]:
        """E[xₜ], given all the data."""
        return self.steps.mean + self.hindsight(self.steps.innovation)

    def covariances(self) -> tuple[Float[Array, "T d d"], Float[Array, "T-1 d d"]]:
        """Cov(xₜ) and Cov(xₜ, xₜ₊₁), given all the data."""

        def formula(system: System, steps: Steps) -> tuple[Array, Array]:
            cross = product(steps.cov, system.A.mT)
            weighted = product(cross, curvatures(system, steps)[0])
            lagged = cross - product(weighted, _ahead(system, steps.cov))
            return steps.cov - sym(product(weighted, cross.mT)), lagged[:-1]

        back, root = self._backward(), self.sweep.gains.root
        covs, lagged = by_platform(
            _moments_in_turn, _moments_at_once, root.shape[1] <= TINY, root, back.link, back.cov
        )
        return _with_derivative_of(formula, (covs, lagged[:-1]), self.system, self.steps)

    def draws(
        self, roots: System, state_noise: Float[Array, "T d k"], noise: Float[Array, "T m k"]
    ) -> Float[Array, "T d k"]:
        """Draws of all the states from white noise: the mean, plus a simulated smoother's error.

        Only errors are simulated. They stay small, where draws from the prior might overflow.
        """
        system, K = self.system, self.steps.gain
        noise, start = product(roots.R, noise), product(roots.cov, state_noise[-1])
        kicks = product(roots.Q, state_noise) - product(system.A, product(K, noise))
        errors = recur(links(system, self.steps), kicks, start)[0]
        v = product(system.H, errors) + noise
        return self.steps.mean + errors - product(K, v) + self.hindsight(self.steps.innovation - v)
