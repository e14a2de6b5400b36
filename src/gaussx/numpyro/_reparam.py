"""The non-centred form of a latent Gaussian."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array
from numpyro.infer.reparam import Reparam

from .._factor.roots import root
from .._kernels.arrays import nan_unless
from .._operators.base import Operator
from ._distribution import MultivariateNormal


class NonCenteredReparam(Reparam):
    """Sample a `MultivariateNormal` site as loc + Rz, with RRᵀ = K and z standard normal.

    It takes the place of `LocScaleReparam(0)`: it removes the funnel between a latent field and
    its hyperparameters when the data are weak. The new site z is named `{name}_decentered`. It
    may be longer than n, since the terms of a sum are drawn separately. It costs as `sample` does.

    Example:
        >>> import numpyro
        >>> from gaussx.numpyro import MultivariateNormal, NonCenteredReparam
        >>> @numpyro.handlers.substitute(data={"x_decentered": jnp.ones(2)})
        ... @numpyro.handlers.reparam(config={"x": NonCenteredReparam()})
        ... def model():
        ...     return numpyro.sample("x", MultivariateNormal(1, 4 * jnp.eye(2)))
        >>> print(model())
        [3. 3.]
    """

    def __call__(self, name: str, fn: Any, obs: Any) -> tuple[Any, Any]:
        law, batch, event_dim = self._unwrap(fn)
        if obs is not None or not isinstance(law, MultivariateNormal):
            raise ValueError(
                "NonCenteredReparam needs a latent gaussx.numpyro.MultivariateNormal, but site "
                f"{name!r} is {'observed' if obs is not None else f'a {type(law).__name__}'}."
            )
        zeros = jnp.zeros(_noise.eval_shape(law).shape[-1:], law.loc.dtype)
        noise = self._wrap(dist.Normal(zeros, 1).to_event(1), batch, event_dim)
        return None, _coloured(law, numpyro.sample(f"{name}_decentered", noise))


@jax.jit
def _noise(law: MultivariateNormal) -> Array:
    return law._map(lambda K, x: jnp.zeros((*x.shape[:-1], root(K).width)), law.loc)


@jax.jit
def _coloured(law: MultivariateNormal, z: Array) -> Array:
    def colour(K: Operator, z: Array, loc: Array) -> Array:
        x = root(K).apply(z.reshape(-1, z.shape[-1]).T.astype(K.dtype)).T.reshape(loc.shape)
        return nan_unless(jnp.isfinite(x).all(), loc + x)

    return law._map(colour, z, law.loc)
