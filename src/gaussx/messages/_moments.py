"""Expectations under the marginals that meet at a Gaussian factor."""

import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._factor.base import unwrapped
from .._gaussian.density import LOG_2PI
from .._gaussian.distribution import MultivariateNormal
from .._gaussian.natural import GaussianExpFam, to_expectation
from .._kernels.arrays import nan_unless, total
from .._kernels.devices import on_any_mesh
from .._operators.arguments import ArrayLike, as_float, promote, shaped
from .._operators.base import Operator, OperatorLike, add_all, as_operator
from .._operators.block import Block
from .._operators.block_diag import BlockDiag
from .._operators.congruence import Congruence
from .._operators.dense import Dense
from .._operators.diagonal import Diagonal
from .._operators.kronecker import Kronecker
from .._operators.low_rank import Outer
from .._operators.normalise import expand, simplify
from ._algebra import add_outer, diageye
from ._values import Value, any_operator, as_value, square_values

Marginal = Any
"""An array (a point mass), a gaussx Gaussian, or a NumPyro distribution."""


def _is_numpyro(q: Marginal, name: str = "Distribution") -> bool:
    """Whether `q` has that NumPyro class. If it does, the user has imported NumPyro."""
    return isinstance(q, getattr(sys.modules.get("numpyro.distributions"), name, ()))


def _point_mass(q: Marginal) -> Any:
    """The value of `q` if it is a point mass, else None."""
    if _is_numpyro(q, "Delta"):
        return q.v
    is_law = _is_numpyro(q) or isinstance(q, MultivariateNormal | GaussianExpFam)
    return None if is_law else q


class _Moments(NamedTuple):
    mean: Array
    cov: Value | None
    """None for a point mass."""


def _moments(q: Marginal, name: str) -> _Moments:
    if isinstance(q, GaussianExpFam):
        return _Moments(*to_expectation(q))
    if isinstance(q, MultivariateNormal):
        return _Moments(q.loc, q.cov_operator)
    if (point := _point_mass(q)) is not None or q is None:
        return _Moments(shaped(point, name, (), ("n",)), None)
    if q.batch_shape or len(q.event_shape) > 1:
        raise ValueError(
            f"`{name}` must be one distribution over a scalar or a vector, got batch shape "
            f"{q.batch_shape} and event shape {q.event_shape}. Use jax.vmap over a batch, or "
            "`.to_event(1)` for a vector of independent entries."
        )
    mean = as_float(q.mean, name)
    if not q.event_shape:
        return _Moments(mean, as_float(q.variance, name))
    if _is_numpyro(q, "Independent") and not q.base_dist.event_shape:
        return _Moments(mean, Diagonal(as_float(q.variance, name), len(mean)))
    if _is_numpyro(q, "LowRankMultivariateNormal"):
        return _Moments(mean, Diagonal(q.cov_diag, len(mean)) + Outer(q.cov_factor))
    if _is_numpyro(q, "MultivariateNormal"):
        return _Moments(mean, q.covariance_matrix)
    if _is_numpyro(q, "MultivariateStudentT"):  # Its `covariance_matrix` is the scale.
        return _Moments(mean, nan_unless(q.df > 2, q.df / (q.df - 2) * q.covariance_matrix))
    raise TypeError(f"`{name}` is a {type(q).__name__}, whose covariance NumPyro does not give.")


def _about_zero(mean: Array, cov: Value | None) -> Value:
    return add_outer(jnp.zeros(mean.shape * 2, mean.dtype) if cov is None else cov, mean)


def gaussian_second_moment(q: Marginal) -> Value:
    """E[xxᵀ] = Cov + mmᵀ, or Var + m² for a scalar.

    A gaussx Gaussian gives a `LowRankUpdate` of its covariance. A batch of scalar NumPyro
    distributions gives the second moment of each.

    It costs one operation for each entry of the result.

    Example:
        >>> q = gaussx.MultivariateNormal([1, 2], jnp.eye(2))
        >>> print(gaussx.messages.gaussian_second_moment(q).as_matrix())
        [[2. 2.]
         [2. 5.]]
    """
    if _is_numpyro(q) and not q.event_shape:
        return as_float(q.variance, "q") + as_float(q.mean, "q") ** 2
    return _about_zero(*_moments(q, "q"))


