"""Gaussian noise on a nonlinear function of the latent vector."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Float

from .._operators.arguments import float_type, shaped
from .._operators.base import Operator
from ._base import Conditional, Likelihood, ObservationModel
from ._colouring import check_size, derivative
from ._continuous import Normal
from ._exponential import ExponentialFamily, FamilyLikelihood
from ._function import Bound, Function, as_names
from ._transformed import pull_back


class NonlinearLeastSquaresModel(ObservationModel):
    """y ~ N(f(x), sigma²), with the Gauss–Newton Hessian −JᵀWJ, where W = diag(1/sigma²).

    Args:
        f: Maps shape (n,) to (m,). It may close over arrays, even traced ones, or be an
            Equinox module.
        n: The length of x.
        hyperparams: The names of the keywords of `f`. A call gives these and `sigma`.
        sparsity: The pattern of the Jacobian J, of shape (m, n). By default it is found from `f`.

    J costs one product per colour, which is about the number of entries in its fullest row.

    Example:
        >>> from gaussx.observations import NonlinearLeastSquaresModel, loghessian
        >>> lik = NonlinearLeastSquaresModel(lambda x: x**2, 2)([0, 0], sigma=1)
        >>> print(gaussx.diag(loghessian([1, 2], lik)))
        [ -4. -16.]
    """

    f: Function
    names: tuple[str, ...] = eqx.field(static=True)

    def __init__(
        self, f: Callable[..., Any], n: int, hyperparams: Sequence[str] = (), sparsity: Any = None
    ):
        self.f, self.names = Function(f, "f", n, sparsity), as_names(hyperparams)

    @property
    def hyperparams(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(("sigma", *self.names)))

    def bind(self, y: Any, mask: Any, values: dict[str, Any]) -> Likelihood:
        f = self._bound(values)
        shaped(y, "y", f.program.shape)
        if f.program.jacobian is None:
            check_size(f.program.shape[0], self.f.source.n, "Jacobian")
        noise = ExponentialFamily(Normal).bind(y, mask, {"sigma": values["sigma"]})
        return LeastSquaresLikelihood(f, noise)

    def given(self, x: Float[Array, " n"], values: dict[str, Any]) -> Conditional:
        f, x = self._bound(values), shaped(x, "x", (self.f.source.n,))
        mean = f(x.astype(float_type((f, x))))
        return ExponentialFamily(Normal).given(mean, {"sigma": values["sigma"]})

    def _bound(self, values: dict[str, Any]) -> Bound:
        f = self.f.bind({name: values[name] for name in self.names})
        if len(f.program.shape) != 1:
            raise ValueError(f"`f` must return a vector, got shape {f.program.shape}.")
        return f


class LeastSquaresLikelihood(Likelihood):
    """`noise`, at f(x)."""

    f: Bound
    noise: FamilyLikelihood

    @property
    def n_latent(self) -> int:
        return self.f.program.x.shape[0]

    def pointwise_loglik(self, x: Float[Array, " n"]) -> Float[Array, " m"]:
        return self.noise.pointwise_loglik(self.f(self.latent(x)))

    def loggrad(self, x: Float[Array, " n"]) -> Float[Array, " n"]:
        mean, pull = jax.vjp(self.f, self.latent(x))
        return pull(self.noise.loggrad(mean))[0]

    def loghessian(self, x: Float[Array, " n"]) -> Operator:
        x = self.latent(x)
        return pull_back(self._jacobian(x), self.noise.loghessian(self.f(x)))

    def true_hessian(self, x: Float[Array, " n"]) -> Operator:
        return derivative(self.loggrad, self.latent(x), self.f.program.gram, symmetric=True)

    def curvature(self, x: Float[Array, " n"]) -> Operator:
        x = self.latent(x)
        return pull_back(self._jacobian(x), self.noise.curvature(self.f(x)))

    def _jacobian(self, x: Float[Array, " n"]) -> Operator:
        return derivative(self.f, x, self.f.program.jacobian)
