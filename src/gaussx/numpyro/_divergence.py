"""The analytic KL divergence, between our distribution and NumPyro's Gaussians."""

from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jaxtyping import Array, Float

from .._factor.dense import Cholesky
from .._gaussian.divergence import dist_kl_divergence
from .._kernels.cholesky import Blocked
from .._kernels.derivatives import frozen
from .._kernels.products import dot
from .._operators.arguments import as_float
from .._operators.base import Operator
from .._operators.diagonal import Diagonal
from .._operators.low_rank import LowRankUpdate
from ._batches import broadcast, each, mapped, stretched
from ._distribution import MultivariateNormal


class _Given(Cholesky):
    """A factor that no cancellation went into, however small its pivots."""

    def headroom(self) -> Float[Array, ""]:
        return jnp.ones((), self.dtype)


def _from_root(L: Float[Array, "n n"]) -> Operator:
    """LLᵀ with L as its factor. Factorising it again would fail if L is ill-conditioned."""
    L = jnp.tril(L)
    factor = Blocked(frozen(L).T)
    return _Given(factor.ok(), dot(L, L.T), factor)


def _converted(law: Any) -> MultivariateNormal:
    """One of NumPyro's Gaussians on vectors, with its structure."""
    if isinstance(law, MultivariateNormal):
        return law
    if isinstance(law, dist.MultivariateNormal):
        L = as_float(law.scale_tril, "scale_tril")
        build, parts, batch = _from_root, [L], L.shape[:-2]
    elif isinstance(law, dist.LowRankMultivariateNormal):
        d, U = as_float(law.cov_diag, "cov_diag"), as_float(law.cov_factor, "cov_factor")
        batch = broadcast(cov_diag=d.shape[:-1], cov_factor=U.shape[:-2])
        parts = [stretched(d, batch, U.shape[-2]), jnp.broadcast_to(U, batch + U.shape[-2:])]
        build = lambda d, U: LowRankUpdate(Diagonal(d), U)  # noqa: E731
    else:
        base = law.base_dist
        base = base.base_dist if isinstance(base, dist.ExpandedDistribution) else base
        if not isinstance(base, dist.Normal) or law.event_dim != 1:
            raise NotImplementedError  # The ELBO then estimates the divergence by sampling.
        scale = as_float(base.scale, "scale")
        batch = scale.shape[:-1]
        parts = [stretched(scale**2, batch, *law.event_shape)]
        build = Diagonal
    result = mapped(lambda *x: MultivariateNormal(0, build(*x)), len(batch))(*parts)
    result._set(as_float(law.mean, "loc"), result._cov, batch)
    return result


def _kl_divergence(p: Any, q: Any) -> Float[Array, "*batch"]:
    p, q = _converted(p), _converted(q)
    if p.event_shape != q.event_shape:
        raise ValueError(f"The event shapes {p.event_shape} (p) and {q.event_shape} (q) differ.")
    batch = broadcast(p=p.batch_shape, q=q.batch_shape)
    p, q = p.expand(batch), q.expand(batch)

    def divergence(P: Operator, Q: Operator, p_loc: Array, q_loc: Array) -> Array:
        return mapped(lambda a, b: dist_kl_divergence(a, P, b, Q), p_loc.ndim - 1)(p_loc, q_loc)

    return each(divergence, len(batch), [p._cov, q._cov], p.loc, q.loc)


_GAUSSIANS = (
    MultivariateNormal,
    dist.MultivariateNormal,
    dist.LowRankMultivariateNormal,
    dist.Independent,
)
dist.kl_divergence.add((MultivariateNormal, _GAUSSIANS), _kl_divergence)  # pyright: ignore[reportFunctionMemberAccess]
dist.kl_divergence.add((_GAUSSIANS, MultivariateNormal), _kl_divergence)  # pyright: ignore[reportFunctionMemberAccess]
