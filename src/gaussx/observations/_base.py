"""The two stages, model and likelihood, and the functions that evaluate them."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Float, PRNGKeyArray

from .._kernels.arrays import total
from .._kernels.derivatives import frozen
from .._kernels.devices import on_any_mesh
from .._operators.arguments import ArrayLike, float_type, numeric, promote, shaped
from .._operators.base import Operator
from .._operators.diagonal import Diagonal

Target = tuple[Operator, Array]
"""(B, b): x is well inside a link's domain where Bx is within about ½ of b."""


class Likelihood(eqx.Module):
    """log p(y | x) as a function of the latent vector x, of shape (n,).

    It is a pytree whose leaves are the data and the hyperparameters. Calling a model makes one.
    A subclass gives `pointwise_loglik`, `loghessian` and, unless it is concave, `curvature`.

    Example:
        >>> from gaussx.observations import ExponentialFamily, Poisson
        >>> lik = ExponentialFamily(Poisson)([3, 0])
        >>> print(lik.concave, lik.quadratic, gaussx.diag(lik.curvature(jnp.zeros(2))))
        True False [1. 1.]
    """

    @property
    def concave(self) -> bool:
        """Whether `curvature` is known to be minus `true_hessian`, whatever the values."""
        return False

    @property
    def quadratic(self) -> bool:
        """Whether `loglik` is known to be quadratic in x."""
        return False

    @property
    def n_latent(self) -> int | None:
        """The length of x, if this likelihood fixes it."""
        return None

    @abc.abstractmethod
    def pointwise_loglik(self, x: Float[Array, " n"]) -> Float[Array, " m"]:
        """One term per observation."""

    @abc.abstractmethod
    def loghessian(self, x: Float[Array, " n"]) -> Operator:
        """The Hessian of `loglik`, or its Gauss–Newton part for least squares."""

    def loglik(self, x: Float[Array, " n"]) -> Float[Array, ""]:
        """The sum of the terms."""
        return self.pointwise_loglik(x).sum()

    def summands(self, x: Float[Array, " n"]) -> Float[Array, " terms"]:
        """Terms that add up to `loglik`, as finely split as is known."""
        return self.pointwise_loglik(x)

    def loggrad(self, x: Float[Array, " n"]) -> Float[Array, " n"]:
        """The gradient of `loglik`."""
        return jax.grad(self.loglik)(self.latent(x))

    def true_hessian(self, x: Float[Array, " n"]) -> Operator:
        """The exact Hessian of `loglik`."""
        return self.loghessian(x)

    def curvature(self, x: Float[Array, " n"]) -> Operator:
        """A positive semi-definite stand-in for −`loghessian`, with the same structure."""
        if not self.concave:
            raise NotImplementedError(f"{type(self).__name__} must be `concave` or give this.")
        hessian = self.loghessian(x)
        return hessian.scaled(-jnp.ones((), hessian.dtype))

    def predictor(self, n: int) -> tuple[Operator, Float[Array, " m"]]:
        """(A, offset), where Ax + offset stacks the linear predictors."""
        dtype = float_type(self)
        return Diagonal(jnp.ones((), dtype), n), jnp.zeros(n, dtype)

    def targets(self, n: int) -> list[Target]:
        """What `initial` aims for: one entry for each link whose domain is bounded."""
        return []

    def initial(self, n: int) -> Float[Array, " n"] | None:
        """A latent vector inside the links' domains, or None if no link restricts x.

        It is a least-squares fit to a constant mean. That can miss when a design cannot come
        near a constant, and `loglik` is NaN there.
        """
        if not (targets := frozen(promote(self).targets(n))):
            return None

        def normal(x: Array) -> Array:
            return total(B.T @ (B @ x) for B, _ in targets)

        return cg(normal, total(B.T @ b for B, b in targets), tol=1e-6, maxiter=100)[0]

    def latent(self, x: ArrayLike) -> Float[Array, " n"]:
        """`x`, checked, in the float type of the results."""
        x = shaped(x, "x", ("n" if self.n_latent is None else self.n_latent,))
        return x.astype(float_type((self, x)))


class Conditional(eqx.Module):
    """The law of the data given the latent vector."""

    @property
    @abc.abstractmethod
    def mean(self) -> Any:
        """The mean of each observation."""

    @property
    @abc.abstractmethod
    def variance(self) -> Any:
        """The variance of each observation."""

    @abc.abstractmethod
    def log_prob(self, y: Any) -> Float[Array, "*batch"]:
        """The joint log-density of data of shape (*batch, m)."""

    @abc.abstractmethod
    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Any:
        """Draws of shape (*sample_shape, m)."""