def gaussian_cross_moment(V_xy: OperatorLike, m_x: ArrayLike, m_y: ArrayLike) -> Value:
    """E[xyᵀ] = V_xy + m_x m_yᵀ, for scalars or for shapes (n, m), (n,) and (m,).

    It costs one operation for each entry of the result.

    Example:
        >>> print(gaussx.messages.gaussian_cross_moment([[1, 0]], [2], [3, 4]))
        [[7. 8.]]
    """
    V = as_value(V_xy, "V_xy")
    if len(V.shape) not in (0, 2):
        raise ValueError(f"`V_xy` must be a scalar or a matrix, got shape {V.shape}.")
    return add_outer(V, shaped(m_x, "m_x", V.shape[:1]), shaped(m_y, "m_y", V.shape[1:]))


def _fold(term: Operator) -> Operator:
    """[I, −I] term [I, −I]ᵀ: the covariance of the first half less the second."""
    half = term.shape[0] // 2
    match term:
        case Dense():
            rows = term.as_matrix()[:half] - term.as_matrix()[half:]
            return Dense(rows[:, :half] - rows[:, half:])
        case Diagonal():
            return Diagonal(term.take(slice(half)) + term.take(slice(half, None)), half)
        case Outer(V=None):
            return Outer(term.U[:half] - term.U[half:], term.core)
        case Block(blocks=((A, B), (C, D))) if A.shape == D.shape:
            return A + D - B - C
        case BlockDiag(blocks=(A, D)) if A.shape == D.shape:
            return A + D
        case Kronecker(factors=(first, *rest)) if first.shape == (2, 2):
            other = rest[0] if len(rest) == 1 else Kronecker(*rest)
            return other * _fold(Dense(first.as_matrix())).as_matrix()[0, 0]
    identity = diageye(half, term.dtype)
    return Congruence(Block([[identity, -identity]]), term)


@jax.jit
@on_any_mesh
def _of_halves(mean: Array, cov: Value | None) -> Value:
    if mean.ndim != 1 or len(mean) % 2:
        raise ValueError(
            f"With no `q_mu`, `q_out` must be a joint of even size, got shape {mean.shape}."
        )
    first, second = jnp.split(mean, 2)
    if cov is None:
        return _about_zero(first - second, None)
    op = as_operator(cov).symmetric_part()
    folded = simplify(add_all([_fold(term) for term in expand(unwrapped(op))]))
    return add_outer(folded if any_operator(cov) else folded.as_matrix(), first - second)


@jax.jit
@on_any_mesh
def _of_independent(out: _Moments, mu: _Moments) -> Value:
    if out.mean.shape != mu.mean.shape:
        raise ValueError(
            f"`q_out` and `q_mu` must have one size, got {out.mean.shape} and {mu.mean.shape}."
        )
    out, mu = promote((out, mu))
    covs: list[Any] = [cov for cov in (out.cov, mu.cov) if cov is not None]
    if any_operator(*covs):
        return add_outer(add_all([as_operator(cov) for cov in covs]), out.mean - mu.mean)
    return _about_zero(out.mean - mu.mean, total(covs) if covs else None)


def gaussian_difference_moment(q_out: Marginal, q_mu: Marginal | None = None) -> Value:
    """E[(out − μ)(out − μ)ᵀ], for two independent marginals of one size.

    With no `q_mu`, `q_out` is the joint: its first half is out, and its second half is μ.

    It costs one operation for each entry of the result.

    Example:
        >>> q_mu = gaussx.MultivariateNormal([1, 0], jnp.eye(2))
        >>> print(gaussx.messages.gaussian_difference_moment([3, 0], q_mu).as_matrix())
        [[5. 0.]
         [0. 1.]]
    """
    if q_mu is None:
        return _of_halves(*_moments(q_out, "q_out"))
    return _of_independent(_moments(q_out, "q_out"), _moments(q_mu, "q_mu"))


