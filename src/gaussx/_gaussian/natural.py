"""Natural parameters, in which Bayes' rule is addition."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._factor.dense import Cholesky
from .._factor.inverse import Inverse
from .._factor.table import factor
from .._kernels.arrays import epsilon, nan_unless
from .._kernels.derivatives import frozen
from .._kernels.devices import on_any_mesh
from .._operators.arguments import ArrayLike, promote, shaped
from .._operators.base import SYMMETRIC, Operator, OperatorLike, Scaled, Sum, add_all, as_square
from .._operators.compiled import compiled
from .._operators.declared import Declared, psd, undeclared
from .._operators.dense import Dense
from .._operators.normalise import is_dense, normalise
from .arguments import as_data, as_design, as_mean, as_noise, standard_form
from .density import LOG_2PI
from .distribution import MultivariateNormal
from .divergence import dist_kl_divergence
from .posterior import information


class GaussianExpFam(eqx.Module):
    """The function exp(η₁ᵀx + xᵀη₂x). For N(μ, Λ⁻¹), η₁ = Λμ and η₂ = −½Λ.

    `+` multiplies two of them, `-` divides, and a scalar `*` or `/` takes a power. `eta2`
    may be singular, as a likelihood site is, and needs no tag. Like terms merge, so with a
    dense prior the result has the pytree structure of the prior and can be a `scan` carry.

    `eta1` has shape (n,), and `eta2` is n×n.

    Example:
        >>> prior = gaussx.GaussianExpFam(*gaussx.to_natural(0, [[4]]))
        >>> site = gaussx.GaussianExpFam(eta1=[5], eta2=[[-0.5]])
        >>> mean, cov = gaussx.to_expectation(prior + site)
        >>> print(mean.round(4), cov.as_matrix().round(4))
        [4.] [[0.8]]
    """

    eta1: Float[Array, " n"]
    eta2: Operator

    __array_ufunc__ = None  # NumPy then leaves `scalar * self` to us.

    def __init__(self, eta1: ArrayLike, eta2: OperatorLike):
        eta2 = _standard_term(as_square(eta2, "eta2"))
        self.eta1, self.eta2 = promote((as_mean(eta1, "eta1", eta2.shape[0]), eta2))

    @classmethod
    def from_normal(cls, normal: MultivariateNormal) -> "GaussianExpFam":
        """The natural parameters of a distribution. See `to_natural`."""
        return cls(*to_natural(normal.loc, normal.cov_operator))

    @classmethod
    def from_observation(
        cls, H: OperatorLike, y: ArrayLike, noise: OperatorLike
    ) -> "GaussianExpFam":
        """The site of y = Hx + ε: η₁ = HᵀR⁻¹y and η₂ = −½HᵀR⁻¹H, where R is `noise`.

        `noise` is a scalar, a vector or an operator. With m < n rows, η₂ is kept as rank m.

        It costs solves with `noise`.

        Example:
            >>> site = gaussx.GaussianExpFam.from_observation(H=[[1, 0]], y=[5], noise=2)
            >>> print(site.eta1, gaussx.diag(site.eta2) + 0)
            [2.5 0. ] [-0.25  0.  ]
        """
        return _site(H, y, noise)

    def to_normal(self) -> MultivariateNormal:
        """The normalised distribution. See `to_expectation`."""
        return _to_normal(self)

    def log_partition(self) -> Float[Array, ""]:
        """log ∫ exp(η₁ᵀx + xᵀη₂x) dx = ½ (η₁ᵀΛ⁻¹η₁ − log det Λ + n log 2π), with Λ = −2η₂.

        It costs one factorisation, and is NaN unless Λ is positive definite.
        """
        return _log_partition(self)

    def __add__(self, other: "GaussianExpFam") -> "GaussianExpFam":
        return _combine(self, other, 1.0) if isinstance(other, GaussianExpFam) else NotImplemented

    def __radd__(self, other: int) -> "GaussianExpFam":
        return self if type(other) is int and other == 0 else NotImplemented  # For `sum`.

    def __sub__(self, other: "GaussianExpFam") -> "GaussianExpFam":
        return _combine(self, other, -1.0) if isinstance(other, GaussianExpFam) else NotImplemented

    def __mul__(self, power: ArrayLike) -> "GaussianExpFam":
        return _power(self, shaped(power, "the multiplier", ()))

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> "GaussianExpFam":
        return self * (1 / shaped(divisor, "the divisor", ()))

    def __neg__(self) -> "GaussianExpFam":
        return self * -1.0


def _standard_term(op: Operator) -> Operator:
    inner = undeclared(op)
    return Declared(Dense(inner.as_matrix()), SYMMETRIC) if isinstance(inner, Dense) else op


def _pool(kept: Operator, other: Operator) -> tuple[Operator, Operator]:
    """Two terms cK⁻¹ and dL⁻¹ with the same sum, where the second is safe to evaluate.

    Damping adds two multiples of one prior's inverse. If that prior is close to singular,
    evaluating either would fail, so the second is moved into the first.
    """
    match kept, other:
        case Scaled(Inverse(K), c), Scaled(Inverse(L), d) if is_dense(K) and is_dense(L):
            K, L = (undeclared(op).as_matrix() for op in (K, L))
        case _:
            return kept, other
    same = (K == L).all() & ~(Cholesky.of(L).headroom() > epsilon(L) ** 0.5)
    moved = jnp.where(same, d, 0)
    share = frozen(jnp.where(c + moved == 0, 0, moved / (c + moved)))
    K, L = K + share * (L - K), jnp.where(same, jnp.eye(len(L), dtype=L.dtype), L)
    return Inverse(psd(K)) * (c + moved), Inverse(psd(L)) * (d - moved)


def _tidy(op: Operator) -> Operator:
    """The normal form; beside a dense term, only the first inverse stays unevaluated."""
    terms = normalise(op)
    if not any(isinstance(term, Dense) for term in terms):
        return add_all(terms)
    lazy, rest = [], []
    for term in terms:
        if term.inverted() is None:
            rest.append(term)
        elif lazy:
            lazy[0], term = _pool(lazy[0], term)
            rest.append(term)
        else:
            lazy.append(term)
    return add_all([*lazy, _standard_term(Dense(add_all(rest).as_matrix()))])


@compiled
def _site(H: OperatorLike, y: ArrayLike, noise: OperatorLike) -> GaussianExpFam:
    H = as_design(H, "H")
    H, y, R = promote((H, as_data(y, "y", H.shape[0]), as_noise(noise, H.shape[0])))
    eta1, precision = information(H, R, y)
    return GaussianExpFam(eta1, _tidy(-0.5 * precision))


@jax.jit
@on_any_mesh
def _to_normal(expfam: GaussianExpFam) -> MultivariateNormal:
    # Only parameters go in, not the factorisation, whose leaves depend on each other.
    return MultivariateNormal.from_precision(_to_expectation(expfam)[0], _tidy(-2.0 * expfam.eta2))


@jax.jit
@on_any_mesh
def _log_partition(expfam: GaussianExpFam) -> Array:
    F = factor(-2.0 * expfam.eta2, True)
    terms = F.mahalanobis(expfam.eta1[:, None])[0] - F.log_abs_det() + F.shape[0] * LOG_2PI
    return nan_unless(F.ok, 0.5 * terms)


@jax.jit
@on_any_mesh
def _combine(p: GaussianExpFam, q: GaussianExpFam, sign: Array | float) -> GaussianExpFam:
    if p.eta1.shape != q.eta1.shape:
        raise ValueError(f"Both sides must have one size, got {p.eta1.shape} and {q.eta1.shape}.")
    return GaussianExpFam(p.eta1 + sign * q.eta1, _tidy(p.eta2 + sign * q.eta2))


@jax.jit
@on_any_mesh
def _power(p: GaussianExpFam, power: Array) -> GaussianExpFam:
    return GaussianExpFam(power * p.eta1, _tidy(power * p.eta2))


@compiled
def to_natural(mu: ArrayLike, Sigma: OperatorLike) -> tuple[Float[Array, " n"], Operator]:
    """(η₁, η₂) = (Σ⁻¹μ, −½Σ⁻¹), for `mu` of shape (n,) or a scalar.

    It costs one solve. η₂ holds Σ itself, which is never inverted: with a zero mean, Σ may be
    singular to working precision, and adding sites still gives the right posterior.

    Example:
        >>> eta1, eta2 = gaussx.to_natural([2, 0], 4 * jnp.eye(2))
        >>> print(eta1, gaussx.diag(eta2))
        [0.5 0. ] [-0.125 -0.125]
    """
    Sigma = as_square(Sigma, "Sigma")
    mu, Sigma = promote((as_mean(mu, "mu", Sigma.shape[0]), Sigma))
    precision = undeclared(Sigma).inverted()
    if precision is not None:
        precision = precision.symmetric_part()
        return precision.matmul(mu[:, None])[:, 0], _tidy(-0.5 * precision)
    F = factor(Sigma, True)
    # Σ⁻¹0 is 0 even where Σ has no factor, and so is its derivative in Σ; that in μ is infinite.
    trivial = ~F.ok & (mu == 0).all()
    F = jax.tree.map(lambda leaf: jnp.where(trivial, frozen(leaf), leaf), F)
    solved = nan_unless(F.ok, F.apply_inverse(mu[:, None])[:, 0])
    eta1 = jnp.where(trivial, jnp.sqrt(jnp.where(trivial, mu, 1)), solved)
    eta2 = -0.5 * Inverse(standard_form(psd(Sigma)))
    if is_dense(Sigma):  # Room for dense sites, so that adding one keeps the pytree structure.
        eta2 = Sum(eta2, Dense(jnp.zeros(Sigma.shape, mu.dtype)))
    return eta1, _tidy(eta2)


def to_expectation(expfam: GaussianExpFam) -> tuple[Float[Array, " n"], Operator]:
    """The mean Ση₁ and the covariance Σ = (−2η₂)⁻¹, from one factorisation.

    Both are NaN unless −2η₂ is positive definite.

    Example:
        >>> mean, cov = gaussx.to_expectation(gaussx.GaussianExpFam([1], [[-0.125]]))
        >>> print(mean, cov.as_matrix())
        [4.] [[4.]]
    """
    if not isinstance(expfam, GaussianExpFam):
        raise TypeError(
            f"`expfam` must be a GaussianExpFam, got {type(expfam).__name__}. "
            "For the pair from to_natural, use GaussianExpFam(*pair)."
        )
    return _to_expectation(expfam)


@jax.jit
@on_any_mesh
def _to_expectation(expfam: GaussianExpFam) -> tuple[Array, Operator]:
    cov = Inverse(factor(-2.0 * expfam.eta2, True))
    return cov.matmul(expfam.eta1[:, None])[:, 0], cov


def kl_divergence(
    p: MultivariateNormal | GaussianExpFam, q: MultivariateNormal | GaussianExpFam
) -> Float[Array, ""]:
    """KL(p ‖ q) for two Gaussians in either form, at the cost of `dist_kl_divergence`.

    Example:
        >>> p, q = (gaussx.MultivariateNormal(loc, jnp.eye(2)) for loc in (0, 1))
        >>> print(gaussx.kl_divergence(p, q))
        1.0
    """

    def moments(gaussian: MultivariateNormal | GaussianExpFam, name: str) -> tuple[Array, Operator]:
        if isinstance(gaussian, MultivariateNormal):
            return gaussian.loc, gaussian.cov_operator
        if isinstance(gaussian, GaussianExpFam):
            return _to_expectation(gaussian)
        raise TypeError(
            f"`{name}` must be a MultivariateNormal or a GaussianExpFam, "
            f"got {type(gaussian).__name__}."
        )

    return dist_kl_divergence(*moments(p, "p"), *moments(q, "q"))