class ObservationModel(eqx.Module):
    """How data arise from a latent vector. `model(y, mask=None, **hyperparams)` binds them.

    `mask` is True where a value was observed. The result is a `Likelihood`.

    Example:
        >>> from gaussx.observations import ExponentialFamily, NegativeBinomial
        >>> model = ExponentialFamily(NegativeBinomial)
        >>> print(model.hyperparams, model.optional)
        ('r',) ('exposure',)
    """

    @property
    @abc.abstractmethod
    def hyperparams(self) -> tuple[str, ...]:
        """The names that a call must give."""

    @property
    def optional(self) -> tuple[str, ...]:
        """The names that a call may give."""
        return ()

    @property
    def from_data(self) -> tuple[str, ...]:
        """The names that the data carry, so that only `conditional_distribution` needs them."""
        return ()

    @abc.abstractmethod
    def bind(self, y: Any, mask: Any, values: dict[str, Any]) -> Likelihood:
        """The likelihood, for hyperparameters whose names have been checked."""

    def given(self, x: Float[Array, " n"], values: dict[str, Any]) -> Conditional:
        """p(y | x), for hyperparameters whose names have been checked."""
        raise TypeError(f"{type(self).__name__} does not define a distribution over the data.")

    def __call__(self, y: Any = None, *, mask: Any = None, **hyperparams: Any) -> Likelihood:
        """The likelihood of `y`, with these hyperparameters."""
        _check_names(self, hyperparams, self.hyperparams)
        return self.bind(y, mask, hyperparams)


def as_model(model: Any, name: str) -> ObservationModel:
    """`model`, if it is one."""
    if not isinstance(model, ObservationModel):
        raise TypeError(
            f"`{name}` must be an observation model, such as ExponentialFamily(Poisson); "
            f"got {getattr(model, '__name__', type(model).__name__)}."
        )
    return model


def _check_names(model: ObservationModel, given: dict[str, Any], needed: tuple[str, ...]) -> None:
    known = needed + model.optional
    faults = [f"Unknown hyperparameter `{name}`." for name in given if name not in known]
    faults += [f"Missing hyperparameter `{name}`." for name in needed if name not in given]
    if faults:
        takes = [*needed, *(f"{name} (optional)" for name in model.optional)]
        raise TypeError(f"{' '.join(faults)} This model takes: {', '.join(takes) or 'none'}.")


@jax.jit(static_argnums=0)
@on_any_mesh
def _run(method: str, x: Array, lik: Likelihood) -> Any:
    return getattr(lik, method)(lik.latent(x))


def as_likelihood(lik: Any, name: str) -> Likelihood:
    """`lik`, if it is one."""
    if not isinstance(lik, Likelihood):
        raise TypeError(
            f"`{name}` must be a likelihood, got {type(lik).__name__}. "
            "Call a model with its data to get one: model(y, **hyperparams)."
        )
    return lik


def _evaluate(method: str, x: ArrayLike, lik: Likelihood) -> Any:
    return _run(method, numeric(x, "x"), as_likelihood(lik, "lik"))


def loglik(x: ArrayLike, lik: Likelihood) -> Float[Array, ""]:
    """log p(y | x) with every constant, for x of shape (n,). It costs one pass over the data.

    Example:
        >>> from gaussx.observations import Bernoulli, ExponentialFamily, loglik
        >>> print(loglik([800.0], ExponentialFamily(Bernoulli)([0])))
        -800.0
    """
    return _evaluate("loglik", x, lik)


def pointwise_loglik(x: ArrayLike, lik: Likelihood) -> Float[Array, " m"]:
    """log p(yᵢ | x) for each of the m observations, and 0 where masked. They sum to `loglik`.

    Example:
        >>> from gaussx.observations import ExponentialFamily, Poisson, pointwise_loglik
        >>> lik = ExponentialFamily(Poisson)([0, jnp.nan], mask=[True, False])
        >>> print(pointwise_loglik([0, 0], lik))
        [-1.  0.]
    """
    return _evaluate("pointwise_loglik", x, lik)


def loggrad(x: ArrayLike, lik: Likelihood) -> Float[Array, " n"]:
    """∇ₓ log p(y | x), of shape (n,), at about the cost of `loglik`.

    Example:
        >>> from gaussx.observations import ExponentialFamily, Poisson, loggrad
        >>> print(loggrad([0, 0], ExponentialFamily(Poisson)([3, 0])))
        [ 2. -1.]
    """
    return _evaluate("loggrad", x, lik)


def loghessian(x: ArrayLike, lik: Likelihood) -> Operator:
    """∇ₓ² log p(y | x), as an n×n operator that is diagonal, sparse, low-rank or dense.

    For least squares it is the Gauss–Newton part. Each model's docstring gives the cost.

    Example:
        >>> from gaussx.observations import ExponentialFamily, Normal, loghessian
        >>> lik = ExponentialFamily(Normal)([1, 2], sigma=0.5)
        >>> print(gaussx.diag(loghessian([0, 0], lik)))
        [-4. -4.]
    """
    return _evaluate("loghessian", x, lik)


def conditional_distribution(
    model: ObservationModel, x: ArrayLike, /, **hyperparams: Any
) -> Conditional:
    """p(y | x), with `mean`, `variance`, `log_prob(y)` and `sample(key, sample_shape=())`.

    `x` has shape (n,), and each result costs one pass over the m observations. A binomial model
    needs `trials=`. A composite model gives and takes tuples, with one entry per part.

    Example:
        >>> from gaussx.observations import Binomial, ExponentialFamily, conditional_distribution
        >>> law = conditional_distribution(ExponentialFamily(Binomial), [0, 0], trials=[4, 10])
        >>> print(law.mean, law.variance)
        [2. 5.] [1.  2.5]
    """
    model = as_model(model, "model")
    _check_names(model, hyperparams, model.hyperparams + model.from_data)
    return model.given(shaped(x, "x", ("n",)), hyperparams)
