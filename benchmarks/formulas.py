"""Each public function, called through gaussx and written by hand, with the same outputs.

Both forms take the arguments that the formula names. Operators come back as arrays: a
dense posterior covariance whole, any other as its marginal variances, and a Cholesky factor as
its product with a vector.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import gaussx

from . import by_hand
from .harness import Inputs

OBSERVATIONS = 8
NOISE = 0.1

DATA: dict[str, Callable[[np.random.Generator, int, int], np.ndarray]] = {
    "loc": lambda rng, n, m: rng.normal(size=n),
    "x": lambda rng, n, m: rng.normal(size=n),
    "y": lambda rng, n, m: rng.normal(size=m),
    "H": lambda rng, n, m: rng.normal(size=(m, n)) / np.sqrt(n),
    "seen": lambda rng, n, m: np.sort(rng.choice(n, m, replace=False)),
    "key": lambda rng, n, m: rng.integers(2**32, size=2, dtype=np.uint32),
}


@dataclass(frozen=True)
class Formula:
    """`needs` names the arguments, in order: the covariances K and Q, or entries of DATA."""

    needs: tuple[str, ...]
    gaussx: Callable[..., Any]
    by_hand: Callable[..., Any]
    method: str | None = None  # A structure without this method has no hand-written form.
    random: bool = False

    def data(self, rng: np.random.Generator, n: int) -> Inputs:
        m = min(OBSERVATIONS, n // 2)
        return {name: DATA[name](rng, n, m) for name in self.needs if name in DATA}


def _marginals(mean, cov):
    return mean, gaussx.diag(cov)


def _conditional(K, loc, seen, y):
    mean, cov = gaussx.conditional(loc, K, seen, y)
    return mean, cov.as_matrix() if isinstance(K, jax.Array) else gaussx.diag(cov)


def _conditional_by_hand(K, loc, seen, y):
    cross = jax.vmap(K.row, (0, None))(seen, loc)
    mean, spread = by_hand.observe(K, loc, cross, cross[:, seen], y - loc[seen])
    rest = jnp.delete(jnp.arange(loc.size), seen, assume_unique_indices=True)
    return mean[rest], spread[rest] if spread.ndim == 1 else spread[rest][:, rest]


def _update(K, loc, H, y):
    posterior = gaussx.MultivariateNormal(loc, K).update(H, y, NOISE)
    dense = isinstance(K, jax.Array)
    return posterior.mean, posterior.cov_operator.as_matrix() if dense else posterior.variance


def _update_by_hand(K, loc, H, y):
    cross = jax.vmap(K.times)(H)
    innovation = cross @ H.T + NOISE * jnp.eye(len(y), dtype=y.dtype)
    return by_hand.observe(K, loc, cross, innovation, y - H @ loc)


FORMULAS = {
    "log_marginal_likelihood": Formula(
        ("K", "loc", "x"),
        lambda K, loc, x: gaussx.log_marginal_likelihood(loc, K, x),
        lambda K, loc, x: by_hand.log_density(K, x - loc),
    ),
    "solve": Formula(
        ("K", "x"), lambda K, x: gaussx.solve(gaussx.psd(K), x), lambda K, x: K.solve(x)
    ),
    "logdet": Formula(("K",), lambda K: gaussx.logdet(gaussx.psd(K)), lambda K: K.logdet()),
    "diag_inv": Formula(("K",), gaussx.diag_inv, lambda K: K.diag_inv()),
    "kl": Formula(
        ("K", "Q", "loc", "x"),
        lambda K, Q, loc, x: gaussx.dist_kl_divergence(loc, K, x, Q),
        lambda K, Q, loc, x: by_hand.kl(K, Q, loc - x),
    ),
    "sample": Formula(
        ("K", "loc", "key"),
        lambda K, loc, key: gaussx.MultivariateNormal(loc, K).sample(key),
        lambda K, loc, key: loc + K.draw(key, loc),
        random=True,
    ),
    "conditional": Formula(
        ("K", "loc", "seen", "y"),
        _conditional,
        _conditional_by_hand,
    ),
    "update": Formula(("K", "loc", "H", "y"), _update, _update_by_hand),
    "to_natural": Formula(  # η₂ is lazy, and nobody would form it by hand.
        ("K", "loc"), lambda K, loc: gaussx.to_natural(loc, K)[0], lambda K, loc: K.solve(loc)
    ),
    "to_expectation": Formula(  # Here K is the precision.
        ("K", "x"),
        lambda K, x: _marginals(*gaussx.to_expectation(gaussx.GaussianExpFam(x, -0.5 * K))),
        lambda K, x: (K.solve(x), K.diag_inv()),
    ),
    "cholesky": Formula(
        ("K", "x"),
        lambda K, x: gaussx.cholesky(K) @ x,
        lambda K, x: K.root_times(x),
        method="root_times",
    ),
}
