"""The public functions on a state-space model: checks, then one compiled call."""

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._kernels.arrays import nan_unless, sym
from .._kernels.devices import on_any_mesh
from .._kernels.products import product
from .._operators.arguments import ArrayLike
from ._filter import log_evidence
from ._model import StateSpaceModel, parts
from ._series import as_data, as_matrices, as_series
from ._smoother import Posterior

T = TypeVar("T")


class Filtered(NamedTuple):
    """The moments of xₜ given y₀ … yₜ, those given y₀ … yₜ₋₁, and log p(y)."""

    means: Float[Array, "T d"]
    covs: Float[Array, "T d d"]
    predicted_means: Float[Array, "T d"]
    predicted_covs: Float[Array, "T d d"]
    log_likelihood: Float[Array, ""]


class Smoothed(NamedTuple):
    """The moments of xₜ given all of y, and log p(y). `cross_covs[t]` is Cov(xₜ, xₜ₊₁)."""

    means: Float[Array, "T d"]
    covs: Float[Array, "T d d"]
    cross_covs: Float[Array, "T-1 d d"]
    log_likelihood: Float[Array, ""]


class Forecast(NamedTuple):
    """The moments of the states, and of the outputs with their noise, after the end of y."""

    means: Float[Array, "steps d"]
    covs: Float[Array, "steps d d"]
    obs_means: Float[Array, "steps m"]
    obs_covs: Float[Array, "steps m m"]


def log_likelihood(
    model: StateSpaceModel, y: ArrayLike, *, mask: ArrayLike | None = None
) -> Float[Array, ""]:
    """log p(y) = Σₜ log p(yₜ | y₀ … yₜ₋₁), with the states integrated out.

    Args:
        model: A model with d states and m outputs.
        y: The data, of shape (T, m), or (T,) for one output.
        mask: Booleans of shape (T,) or (T, m), True where `y` was observed. The rest of `y` may
            be NaN.

    It costs O(T(d + m)³), or O(T(d + m)d²) if the observation noise is given as variances. It is
    NaN if a covariance is not positive semi-definite, or if an output has no variance left.

    Example:
        >>> from gaussx import ssm
        >>> level = ssm.StateSpaceModel(1, 0.5, 1, 1, init_mean=100, init_cov=1)
        >>> print(f"{ssm.log_likelihood(level, [101]):.4f}")
        -1.5155
    """
    return _log_likelihood(model, *as_data(model, y, mask))


def kalman_filter(
    model: StateSpaceModel, y: ArrayLike, *, mask: ArrayLike | None = None
) -> Filtered:
    """The law of each state given the data so far, p(xₜ | y₀ … yₜ), and its prediction.

    The arguments and the cost are those of `log_likelihood`.

    Example:
        >>> from gaussx import ssm
        >>> level = ssm.StateSpaceModel(1, 0.5, 1, 1, init_mean=0, init_cov=1)
        >>> filtered = ssm.kalman_filter(level, [2, 3])
        >>> print(filtered.means[:, 0].round(4), filtered.covs[:, 0, 0].round(4))
        [1. 2.] [0.5 0.5]
    """
    return _filter(model, *as_data(model, y, mask))


def rts_smoother(
    model: StateSpaceModel, y: ArrayLike, *, mask: ArrayLike | None = None
) -> Smoothed:
    """The law of each state given all the data, p(xₜ | y), with the lag-one covariances for EM.

    The arguments and the order of the cost are those of `log_likelihood`.

    Example:
        >>> from gaussx import ssm
        >>> level = ssm.StateSpaceModel(1, 0.5, 1, 1, init_mean=0, init_cov=1)
        >>> smoothed = ssm.rts_smoother(level, [2, 3])
        >>> print(smoothed.means[:, 0].round(4), smoothed.cross_covs[:, 0, 0].round(4))
        [1.5 2. ] [0.25]
    """
    return _smooth(model, *as_data(model, y, mask))


def sample_posterior(
    model: StateSpaceModel,
    y: ArrayLike,
    key: PRNGKeyArray,
    sample_shape: int | Sequence[int] = (),
    *,
    mask: ArrayLike | None = None,
) -> Float[Array, "*sample_shape T d"]:
    """Draws of whole paths from p(x₀ … x_{T−1} | y), of shape (*sample_shape, T, d).

    They are differentiable in the model and the data. After one run of the filter, each costs
    O(T(d + m)²). With a mask that is all False, they are draws from the prior.

    Example:
        >>> from gaussx import ssm
        >>> level = ssm.StateSpaceModel(1, 0.5, 1, 1, init_mean=0, init_cov=1)
        >>> paths = ssm.sample_posterior(level, [2, 3], jax.random.key(0), 10_000)
        >>> print(paths.shape, paths.mean(0)[:, 0].round(1))
        (10000, 2, 1) [1.5 2. ]
    """
    shape = tuple(sample_shape) if isinstance(sample_shape, Sequence) else (sample_shape,)
    return _sample(model, *as_data(model, y, mask), key, shape)


