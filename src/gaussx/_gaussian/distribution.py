"""`MultivariateNormal`: the Gaussian functions as methods of one pytree."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._factor.base import unwrapped
from .._factor.constrained import PrecisionForm, holds_inverse, on_support, precision_form
from .._factor.inverse import Inverse
from .._factor.roots import root
from .._kernels.arrays import diagonal_of, nan_unless, nonnegative, plus_diagonal, sym, total
from .._kernels.derivatives import frozen
from .._kernels.devices import on_any_mesh
from .._operators.arguments import (
    ArrayLike,
    as_float,
    as_indices,
    promote,
    split_indices,
    unbatched,
)
from .._operators.base import DIAGONAL, Operator, OperatorLike, Sum, as_square, shared_tags
from .._operators.compiled import compiled
from .._operators.congruence import Spread, restrict
from .._operators.declared import psd, undeclared
from .._operators.dense import Dense
from .._operators.low_rank import LowRankUpdate
from .._operators.method import method_of
from .._operators.normalise import diagonal, is_dense, normalise
from .arguments import as_data, as_design, as_mean, as_noise, standard_form
from .conditioning import MANY, compiled_conditional
from .density import LOG_2PI, log_density
from .posterior import (
    covariance_update,
    diagonal_update,
    precision_constrain,
    precision_update,
    valid_noise,
)


class MultivariateNormal(eqx.Module):
    """N(loc, cov_operator), with `loc` of shape (n,) or a scalar.

    It is a pytree, so it can be vmapped, differentiated, or carried through `scan`. Its leaves
    are the full mean vector and the covariance's own arrays, with no constraint: to train a
    covariance, build it inside the loss from a factor or from logarithms.

    Each method keeps the structure of the covariance, and factorises it when it needs to; pass
    `factorize(cov)` to do that once.

    Example:
        >>> prior = gaussx.MultivariateNormal(0, 4 * jnp.eye(2))
        >>> posterior = prior.update(H=[[1, 0]], y=[5], noise=1)
        >>> print(posterior.mean.round(4), posterior.variance.round(4))
        [4. 0.] [0.8 4. ]
    """

    loc: Float[Array, " n"]
    cov_operator: Operator
    """The covariance, as an operator."""

    def __init__(self, loc: ArrayLike, cov_operator: OperatorLike):
        cov = standard_form(as_square(cov_operator, "cov_operator"))
        self.loc, self.cov_operator = promote((as_mean(loc, "loc", cov.shape[0]), cov))

    @classmethod
    def from_precision(cls, loc: ArrayLike, precision: OperatorLike) -> "MultivariateNormal":
        """N(loc, precision⁻¹). `condition` and `update` then work on the precision.

        Example:
            >>> print(gaussx.MultivariateNormal.from_precision(0, 4 * jnp.eye(2)).variance)
            [0.25 0.25]
        """
        return cls(loc, Inverse(standard_form(psd(as_square(precision, "precision")))))

    @property
    def mean(self) -> Float[Array, " n"]:
        """The mean."""
        return self.loc

    @property
    def variance(self) -> Float[Array, " n"]:
        """The marginal variances, of shape (n,). None is ever below zero.

        It costs `diag`, or `diag_inv` in precision form.

        Example:
            >>> print(gaussx.MultivariateNormal(0, gaussx.Toeplitz([2, 1])).variance)
            [2. 2.]
        """
        return _variance(self.cov_operator)

    def log_prob(self, x: ArrayLike) -> Float[Array, "*batch"]:
        """The log-density at `x` of shape (..., n), from one factorisation.

        Example:
            >>> p = gaussx.MultivariateNormal([1, 2], [[2, 1], [1, 2]])
            >>> print(p.log_prob([[1, 2], [2, 4]]).round(4))
            [-2.3872 -3.3872]
        """
        return _log_prob(self.loc, self.cov_operator, x)

    def sample(
        self, key: PRNGKeyArray, sample_shape: int | Sequence[int] = ()
    ) -> Float[Array, "*sample_shape n"]:
        """Draws of shape (*sample_shape, n), differentiable in the mean and the covariance.

        The covariance may be singular. In a sum of structured terms, each but the low-rank
        ones must be positive semi-definite, since each is drawn separately.

        It costs one factorisation, and one product for each draw.

        Example:
            >>> p = gaussx.MultivariateNormal([1, 2], [[2, 1], [1, 2]])
            >>> p.sample(jax.random.key(0), (5, 3)).shape
            (5, 3, 2)
        """
        shape = tuple(sample_shape) if isinstance(sample_shape, Sequence) else (sample_shape,)
        return _sample(self.loc, self.cov_operator, key, shape)

    def entropy(self) -> Float[Array, ""]:
        """½ (n + n log 2π + log det K), from one factorisation.

        Example:
            >>> print(f"{gaussx.MultivariateNormal(0, [[1]]).entropy():.4f}")
            1.4189
        """
        return _entropy(self.cov_operator)

    def marginal(self, idx: ArrayLike | slice) -> "MultivariateNormal":
        """The law of x[idx], for distinct indices in any order. It factorises nothing.

        Example:
            >>> p = gaussx.MultivariateNormal([1, 2], [[2, 1], [1, 2]])
            >>> print(p.marginal([1]).mean)
            [2.]
        """
        idx = as_indices(idx, "idx", len(self.loc))
        return _marginal(self.loc, self.cov_operator, idx)

    def condition(self, obs_idx: ArrayLike | slice, obs_values: ArrayLike) -> "MultivariateNormal":
        """The law of the other entries, given x[obs_idx] = obs_values. See `conditional`.

        Example:
            >>> p = gaussx.MultivariateNormal([1, 2], [[2, 1], [1, 2]])
            >>> print(p.condition([0], [3]).mean.round(4))
            [3.]
        """
        obs_idx = as_indices(obs_idx, "obs_idx", len(self.loc))
        return _condition(self.loc, self.cov_operator, obs_idx, obs_values)

    def predict(self, A: OperatorLike, noise: OperatorLike = 0.0) -> "MultivariateNormal":
        """The law of Ax + ε, where ε has variance `noise`: a scalar, a vector or an operator.

        Its variances cost one product with K for each row of A, and no rows × rows matrix.

        With A of shape (m, n), it is N(Aμ, AKAᵀ + R).

        Example:
            >>> p = gaussx.MultivariateNormal([1, 2], [[2, 1], [1, 2]])
            >>> print(p.predict([[1, 1]], noise=1).variance)
            [7.]
        """
        return _predict(self.loc, self.cov_operator, A, noise)

    def update(self, H: OperatorLike, y: ArrayLike, noise: OperatorLike) -> "MultivariateNormal":
        """The posterior after seeing y = Hx + ε, where ε has variance `noise`.

        m observations cost m products with K and O(nm² + m³). If H is diagonal, or the prior
        is in precision form, the update adds precisions instead; `noise` must then be positive.

        With H of shape (m, n) and y of shape (m,), the mean is μ + KHᵀ(HKHᵀ + R)⁻¹(y − Hμ).

        Example:
            >>> p = gaussx.MultivariateNormal([1, 2], [[2, 1], [1, 2]])
            >>> print(p.update([[1, 0]], y=[4], noise=1).mean.round(4))
            [3. 3.]
        """
        return _update(self.loc, self.cov_operator, H, y, noise)

    def constrain(self, A: OperatorLike, e: ArrayLike) -> "MultivariateNormal":
        """The law given Ax = e, for k independent rows of A. Its covariance is singular.

        In precision form, the precision need only be positive definite where Ax = 0, which
        makes an intrinsic prior exact. The result then has a density on the subspace Ax = e,
        and `log_prob` projects its argument onto that. It adds 2k solves to a factorisation.

        A has shape (k, n), and e has shape (k,) or is a scalar.

        Example:
            >>> p = gaussx.MultivariateNormal([1, 2], [[2, 1], [1, 2]])
            >>> print(p.constrain([[1, 1]], 0).mean.round(4))
            [-0.5  0.5]
        """
        return _constrain(self.loc, self.cov_operator, A, e)


@compiled
def _variance(cov: Operator) -> Array:
    cov = undeclared(as_square(cov, "cov_operator"))
    cov = cov.expanded() if isinstance(cov, LowRankUpdate) else cov
    parts = [diagonal(part) for part in (cov.parts if isinstance(cov, Sum) else [cov])]
    return nonnegative(total(parts), total(abs(part) for part in parts))


@compiled
def _log_prob(loc: Array, cov: Operator, x: ArrayLike) -> Array:
    loc, cov, x = promote((loc, cov, as_float(x, "x")))
    if x.shape[-1:] != unbatched(loc, 1):
        raise ValueError(f"`x` must have shape (..., {cov.shape[0]}), got {x.shape}.")
    residuals = x.reshape(math.prod(x.shape[:-1]), len(loc)) - loc[None]
    return log_density(on_support(cov), residuals.T).reshape(x.shape[:-1])


@partial(jax.jit, static_argnames="shape")
@on_any_mesh
def _sample(loc: Array, cov: Operator, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    R = root(as_square(cov, "cov_operator"))
    draws = R.apply(jax.random.normal(key, (math.prod(shape), R.width), loc.dtype).T).T
    return nan_unless(jnp.isfinite(draws).all(), draws + loc[None]).reshape(*shape, len(loc))


@compiled
def _entropy(cov: Operator) -> Array:
    F = on_support(as_square(cov, "cov_operator"))
    return nan_unless(F.ok, 0.5 * (F.log_abs_det() + F.rank * (1 + LOG_2PI)))


@compiled
def _marginal(loc: Array, cov: Operator, idx: Any) -> MultivariateNormal:
    idx, _, ok = split_indices(idx, len(loc))
    one = nan_unless(ok, jnp.ones((), loc.dtype))
    part = restrict(cov.symmetric_part(), idx)
    return MultivariateNormal(one * loc[idx], psd(part.scaled(one)))


@compiled
def _condition(
    loc: Array, cov: Operator, obs_idx: Any, obs_values: ArrayLike
) -> MultivariateNormal:
    return MultivariateNormal(*compiled_conditional(loc, cov, obs_idx, obs_values))


@compiled
def _predict(loc: Array, cov: Operator, A: OperatorLike, noise: OperatorLike) -> MultivariateNormal:
    A = as_design(A, "A", len(loc))
    loc, K, A, R = promote((loc, cov, A, as_noise(noise, A.shape[0])))
    one = nan_unless(valid_noise(R), jnp.ones((), loc.dtype))
    spread = Spread(A, psd(K).symmetric_part())
    result = Sum(spread, psd(R.scaled(one)))
    if A.shape[0] <= A.shape[1] and is_dense(unwrapped(K)):
        matrix = sym(result.as_matrix())
        lifted = result.main_diagonal() - diagonal_of(matrix)
        result = Dense(plus_diagonal(matrix, frozen(jnp.where(diagonal_of(matrix) < 0, lifted, 0))))
    return MultivariateNormal(one * A.matmul(loc[:, None])[:, 0], result)


def _observation(
    loc: Array, cov: Operator, H: Operator, y: Array, noise: OperatorLike
) -> tuple[Array, Operator, Operator, Operator, Array]:
    loc, K, H, R, y = promote((loc, cov, H, as_noise(noise, H.shape[0]), y))
    return loc, K.symmetric_part(), H, R.symmetric_part(), y


@compiled
def _update(
    loc: Array, cov: Operator, H: OperatorLike, y: ArrayLike, noise: OperatorLike
) -> MultivariateNormal:
    H = as_design(H, "H", len(loc))
    loc, K, H, R, y = _observation(loc, cov, H, as_data(y, "y", H.shape[0]), noise)
    if shared_tags(K, H, R) >= DIAGONAL:
        return MultivariateNormal(*diagonal_update(loc, K, H, R, y))
    term, *others = normalise(unwrapped(K))
    if not others and (own := term.updated(H, R, (y - H @ loc)[:, None])) is not None:
        return MultivariateNormal(loc + own[0][:, 0], psd(own[1]))
    form = precision_form(K)
    many = H.tags >= DIAGONAL or (H.shape[0] > MANY and not is_dense(H))
    if form is None and many and not is_dense(unwrapped(K)) and method_of(K) is None:
        form = PrecisionForm(Inverse(psd(K)), None)
    if form is None:
        return MultivariateNormal(*covariance_update(loc, K, H, R, y))
    return MultivariateNormal(*precision_update(loc, form, H, R, y))


@compiled
def _constrain(loc: Array, cov: Operator, A: OperatorLike, e: ArrayLike) -> MultivariateNormal:
    A = as_design(A, "A", len(loc))
    loc, K, A, R, e = _observation(loc, cov, A, as_mean(e, "e", A.shape[0]), 0.0)
    form = precision_form(K)
    if form is None or holds_inverse(form.precision):
        return MultivariateNormal(*covariance_update(loc, K, A, R, e))
    return MultivariateNormal(*precision_constrain(loc, form, A, e))
