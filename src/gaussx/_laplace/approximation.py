"""`laplace` and its result."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._gaussian.arguments import as_mean
from .._gaussian.distribution import MultivariateNormal
from .._kernels.arrays import nan_unless
from .._kernels.devices import on_any_mesh
from .._operators.arguments import ArrayLike, promote
from ..observations._base import Likelihood, as_likelihood
from .newton import find_mode
from .priors import as_prior


class Laplace(eqx.Module):
    """The result of `laplace`.

    Attributes:
        posterior: The Gaussian at the mode, with the structure of the prior.
        log_marginal_likelihood: The approximation to log p(y). NaN unless `converged`, and for
            an improper prior.
        converged: Whether a strict local maximum was found. If not, `posterior` is centred on
            the last iterate, and its derivatives are NaN.
        likelihood: The one that was given.

    Example:
        >>> from gaussx.observations import ExponentialFamily, Normal
        >>> prior = gaussx.MultivariateNormal(0, 4 * jnp.eye(2))
        >>> fit = gaussx.laplace(prior, ExponentialFamily(Normal, indices=[0])([5], sigma=1))
        >>> print(fit.predictor.mean.round(4), fit.predictor.variance.round(4))
        [4.] [0.8]
    """

    posterior: MultivariateNormal
    log_marginal_likelihood: Float[Array, ""]
    converged: Bool[Array, ""]
    likelihood: Likelihood

    @property
    def predictor(self) -> MultivariateNormal:
        """The law of the linear predictors. Its `mean` and `variance` form no dense inverse."""
        A, offset = self.likelihood.predictor(len(self.posterior.loc))
        law = self.posterior.predict(A)
        return MultivariateNormal(law.loc + offset, law.cov_operator)


def laplace(
    prior: MultivariateNormal,
    likelihood: Likelihood,
    *,
    init: ArrayLike | None = None,
    max_steps: int = 200,
) -> Laplace:
    """Approximate p(x | y) by N(x̂, (K⁻¹ + W)⁻¹), with x̂ its mode and W = −`loghessian` there.

    The marginal likelihood is log p(y | x̂) − ½ (x̂ − μ)ᵀK⁻¹(x̂ − μ) − ½ log det(I + KW).
    Derivatives of every result, in the prior's parameters and the likelihood's, come from the
    implicit function theorem.

    Args:
        prior: N(μ, K). A covariance may be singular, and a precision singular or constrained.
        likelihood: From calling a model of `gaussx.observations` on its data.
        init: Where to start, of shape (n,) or a scalar. By default μ, or a point inside the
            links' domains if μ is not.
        max_steps: The most Newton steps to take.

    Steps share a factorisation while they converge quickly, and about five factorisations are
    usual. A Gaussian likelihood takes one, and is exact. The gradient costs about three more.

    Example:
        >>> from gaussx.observations import ExponentialFamily, Poisson
        >>> prior = gaussx.MultivariateNormal(0, [[2, 1], [1, 2]])
        >>> fit = gaussx.laplace(prior, ExponentialFamily(Poisson)([1, 1]))
        >>> print(fit.converged, fit.posterior.variance, f"{fit.log_marginal_likelihood:.4f}")
        True [0.625 0.625] -3.0397
    """
    if not isinstance(prior, MultivariateNormal):
        raise TypeError(
            f"`prior` must be a MultivariateNormal, got {type(prior).__name__}. "
            "Wrap a covariance: gaussx.MultivariateNormal(0, cov)."
        )
    size, likelihood = prior.cov_operator.shape[0], as_likelihood(likelihood, "likelihood")
    if likelihood.n_latent not in (None, size):
        raise ValueError(
            f"`prior` has {size} entries, but `likelihood` is for {likelihood.n_latent}."
        )
    return _laplace(
        prior, likelihood, None if init is None else as_mean(init, "init", size), max_steps
    )


@partial(jax.jit, static_argnames="max_steps")
@on_any_mesh
def _laplace(
    normal: MultivariateNormal, lik: Likelihood, start: Array | None, max_steps: int
) -> Laplace:
    normal, lik = promote((normal, lik))
    prior = as_prior(normal.loc, normal.cov_operator, lik)
    if lik.quadratic and lik.concave:
        W = -lik.loghessian(prior.loc)
        system = prior.system(W, True)
        u = nan_unless(system.ok, system.solve(lik.loggrad(prior.loc)))
        x, converged = prior.loc + prior.offset(u), jnp.isfinite(u).all()
    else:
        if start is None:
            inside = lik.initial(len(prior.loc))
            usable = jnp.isfinite(lik.loglik(prior.loc) + lik.loggrad(prior.loc).sum())
            start = prior.loc if inside is None else jnp.where(usable, prior.loc, inside)
        u, x, converged = find_mode(prior, lik, start.astype(prior.loc.dtype), max_steps)
        W = -lik.loghessian(x)
        system = prior.system(W, lik.concave)
        converged &= system.ok & (lik.concave or prior.is_definite(-lik.true_hessian(x)))
    value = lik.loglik(x) - 0.5 * ((prior.offset(u) * prior.pull(u)).sum() + system.logdet())
    posterior = MultivariateNormal(x, prior.posterior(W))
    return Laplace(posterior, nan_unless(converged, value), converged, lik)
