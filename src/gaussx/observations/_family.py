"""What a family of distributions provides, and the checks that all families share."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, PRNGKeyArray

from .._operators.arguments import numeric, shaped
from ._links import Link

Rule = tuple[str, str, Any]
"""An argument's name, what it must be, and where that holds."""


def slope(fn: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """The derivative of a function that acts entry by entry."""
    return lambda eta: jax.jvp(fn, (eta,), (jnp.ones_like(eta),))[1]


def positive(name: str, value: Any) -> Rule:
    """The rule for a scale or a shape."""
    return name, "positive and finite", (value > 0) & (value < math.inf)


def counts(name: str, value: Any) -> Rule:
    """The rule for a count."""
    return name, "a whole number, at least 0", (value >= 0) & (value % 1 == 0)


class Family(eqx.Module):
    """The law of one observation y given its predictor η. Methods act entry by entry."""

    link: Link
    values: dict[str, Array]

    hyperparams: ClassVar[tuple[str, ...]] = ()
    optional: ClassVar[tuple[str, ...]] = ()
    """These default to 1."""
    from_data: ClassVar[tuple[str, ...]] = ()
    default_link: ClassVar[type[Link]]
    concave_links: ClassVar[tuple[type[Link], ...]] = ()
    means: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    """The open interval of valid means."""

    def __init__(self, link: Any = None, values: Any = None):
        if values is None:
            name = type(self).__name__
            raise TypeError(f"A family is not called. Pass its class: ExponentialFamily({name}).")
        self.link, self.values = link, values

    @abc.abstractmethod
    def kernel(self, y: Array, eta: Array) -> Array:
        """The terms of the log-density that involve η, in the form that differentiates best."""

    @abc.abstractmethod
    def log_prob(self, y: Array, eta: Array) -> Array:
        """The whole log-density, in the form that cancels least."""

    @abc.abstractmethod
    def weight(self, y: Array, eta: Array) -> Array:
        """A stand-in for −∂²/∂η² that is never negative, such as the Fisher information."""

    @abc.abstractmethod
    def variance(self, eta: Array) -> Array:
        """Var y."""

    @abc.abstractmethod
    def sample(self, key: PRNGKeyArray, eta: Array, shape: tuple[int, ...]) -> Array:
        """Draws of that shape."""

    def mean(self, eta: Array) -> Array:
        """E y."""
        return self.link.mean(eta)

    def level(self, y: Array) -> Array:
        """A typical value of the link's mean, strictly inside `means`."""
        return jnp.full((), 0.5, y.dtype)

    def rules(self) -> list[Rule]:
        """What the hyperparameters must satisfy. Rules must work on NumPy arrays too."""
        return [positive(name, self.values[name]) for name in self.hyperparams]

    def support(self, y: Any) -> list[Rule]:
        """What the data must satisfy."""
        return [("y", "finite", abs(y) < math.inf)]

    @classmethod
    def unpack(cls, y: Any) -> tuple[Any, dict[str, Any]]:
        """The observed values, and the entries of `from_data`."""
        return y, {}

    @classmethod
    def build(
        cls, link: Link, given: dict[str, Any], size: int, y: Any = None, mask: Any = None
    ) -> Self:
        """The family for `size` observations, after checking what is concrete."""
        given = dict.fromkeys(cls.optional, 1.0) | {
            name: value
            for name, value in given.items()
            if value is not None or name not in cls.optional
        }
        values = {name: shaped(value, name, (), (size,)) for name, value in given.items()}
        cls(link, {name: _host(value, name) for name, value in given.items()}).check(y, mask)
        return cls(link, values)

    def check(self, y: Any = None, mask: Any = None) -> None:
        """Raise if a rule is known to be broken where `mask` is True."""
        y = None if y is None else _host(y, "y")
        with np.errstate(invalid="ignore"):
            rules = self.rules() + ([] if y is None else self.support(y))
        for name, what, holds in rules:
            holds = holds if mask is None or not holds.ndim else holds | ~mask
            if isinstance(holds, Tracer) or np.all(holds):
                continue
            at = np.unravel_index(np.argmin(holds), holds.shape)
            got = np.broadcast_to(np.asarray(self.values.get(name, y)), holds.shape)[at]
            where = f" at index {', '.join(map(str, at))}" if at else ""
            hint = " Mark missing data with `mask=`." if at and np.isnan(got) else ""
            raise ValueError(
                f"`{name}` must be {what} for {type(self).__name__}, got {got:g}{where}.{hint}"
            )

    def restricted(self, keep: Array | None, shape: tuple[int, ...]) -> Self:
        """With hyperparameters of that shape, which are 1 outside `keep`: every rule allows 1."""
        values = {name: jnp.broadcast_to(value, shape) for name, value in self.values.items()}
        if keep is not None:
            values = {name: jnp.where(keep, value, 1) for name, value in values.items()}
        return type(self)(self.link, values)

    def centre(self, dtype: jnp.dtype) -> Array:
        """A predictor that is valid for every family."""
        return self.link(jnp.full((), 0.5, dtype))

    def bounds(self) -> tuple[float | None, float | None]:
        """The ends of `means` that the link can overstep."""
        (low, high), (least, most) = self.means, self.link.image
        return low if least < low else None, high if most > high else None

    def valid(self, eta: Array, y: Array | None = None) -> Array:
        """Where the rules hold and the mean is in range."""
        ok = ~jnp.isnan(eta)
        for _, _, holds in self.rules() + ([] if y is None else self.support(y)):
            ok &= holds
        low, high = self.bounds()
        # The logarithms tell a mean that is in range from one that has rounded to its end.
        if low is not None:
            ok &= self.link.log_mean(eta) > -math.inf
        if high is not None:
            ok &= self.link.log_complement(eta) > -math.inf
        return ok


def _host(value: Any, name: str) -> Any:
    """A NumPy array if the values are known, so that they can be checked even under `jit`."""
    value = numeric(value, name)
    return value * 1.0 if isinstance(value, Tracer) else np.asarray(value, float)
