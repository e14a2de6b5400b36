"""Independent observations from one family, each with its own predictor."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .._kernels.arrays import nan_unless
from .._kernels.devices import on_any_mesh
from .._operators.arguments import ArrayLike, as_float, as_mask, float_type, promote, shaped
from .._operators.base import Operator
from .._operators.diagonal import Diagonal
from ._base import Conditional, Likelihood, ObservationModel, Target
from ._continuous import Normal
from ._discrete import BinomialObservations
from ._family import Family, slope
from ._indices import Indices
from ._links import Link

Term = Callable[[Family, Array, Array], Array]


class ExponentialFamily(ObservationModel):
    """yᵢ ~ family(μᵢ) independently, where link(μᵢ) = x[indices[i]].

    Args:
        family: `Normal`, `StudentT`, `Gamma`, `Poisson`, `NegativeBinomial`, `Bernoulli` or
            `Binomial`. Each hyperparameter is a scalar, or has the data's shape (m,).
        link: Default: the family's own. A mean outside the family's range gives NaN.
        indices: Shape (m,), and they may repeat. Default: one observation per latent entry.

    The Hessian is diagonal, and everything costs O(m + n).

    Example:
        >>> from gaussx.observations import ExponentialFamily, Poisson, loggrad
        >>> model = ExponentialFamily(Poisson, indices=[2, 0, 2])
        >>> print(loggrad(jnp.zeros(3), model([4, 0, 3])))
        [-1.  0.  5.]
    """

    family: type[Family] = eqx.field(static=True)
    link: Link
    indices: Indices | None

    def __init__(
        self, family: type[Family], link: Link | None = None, *, indices: ArrayLike | None = None
    ):
        if not (isinstance(family, type) and issubclass(family, Family)):
            raise TypeError(f"`family` must be a class of gaussx.observations, got {family!r}.")
        if not isinstance(link, Link | None):
            raise TypeError(f"`link` must be an instance such as LogLink(), got {link!r}.")
        self.family, self.link = family, family.default_link() if link is None else link
        self.indices = None if indices is None else Indices(indices)

    @property
    def hyperparams(self) -> tuple[str, ...]:
        return self.family.hyperparams

    @property
    def optional(self) -> tuple[str, ...]:
        return self.family.optional

    @property
    def from_data(self) -> tuple[str, ...]:
        return self.family.from_data

    def bind(self, y: Any, mask: Any, values: dict[str, Any]) -> "FamilyLikelihood":
        y, carried = self.family.unpack(y)
        data = shaped(y, "y", ("m" if self.indices is None else self.indices.count,))
        mask = None if mask is None else as_mask(mask, "mask", len(data))
        if self.indices is not None:
            self.indices.check_sign(mask)
        family = self.family.build(self.link, values | carried, len(data), y, mask)
        mask = None if mask is None else jnp.asarray(mask)
        return FamilyLikelihood(family, data, mask, self.indices)

    def given(self, x: Float[Array, " n"], values: dict[str, Any]) -> Conditional:
        if self.indices is not None:
            x = self.indices.take(shaped(x, "x", (self.indices.size or "n",)))
        return promote(FamilyConditional(self.family.build(self.link, values, len(x)), x))


class FamilyLikelihood(Likelihood):
    """`ExponentialFamily`, with its data."""

    family: Family
    y: Float[Array, " m"]
    mask: Bool[Array, " m"] | None
    indices: Indices | None

    @property
    def concave(self) -> bool:
        return type(self.family.link) in self.family.concave_links

    @property
    def quadratic(self) -> bool:
        return self.concave and type(self.family) is Normal

    @property
    def n_latent(self) -> int | None:
        return self.y.shape[-1] if self.indices is None else self.indices.size

    def pointwise_loglik(self, x: Float[Array, " n"]) -> Float[Array, " m"]:
        return self._each(type(self.family).log_prob, x)

    def loggrad(self, x: Float[Array, " n"]) -> Float[Array, " n"]:
        return self._summed(_first, x)

    def loghessian(self, x: Float[Array, " n"]) -> Operator:
        second = self._summed(_second, x)
        uniform = self.mask is None and self.indices is None and len(x) and self.quadratic
        if uniform and not self.family.values["sigma"].ndim:  # Kronecker priors absorb a scalar.
            return Diagonal(nan_unless(jnp.isfinite(second).all(), second[0]), len(x))
        return Diagonal(second, len(x))

    def curvature(self, x: Float[Array, " n"]) -> Operator:
        if self.concave:
            return super().curvature(x)
        return Diagonal(self._summed(type(self.family).weight, x), len(x))

    def predictor(self, n: int) -> tuple[Operator, Float[Array, " m"]]:
        if self.indices is None:
            return super().predictor(n)
        dtype = float_type(self)
        return self.indices.matrix(n, dtype), jnp.zeros(self.indices.count, dtype)

    def targets(self, n: int) -> list[Target]:
        if self.family.bounds() == (None, None):
            return []
        family, y = self._cleaned()
        eta = family.link(family.level(y))
        # The domains end at 0, or at 1 around a level of ½, so |η| is the room for error.
        weights = self._observed(jnp.ones_like(y) / jnp.where(eta == 0, 1, abs(eta)), 0)
        return [(Diagonal(weights, len(y)) @ self.predictor(n)[0], weights * eta)]

    def _observed(self, values: Array, other: Array | float) -> Array:
        return values if self.mask is None else jnp.where(self.mask, values, other)

    def _cleaned(self) -> tuple[Family, Array]:
        """The family and data as vectors, with valid stand-ins where masked."""
        if self.y.ndim > 1:
            raise ValueError("The likelihood holds a batch of data. Use it under jax.vmap.")
        return self.family.restricted(self.mask, self.y.shape), self._observed(self.y, 1)

    def _each(self, term: Term, x: Float[Array, " n"]) -> Float[Array, " m"]:
        lik, x = promote((self, self.latent(x)))
        family, y = lik._cleaned()
        eta = x if self.indices is None else self.indices.take(x)
        eta = self._observed(eta, family.centre(x.dtype))
        return self._observed(nan_unless(family.valid(eta, y), term(family, y, eta)), 0)

    def _summed(self, term: Term, x: Float[Array, " n"]) -> Float[Array, " n"]:
        each = self._each(term, x)
        return each if self.indices is None else self.indices.spread(each, len(x))


def _first(family: Family, y: Array, eta: Array) -> Array:
    return slope(lambda eta: family.kernel(y, eta))(eta)


def _second(family: Family, y: Array, eta: Array) -> Array:
    return slope(lambda eta: _first(family, y, eta))(eta)


class FamilyConditional(Conditional):
    """A family at given predictors. Its results are floats, so that they can be NaN."""

    family: Family
    eta: Float[Array, " m"]

    @property
    def mean(self) -> Float[Array, " m"]:
        return nan_unless(self.family.valid(self.eta), self.family.mean(self.eta))

    @property
    def variance(self) -> Float[Array, " m"]:
        return nan_unless(self.family.valid(self.eta), self.family.variance(self.eta))

    def log_prob(self, y: Any) -> Float[Array, "*batch"]:
        family, size = self.family, len(self.eta)
        y, carried = family.unpack(y) if isinstance(y, BinomialObservations) else (y, {})
        data = as_float(y, "y")
        if data.shape[-1:] != (size,):
            raise ValueError(f"`y` must have shape (..., {size}), got {data.shape}.")
        family = family.build(family.link, family.values | carried, size, y)
        return _log_prob(family, data, self.eta)

    def sample(
        self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()
    ) -> Float[Array, "*sample m"]:
        return _sample(self.family, key, self.eta, (*sample_shape, len(self.eta)))


@jax.jit
@on_any_mesh
def _log_prob(family: Family, y: Array, eta: Array) -> Array:
    family, y, eta = promote((family, y, eta))
    family, eta = family.restricted(None, y.shape), jnp.broadcast_to(eta, y.shape)
    return nan_unless(family.valid(eta, y), family.log_prob(y, eta)).sum(-1)


@jax.jit(static_argnums=3)
@on_any_mesh
def _sample(family: Family, key: PRNGKeyArray, eta: Array, shape: tuple[int, ...]) -> Array:
    # A rejection sampler may never finish on parameters that are out of range.
    ok = jnp.broadcast_to(family.valid(eta), shape)
    eta = jnp.where(ok, jnp.broadcast_to(eta, shape), family.centre(eta.dtype))
    return nan_unless(ok, family.restricted(ok, shape).sample(key, eta, shape).astype(eta.dtype))