def gaussian_average_energy(d: ArrayLike, rest: ArrayLike) -> Float[Array, "..."]:
    """(d log 2π + rest)/2, in the float type of `rest`.

    That is −E[log N(out; μ, Σ)] in d dimensions, if rest = E[log det Σ] + tr(E[Σ⁻¹] S) and S is
    the `gaussian_difference_moment`.

    It costs one operation for each entry of the result.

    Example:
        >>> print(f"{gaussx.messages.gaussian_average_energy(2, 2.0):.4f}")
        2.8379
    """
    rest = as_float(rest, "rest")
    return 0.5 * (shaped(d, "d", ()).astype(rest.dtype) * LOG_2PI + rest)


def _unsupported(q: Marginal, name: str, families: str) -> TypeError:
    return TypeError(f"`{name}` must be a point mass, {families}; got {type(q).__name__}.")


def gaussian_variational_variance(q_v: Marginal) -> Float[Array, "..."]:
    """E[v⁻¹]⁻¹: the variance of the message that a factor with an uncertain variance sends.

    `q_v` is a point mass, or NumPyro's `Gamma` or `InverseGamma`, or a batch of those. The
    result is NaN where the moment does not exist: for a Gamma, unless its shape is above 1.

    It costs one operation for each entry of the result.

    Example:
        >>> from numpyro.distributions import InverseGamma
        >>> print(gaussx.messages.gaussian_variational_variance(InverseGamma(4.0, 2.0)))
        0.5
    """
    if (point := _point_mass(q_v)) is not None or q_v is None:
        point = as_float(point, "q_v")
        return nan_unless(point >= 0, point)
    if not (_is_numpyro(q_v, "Gamma") or _is_numpyro(q_v, "InverseGamma")):
        raise _unsupported(q_v, "q_v", "a Gamma or an InverseGamma")
    shape, rate = promote((as_float(q_v.concentration, "q_v"), as_float(q_v.rate, "q_v")))
    if _is_numpyro(q_v, "Gamma"):
        return nan_unless((shape > 1) & (rate > 0), (shape - 1) / rate)
    return nan_unless((shape > 0) & (rate > 0), rate / shape)


def gaussian_variational_covariance(q_Sigma: Marginal) -> Value:
    """E[Σ⁻¹]⁻¹: the covariance of the message that a factor with an uncertain Σ sends.

    `q_Sigma` is a point mass (a matrix or an operator), or NumPyro's `Wishart` or
    `InverseWishart`, or a batch of those two. It inverts nothing. The result is NaN where the
    moment does not exist: for a d×d Wishart, unless it has over d + 1 degrees of freedom.

    Example:
        >>> from numpyro.distributions import InverseWishart
        >>> q = InverseWishart(4.0, 2 * jnp.eye(2))
        >>> print(gaussx.messages.gaussian_variational_covariance(q).round(4))
        [[0.5 0. ]
         [0.  0.5]]
    """
    if (point := _point_mass(q_Sigma)) is not None or q_Sigma is None:
        return square_values(q_Sigma=point)[0]
    if not (_is_numpyro(q_Sigma, "Wishart") or _is_numpyro(q_Sigma, "InverseWishart")):
        raise _unsupported(q_Sigma, "q_Sigma", "a Wishart or an InverseWishart")
    scale = as_float(q_Sigma.scale_matrix, "q_Sigma")
    size = scale.shape[-1]
    freedom = as_float(q_Sigma.concentration, "q_Sigma").astype(scale.dtype)
    freedom = jnp.broadcast_to(freedom, q_Sigma.batch_shape)[..., None, None]
    if _is_numpyro(q_Sigma, "Wishart"):
        return nan_unless(freedom > size + 1, (freedom - size - 1) * scale)
    return nan_unless(freedom > size - 1, scale / freedom)
