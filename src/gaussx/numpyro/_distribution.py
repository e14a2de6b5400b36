"""The distribution."""

# NumPyro's base classes declare as plain methods and properties what is jitted or constant here.
# pyright: reportIncompatibleMethodOverride=false

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.core import Tracer
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro.distributions import constraints
from numpyro.distributions.batch_util import promote_batch_shape

from .._factor.constrained import precision_form
from .._gaussian.distribution import MultivariateNormal as Core
from .._linalg import inv
from .._operators.arguments import ArrayLike, as_float, promote
from .._operators.base import Operator, OperatorLike, as_square
from .._operators.compiled import traceable
from .._operators.declared import psd
from ._batches import broadcast, each, leading, mapped, padded, stretched
from ._support import Subspace, constraint_rows


class MultivariateNormal(dist.Distribution):
    """N(loc, K) for NumPyro, given K or K⁻¹ as any operator.

    Args:
        loc: The mean, of shape (*batch, n), or a scalar.
        cov_operator: K: an operator, or dense matrices of shape (*batch, n, n).
        precision_operator: K⁻¹, likewise. Give exactly one of the two.
        validate_args: As in NumPyro. A K that is not positive definite gives NaN, which NUTS
            rejects. It raises only if this is True and its values are known.

    Each method costs one factorisation for each distinct K, so a plate shares one. For a batch
    of structured operators, `jax.vmap` the constructor. If K has constraints, as the intrinsic
    priors of `gaussx.gmrf` do, the support is the subspace through `loc` that they leave.

    Example:
        >>> from gaussx.numpyro import MultivariateNormal
        >>> K = gaussx.add_diagonal(gaussx.Kronecker(jnp.eye(2), jnp.ones((3, 3))), 0.5)
        >>> print(MultivariateNormal(0, K).expand([2]).log_prob(jnp.ones(6)).round(4))
        [-6.2372 -6.2372]
    """

    arg_constraints = {"loc": constraints.real_vector, "cov_operator": constraints.dependent}  # noqa: RUF012
    reparametrized_params = ["loc", "cov_operator"]  # noqa: RUF012
    pytree_data_fields = ("loc", "_cov")
    pytree_aux_fields = ("_constraints",)

    loc: Float[Array, "*batch n"]
    _cov: Operator
    """Every leaf has the batch axes in front, of length 1 where the covariance is shared."""
    _constraints: int

    def __init__(
        self,
        loc: ArrayLike = 0.0,
        cov_operator: OperatorLike | None = None,
        precision_operator: OperatorLike | None = None,
        *,
        validate_args: bool | None = None,
    ):
        if (cov_operator is None) == (precision_operator is None):
            raise ValueError(
                "Give exactly one of `cov_operator` and `precision_operator`. For a gaussx "
                "distribution, pass its `loc` and its `cov_operator`."
            )
        name, given, build = "cov_operator", cov_operator, Core
        if given is None:
            name, given, build = "precision_operator", precision_operator, Core.from_precision
        given, loc = traceable(given, name), as_float(loc, "loc")
        batch = getattr(given, "shape", ())[:-2]

        def covariance(op: OperatorLike) -> Operator:
            op, _ = promote((as_square(op, name), loc))
            self._event_shape = op.shape[:1]
            cov = build(0, op).cov_operator
            rows = constraint_rows.eval_shape(cov)
            self._constraints = 0 if rows is None else len(rows)
            return cov

        self._set(loc, mapped(covariance, len(batch))(given), batch)
        super().__init__((), self._event_shape, validate_args=validate_args)
        if validate_args and not isinstance(entropy := self.entropy(), Tracer):  # noqa: SIM102
            if not jnp.isfinite(entropy).all():
                raise ValueError(f"`{name}` must be positive definite.")

    def _set(self, loc: Array, cov: Operator, cov_batch: tuple[int, ...]) -> None:
        (size,) = self.event_shape
        if loc.shape[-1:] not in [(), (1,), (size,)]:
            raise ValueError(f"`loc` must have shape (..., {size}) or (), got {loc.shape}.")
        batch = broadcast(loc=loc.shape[:-1], covariance=cov_batch)
        loc, cov = promote((loc, cov))
        self.loc, self._cov = (
            stretched(loc, batch, size),
            padded(cov, len(batch) - len(cov_batch)),
        )

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """Read from the leaves, so that it is right after `vmap` and `scan` too."""
        return self.loc.shape[:-1]

    @property
    def cov_operator(self) -> Operator:
        """K. Its leaves have the batch axes in front, unless the whole batch shares it."""
        if any(length != 1 for length in self._cov_batch):
            return self._cov
        return jax.tree.map(lambda x: x.reshape(x.shape[len(self.batch_shape) :]), self._cov)

    @property
    def precision_operator(self) -> Operator:
        """K⁻¹, if the whole batch shares it."""
        form = precision_form(cov := self.cov_operator)
        return inv(psd(cov)) if form is None else form.precision

    @property
    def _cov_batch(self) -> tuple[int, ...]:
        return leading(self._cov, len(self.batch_shape))

    @property
    def scale(self) -> Array:
        """Only `LocScaleReparam` asks for this."""
        raise AttributeError(
            "A multivariate normal has no elementwise `scale`. In place of LocScaleReparam, use "
            "gaussx.numpyro.NonCenteredReparam."
        )

    @constraints.dependent_property(is_discrete=False, event_dim=1)  # pyright: ignore[reportArgumentType]
    def support(self) -> constraints.Constraint:
        """All vectors, or the subspace that the constraints leave."""
        return Subspace(self) if self._constraints else constraints.real_vector

    def get_args(self) -> dict[str, Any]:
        return {"loc": self.loc, "cov_operator": self.cov_operator}

    def expand(self, batch_shape: Sequence[int]) -> "MultivariateNormal":
        """The same law over a larger batch, which shares its covariances."""
        batch, result = tuple(batch_shape), copy.copy(self)
        if broadcast(old=self.batch_shape, new=batch) != batch:
            raise ValueError(f"Cannot expand the batch shape {self.batch_shape} to {batch}.")
        result._set(stretched(self.loc, batch, *self.event_shape), self._cov, self._cov_batch)
        return result

    def _map(self, fn: Callable[..., Array], *arrays: Array) -> Array:
        """fn(K, *arrays) for each distinct K, with vectors that broadcast against the batch."""
        batch = broadcast(value=arrays[0].shape[:-1], distribution=self.batch_shape)
        arrays = tuple(stretched(x, batch, x.shape[-1]) for x in arrays)
        return each(fn, len(self.batch_shape), [self._cov], *arrays)

    def log_prob(self, value: ArrayLike, intermediates: Any = None) -> Float[Array, "..."]:
        """The log-density at `value` of shape (..., n). It is −∞ off the constraints."""
        value = as_float(value, "value")
        if value.shape[-1:] != self.event_shape:
            raise ValueError(
                f"`value` must have shape (..., {self.shape()[-1]}), got {value.shape}."
            )
        density = self._log_prob(value)
        if self._validate_args or self._constraints:
            check = self._validate_sample if self._validate_args else self.support
            return jnp.where(jnp.asarray(check(value)), density, -jnp.inf)
        return density

    @jax.jit
    def _log_prob(self, value: Array) -> Array:
        return self._map(lambda K, x, loc: Core(0, K).log_prob(x - loc), value, self.loc)

    def sample(
        self, key: PRNGKeyArray | None, sample_shape: Sequence[int] = ()
    ) -> Float[Array, "... n"]:
        """Draws, differentiable in the mean and the covariance. The covariance may be singular."""
        if key is None:
            raise TypeError("Sampling needs a key. Run the model under numpyro.handlers.seed.")
        return self._sample(key, tuple(sample_shape))

    @partial(jax.jit, static_argnames="shape")
    def _sample(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return each(
            lambda K, key, loc: loc + Core(0, K).sample(key, loc.shape[:-1]),
            len(self.batch_shape),
            [self._cov, jax.random.split(key, self._cov_batch)],
            jnp.broadcast_to(self.loc, self.shape(shape)),
        )

    @property
    def mean(self) -> Float[Array, "*batch n"]:
        """The mean."""
        return self.loc

    mode = mean

    @property
    @jax.jit
    def variance(self) -> Float[Array, "*batch n"]:
        """The marginal variances."""
        return self._map(lambda K, x: jnp.broadcast_to(Core(0, K).variance, x.shape), self.loc)

    @jax.jit
    def entropy(self) -> Float[Array, "*batch"]:
        """½ (n + n log 2π + log det K), on the support."""
        return self._map(lambda K, x: jnp.full(x.shape[:-1], Core(0, K).entropy()), self.loc)


promote_batch_shape.register(MultivariateNormal, lambda law: law)
