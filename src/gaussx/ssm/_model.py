"""The model as users write it, and the shapes that its parts may have."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Float

from .._operators.arguments import ArrayLike, as_float, shaped
from .._operators.base import DIAGONAL, OperatorLike, as_operator

_DYNAMICS = "transition", "process_noise", "state_offset"


class StateSpaceModel(eqx.Module):
    """x₀ ~ N(init_mean, init_cov), xₜ₊₁ ~ N(Aₜxₜ + bₜ, Qₜ) and yₜ ~ N(Hₜxₜ + cₜ, Rₜ).

    There are d states and m outputs. The prior is on x₀, the state that y₀ observes.

    Args:
        transition: A, of shape (d, d), or a scalar for one state.
        process_noise: Q: a variance, d variances, or a (d, d) covariance.
        obs_model: H, of shape (m, d), or (d,) for one output.
        obs_noise: R: a variance, m variances, or an (m, m) covariance. Only with variances is
            the cost linear in m.
        init_mean: Shape (d,), or a scalar.
        init_cov: A variance, d variances, or a (d, d) covariance.
        state_offset: b, of shape (d,), or a scalar. For control inputs, pass `u @ B.T`.
        obs_offset: c, of shape (m,), or a scalar.

    A part that varies over time has a leading axis of length T. For A, Q and b that may be
    T − 1, since entry t leads from xₜ to xₜ₊₁. A square `process_noise` or `obs_noise` is always
    one covariance. Covariances may be singular, and are read as their symmetric parts.

    It is a pytree whose leaves keep the shapes that they were given.

    Example:
        >>> from gaussx import ssm
        >>> trend = ssm.StateSpaceModel([[1, 1], [0, 1]], [0, 0.1], [1, 0], 0.5, 0, 1e7)
        >>> print(ssm.kalman_filter(trend, [1, 3, 5]).means[-1].round(4))
        [5. 2.]
    """

    transition: Float[Array, "..."]
    process_noise: Float[Array, "..."]
    obs_model: Float[Array, "..."]
    obs_noise: Float[Array, "..."]
    init_mean: Float[Array, "..."]
    init_cov: Float[Array, "..."]
    state_offset: Float[Array, "..."]
    obs_offset: Float[Array, "..."]

    def __init__(
        self,
        transition: OperatorLike,
        process_noise: OperatorLike,
        obs_model: OperatorLike,
        obs_noise: OperatorLike,
        init_mean: ArrayLike,
        init_cov: OperatorLike,
        state_offset: ArrayLike = 0.0,
        obs_offset: ArrayLike = 0.0,
    ):
        self.transition = _as_array(transition, "transition")
        self.process_noise = _as_array(process_noise, "process_noise", variances=True)
        self.obs_model = _as_array(obs_model, "obs_model")
        self.obs_noise = _as_array(obs_noise, "obs_noise", variances=True)
        self.init_mean = as_float(init_mean, "init_mean")
        self.init_cov = _as_array(init_cov, "init_cov", variances=True)
        self.state_offset = as_float(state_offset, "state_offset")
        self.obs_offset = as_float(obs_offset, "obs_offset")
        _forms(self)


def _as_array(part: Any, name: str, variances: bool = False) -> Array:
    if not isinstance(part, lx.AbstractLinearOperator):
        return as_float(part, name)
    op = as_operator(part, name)
    return op.main_diagonal() if variances and op.tags >= DIAGONAL else op.as_matrix()


def sizes(model: StateSpaceModel) -> tuple[int, int]:
    """The numbers of states and of outputs."""
    A, H = model.transition, model.obs_model
    return A.shape[-1] if A.ndim > 1 else 1, H.shape[-2] if H.ndim > 1 else 1


def _forms(model: StateSpaceModel) -> dict[str, tuple[bool, tuple[int, ...]]]:
    """For each part: whether it varies over time, and its full shape at one time."""
    d, m = sizes(model)
    if min(d, m) == 0:
        raise ValueError(f"`obs_model` needs a state and an output, got {d} and {m}.")

    def vector(n: int) -> dict[tuple[int | str, ...], tuple[int, ...]]:
        return dict.fromkeys([(), (n,), ("T", n), *([("T",)] if n == 1 else [])], (n,))

    def matrix(rows: int) -> dict[tuple[int | str, ...], tuple[int, ...]]:
        return dict.fromkeys(
            [(rows, d), ("T", rows, d), *([()] if rows == d == 1 else [])], (rows, d)
        )

    def noise(n: int) -> dict[tuple[int | str, ...], tuple[int, ...]]:
        return {(n, n): (n, n), ("T", n, n): (n, n)} | vector(n)

    allowed = {
        "transition": matrix(d) | ({("T",): (1, 1)} if d == 1 else {}),
        "process_noise": noise(d),
        "obs_model": matrix(m) | ({(d,): (1, d)} if m == 1 else {}),
        "obs_noise": noise(m),
        "init_mean": {(): (d,), (d,): (d,)},
        "init_cov": {(): (d,), (d,): (d,), (d, d): (d, d)},
        "state_offset": vector(d),
        "obs_offset": vector(m),
    }
    forms = {}
    for name, shapes in allowed.items():
        try:
            shape = shaped(getattr(model, name), name, *shapes).shape
        except ValueError as error:
            raise ValueError(
                f"{error} The sizes come from `transition` {model.transition.shape} and "
                f"`obs_model` {model.obs_model.shape}: {d} state(s) and {m} output(s)."
            ) from None
        varies = shape not in shapes
        forms[name] = varies, shapes[("T", *shape[1:]) if varies else shape]
    return forms


def parts(model: StateSpaceModel, count: int, what: str) -> dict[str, Array]:
    """Each part in its full shape, behind a time axis of length `count`, or 1 if it is constant."""
    result = {}
    for name, (varies, shape) in _forms(model).items():
        part = getattr(model, name)
        lengths = (count, count - 1) if name in _DYNAMICS else (count,)
        if varies and len(part) not in lengths:
            raise ValueError(
                f"`{name}` has shape {part.shape}, so it varies over {len(part)} steps, but "
                f"{what} {count}."
            )
        if not varies:
            part = (part.reshape(shape) if part.ndim else jnp.broadcast_to(part, shape))[None]
        elif name in _DYNAMICS:  # The step out of the last state reaches no result.
            part = part[: count - 1].reshape(count - 1, *shape)
            last = (
                jnp.eye(shape[0], dtype=part.dtype)
                if len(shape) == 2
                else jnp.ones_like(part, shape=shape)
            )
            part = jnp.concatenate([part, last[None]])
        result[name] = part.reshape(len(part), *shape)
    return result