def forecast(
    model: StateSpaceModel, y: ArrayLike, steps: int, *, mask: ArrayLike | None = None
) -> Forecast:
    """The laws of the states and outputs at the `steps` times after the end of `y`.

    Parts of the model that vary over time must cover those times too. `steps` is static under
    `jit`. It costs a run of the filter over T + steps times.

    Example:
        >>> from gaussx import ssm
        >>> level = ssm.StateSpaceModel(1, 0.5, 1, 1, init_mean=0, init_cov=1)
        >>> ahead = ssm.forecast(level, [2, 3], steps=2)
        >>> print(ahead.obs_means[:, 0].round(4), ahead.obs_covs[:, 0, 0].round(4))
        [2. 2.] [2.  2.5]
    """
    try:
        steps = operator.index(steps)
    except TypeError:
        raise TypeError(f"`steps` must be a concrete integer, got {steps!r}.") from None
    if steps < 0:
        raise ValueError(f"`steps` must not be negative, got {steps}.")
    return _forecast(model, *as_data(model, y, mask), steps)


def _checked(posterior: Posterior, results: T) -> T:
    """`results`, or NaN throughout if the filter failed at any step."""
    sweep = posterior.sweep
    ok = jnp.isfinite(sweep.gains.pivots + sweep.white[..., 0]).all()
    return jax.tree.map(lambda x: nan_unless(ok, x), results)


@jax.jit
@on_any_mesh
def _log_likelihood(model: StateSpaceModel, y: Any, mask: Any) -> Array:
    return log_evidence(as_series(model, y, mask)[0])


@jax.jit
@on_any_mesh
def _filter(model: StateSpaceModel, y: Any, mask: Any) -> Filtered:
    series, n = as_series(model, y, mask)
    posterior = Posterior.of(series, backward=False)
    (means, covs), steps = posterior.predictions(), posterior.steps
    moments = steps.mean[n - 1 :: n, :, 0], steps.cov[n - 1 :: n], means[::n, :, 0], covs[::n]
    return Filtered(*_checked(posterior, moments), log_evidence(series, posterior.sweep))


@jax.jit
@on_any_mesh
def _smooth(model: StateSpaceModel, y: Any, mask: Any) -> Smoothed:
    series, n = as_series(model, y, mask)
    posterior = Posterior.of(series, backward=True)
    means, (covs, lagged), last = posterior.means(), posterior.covariances(), slice(n - 1, None, n)
    moments = means[last, :, 0], covs[last], lagged[last]
    return Smoothed(*_checked(posterior, moments), log_evidence(series, posterior.sweep))


@partial(jax.jit, static_argnames="shape")
@on_any_mesh
def _sample(
    model: StateSpaceModel, y: Any, mask: Any, key: PRNGKeyArray, shape: tuple[int, ...]
) -> Array:
    series, n = as_series(model, y, mask, moving_roots=True)
    posterior = Posterior.of(series, backward=True)
    (count, m, _), d = series.y.shape, len(series.system.mean)
    noise = jax.random.normal(key, (count, d + m, math.prod(shape)), series.y.dtype)
    paths = posterior.draws(series.roots, noise[:, :d], noise[:, d:])[::n]
    return _checked(posterior, jnp.moveaxis(paths, 2, 0).reshape(*shape, len(y), d))


@partial(jax.jit, static_argnames="steps")
@on_any_mesh
def _forecast(model: StateSpaceModel, y: Any, mask: Any, steps: int) -> Forecast:
    series, n = as_series(model, y, mask, ahead=steps)
    posterior = Posterior.of(series, backward=False)
    means, covs = (x[len(y) * n :: n] for x in (posterior.steps.mean, posterior.steps.cov))
    given = parts(model, len(y) + steps, "`y` and `steps` make")
    H, R, offset = (
        (x if len(x := given[name]) == 1 else x[len(y) :]).astype(means.dtype)
        for name in ("obs_model", "obs_noise", "obs_offset")
    )
    obs_covs = sym(product(H, covs, H.mT)) + as_matrices(R)
    result = Forecast(means[..., 0], covs, product(H, means)[..., 0] + offset, obs_covs)
    return _checked(posterior, result)
