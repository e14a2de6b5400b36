"""A model and its data, checked and brought into the one form that the filter reads."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, Float

from .._kernels.arrays import safe_sqrt, sym
from .._kernels.derivatives import frozen
from .._kernels.products import TINY
from .._kernels.triangles import semidefinite_roots
from .._operators.arguments import as_float, numeric, promote
from ._filter import Series
from ._model import StateSpaceModel, parts, sizes
from ._sweep import System


def as_data(model: StateSpaceModel, y: Any, mask: Any) -> tuple[Any, Any]:
    """`y` and `mask` as arrays, with their shapes checked, and their values if those are known."""
    if not isinstance(model, StateSpaceModel):
        raise TypeError(f"`model` must be a StateSpaceModel, got {type(model).__name__}.")
    y, m = numeric(y, "y"), sizes(model)[1]
    if y.ndim == 0 or y.shape[1:] not in [(m,), *([()] if m == 1 else [])] or len(y) == 0:
        raise ValueError(
            f"`y` must have shape (T, {m}){' or (T,)' if m == 1 else ''} with T ≥ 1, since "
            f"`obs_model` has shape {model.obs_model.shape}; got {y.shape}."
        )
    if mask is not None:
        mask = numeric(mask, "mask")
        if mask.dtype != bool:
            raise TypeError(f"`mask` must be boolean, True where observed; got dtype {mask.dtype}.")
        if mask.shape not in (y.shape[:1], (len(y), m)):
            raise ValueError(
                f"`mask` must have shape ({len(y)},) or ({len(y)}, {m}), got {mask.shape}."
            )
    if not isinstance(y, Tracer) and not isinstance(mask, Tracer):
        bad = ~np.isfinite(np.asarray(y)).reshape(len(y), m)
        bad = bad if mask is None else bad & np.asarray(mask).reshape(len(y), -1)
        if bad.any():
            raise ValueError(
                f"`y` is not finite at step {np.argwhere(bad)[0, 0]}. For missing values, pass "
                "`mask=np.isfinite(y)`, which is True where `y` was observed."
            )
    return y, mask


def as_matrices(covs: Float[Array, "N n"] | Float[Array, "N n n"]) -> Float[Array, "N n n"]:
    """Covariances, from themselves or from variances."""
    if covs.ndim == 3:
        return sym(covs)
    return jnp.where(jnp.eye(covs.shape[1], dtype=bool)[None], covs[:, None], 0)


def as_roots(covs: Float[Array, "N n"] | Float[Array, "N n n"]) -> Float[Array, "N n n"]:
    """Their roots."""
    if covs.ndim == 3 and covs.shape[1] > 1:
        return semidefinite_roots(sym(covs))
    return as_matrices(safe_sqrt(covs.reshape(covs.shape[:2])))


def as_series(
    model: StateSpaceModel, y: Any, mask: Any, ahead: int = 0, moving_roots: bool = False
) -> tuple[Series, int]:
    """The series, with `ahead` missing steps added, and how many steps it takes for each of y's.

    Many outputs with independent noise are taken a few at a time, in steps between which the
    state stands still. That makes the cost linear in their number.
    """
    model, y = promote((model, as_float(y, "y")))
    (d, m), count = sizes(model), len(y) + ahead
    given = parts(model, count, "`y` and `steps` make" if ahead else "`y` has")
    few = TINY // 2 if d <= TINY else max(d, 2 * TINY)
    groups = -(-m // few) if given["obs_noise"].ndim == 2 else 1
    width = -(-m // groups)

    def grouped(x: Array) -> Array:
        if groups == 1:
            return x
        padding = [(0, 0), (0, groups * width - m)] + [(0, 0)] * (x.ndim - 2)
        x = jnp.broadcast_to(jnp.pad(x, padding), (count, groups * width, *x.shape[2:]))
        return x.reshape(count * groups, width, *x.shape[2:])

    def paused(x: Array, still: Array | float) -> Array:
        if groups == 1:
            return x
        moves = (jnp.arange(groups) == groups - 1)[None, :, None, None]
        x = jnp.where(moves, x[:, None], still)
        return jnp.broadcast_to(x, (count, *x.shape[1:])).reshape(count * groups, *x.shape[2:])

    y, H, R = y.reshape(len(y), m), given["obs_model"], given["obs_noise"]
    seen = None
    if mask is not None or ahead or groups * width > m:
        known = jnp.broadcast_to(True if mask is None else mask.reshape(len(y), -1), y.shape)
        seen = jnp.pad(known, ((0, ahead), (0, 0)))
    y = jnp.pad(y, ((0, ahead), (0, 0))) - given["obs_offset"]
    if seen is not None:
        y, (H, R) = jnp.where(seen, y, 0), _without_missing(H, R, seen)
        seen = grouped(seen)[..., None]

    def system(noise: Callable[[Array], Array], hold: Callable[[Array], Array]) -> System:
        return System(
            paused(given["transition"], jnp.eye(d, dtype=y.dtype)[None, None]),
            paused(given["state_offset"][..., None], 0),
            paused(noise(hold(given["process_noise"])), 0),
            grouped(H),
            noise(grouped(hold(R))),
            given["init_mean"].T,
            noise(hold(given["init_cov"]))[0],
        )

    roots = system(as_roots, (lambda x: x) if moving_roots else frozen)
    return Series(system(as_matrices, lambda x: x), roots, grouped(y)[..., None], seen), groups


def _without_missing(H: Array, R: Array, seen: Bool[Array, "T m"]) -> tuple[Array, Array]:
    """Parts that vary over time may be NaN where their output is missing."""
    if len(H) == len(seen):
        H = jnp.where(seen[..., None], H, 0)
    if len(R) == len(seen) and R.ndim == 2:
        R = jnp.where(seen, R, 1)
    elif len(R) == len(seen):
        eye = jnp.eye(R.shape[1], dtype=R.dtype)
        R = jnp.where(seen[:, None] & seen[..., None], R, eye[None])
    return H, R
