"""The law of x after seeing y = Hx + ε, in covariance form and in precision form."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._factor.base import Root, unwrapped
from .._factor.constrained import PrecisionForm, shortest
from .._factor.dense import Cholesky
from .._factor.inverse import Inverse
from .._factor.iterative.updated import iterative_update
from .._factor.precision import semidefinite
from .._factor.roots import root, side_by_side, whiten
from .._factor.table import factor
from .._kernels.arrays import (
    diagonal_of,
    epsilon,
    mend_cancellation,
    nan_unless,
    nonnegative,
    rarely,
    sym,
)
from .._kernels.derivatives import frozen
from .._kernels.products import dot, tdot
from .._operators.alias import Alias
from .._operators.arguments import check_dense
from .._operators.base import DIAGONAL, PSD, Operator, Sum, Tags
from .._operators.congruence import Congruence, Selection, Submatrix
from .._operators.declared import psd
from .._operators.dense import Dense
from .._operators.diagonal import Diagonal
from .._operators.low_rank import Outer
from .._operators.normalise import is_dense, simplify
from .arguments import standard_form

Moments = tuple[Float[Array, " n"], Operator]


class Conditioned(Alias):
    """K − WᵀW: a structured prior after m observations. W = L⁻¹HK, and LLᵀ = HKHᵀ + R.

    That difference cancels where the data are precise. So products, samples and the smallest
    variances use the Joseph form (I − GH) K (I − GH)ᵀ + GRGᵀ, with the gain G = WᵀL⁻¹.
    """

    K: Operator
    H: Operator
    R: Operator
    W: Float[Array, "m n"]
    innovation: Cholesky
    template = "posterior({}, H={}, noise={})"

    def expanded(self) -> Operator:
        return Sum(self.K, Outer(self.W.T, -jnp.ones(len(self.W), self.W.dtype)))

    @property
    def tags(self) -> Tags:
        return PSD

    def transpose(self) -> Operator:
        return self

    def symmetric_part(self) -> Operator:
        return self

    def gain(self, residual: Float[Array, "m k"]) -> Float[Array, "n k"]:
        """G · residual."""
        return tdot(self.W, self.innovation.substitute(residual))

    def _pull_back(self, x: Float[Array, "n k"]) -> tuple[Array, Array]:
        """(I − GH)ᵀx and Gᵀx."""
        weights = self.innovation.substitute(dot(self.W, x), transpose=True)
        return x - self.H.transpose_matmul(weights), weights

    def matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        rest, weights = self._pull_back(x)
        spread = self.K.matmul(rest)
        return spread - self.gain(self.H.matmul(spread) - self.R.matmul(weights))

    as_matrix = Operator.as_matrix
    rows = Operator.rows
    entries = Operator.entries

    def submatrix(self, idx: Int[Array, " r"]) -> Operator:
        return Submatrix(self, idx)

    def _quadratic(self, x: Float[Array, "n k"]) -> Float[Array, " k"]:
        rest, weights = self._pull_back(x)
        return (rest * self.K.matmul(rest)).sum(0) + (weights * self.R.matmul(weights)).sum(0)

    def main_diagonal(self) -> Float[Array, " n"]:
        prior = self.K.main_diagonal()
        # Entries that were observed themselves are about to be dropped, and need no mending.
        scale = prior.at[self.H.idx].set(0) if isinstance(self.H, Selection) else prior
        variance = prior - (self.W**2).sum(0)
        variance = mend_cancellation(variance, scale, len(self.W), frozen(self)._quadratic)
        return nonnegative(variance, prior)


@root.register
def _(op: Conditioned) -> Root:
    """A draw from the prior, moved as if a draw of the data had been observed."""
    prior = root(op.K)
    data = side_by_side([Root(prior.width, lambda z: op.H.matmul(prior.apply(z))), root(op.R)])
    return Root(data.width, lambda z: prior.apply(z[: prior.width]) - op.gain(data.apply(z)))


def settled(cov: Float[Array, "n n"], prior: Float[Array, " n"], ok: Bool[Array, ""]) -> Operator:
    """A dense posterior covariance, in which what is known exactly has variance zero."""
    variance = diagonal_of(cov)
    known = variance <= (8 * epsilon(cov)) ** 2 * prior
    cov = cov - frozen(jnp.where(known[:, None] | known[None], cov, 0))
    return psd(Dense(nan_unless(ok & jnp.isfinite(nonnegative(variance, prior)).all(), cov)))


def valid_noise(R: Operator) -> Bool[Array, ""]:
    """Whether R is positive semi-definite; HKHᵀ + R might hide that it is not."""
    return (R.main_diagonal() >= 0).all() & (R.tags >= DIAGONAL or semidefinite(R))


def _dense_update(
    mean: Float[Array, " n"], K: Operator, H: Operator, R: Operator, residual: Float[Array, "m 1"]
) -> Moments:
    count, size = H.shape
    thin = 32 * count <= size  # Passes over the n² entries then take most of the time.
    cross = K.matmul(H.T.as_matrix()).T if thin else H.matmul(K.as_matrix())
    spread = Dense(H.matmul(cross.T)) if thin else Congruence(H, Dense(K.as_matrix()))
    F = factor(Sum(spread, R), True)
    ok, weights = F.ok & valid_noise(R), F.apply_inverse(cross)

    def joseph() -> Operator:
        plain = K.as_matrix() - dot(weights.T, cross)
        cov = sym(plain - dot((H.matmul(plain.T) - R.matmul(weights)).T, weights))
        return settled(cov, K.main_diagonal(), ok)

    def difference() -> Operator:
        W = whiten(F, cross)
        sound = (K.main_diagonal() >= (W**2).sum(0)).all()
        return psd(Dense(nan_unless(ok & sound, K.as_matrix() - dot(W.T, W))))

    mean = nan_unless(ok, mean + tdot(weights, residual)[:, 0])
    if not (thin and R.tags >= DIAGONAL):
        return mean, joseph()
    # No variance falls by more than the largest eigenvalue of R⁻¹(HKHᵀ + R). Gershgorin's bound
    # on that therefore bounds what the plain difference loses.
    weight = R.main_diagonal()[:, None] ** -0.5
    shrinkage = (weight * dot(abs(F.as_matrix()), weight)).max(initial=1)
    return mean, rarely(~(shrinkage < epsilon(mean) ** -0.25), jax.checkpoint(joseph), difference)


def covariance_update(
    mean: Float[Array, " n"], K: Operator, H: Operator, R: Operator, y: Float[Array, " m"]
) -> Moments:
    """The Kalman update. K and R may be singular, so long as HKHᵀ + R is not."""
    count, size = H.shape
    residual = y[:, None] - H.matmul(mean[:, None])
    if (own := iterative_update(K, H, R, residual)) is not None:
        return mean + own[0][:, 0], own[1]
    if is_dense(unwrapped(K)) or (count >= size and is_dense(H)):
        return _dense_update(mean, K, H, R, residual)
    check_dense(count, f"{count:,} observations of this structure")
    cross = K.matmul(H.T.as_matrix())
    return observe(mean, K, H, R, cross.T, H.matmul(cross) + R.as_matrix(), residual)


def observe(
    mean: Float[Array, " n"],
    K: Operator,
    H: Operator,
    R: Operator,
    cross: Float[Array, "m n"],
    innovation: Float[Array, "m m"],
    residual: Float[Array, "m 1"],
) -> Moments:
    """The update of a structured prior, from HK and HKHᵀ + R."""
    F = Cholesky.of(nan_unless(valid_noise(R), innovation))
    cov = Conditioned(K, H, R, F.substitute(cross), F)
    return mean + cov.gain(residual)[:, 0], cov


def diagonal_update(
    mean: Float[Array, " n"], K: Operator, H: Operator, R: Operator, y: Float[Array, " n"]
) -> Moments:
    """The update of independent entries, each observed by itself."""
    prior, h, noise = (op.main_diagonal() for op in (K, H, R))
    innovation = h * h * prior + noise
    share = nan_unless(((prior >= 0) & (noise >= 0) & (innovation > 0)).all(), prior / innovation)
    return mean + share * h * (y - h * mean), Diagonal(share * noise, len(y))


def information(H: Operator, R: Operator, y: Float[Array, " m"]) -> tuple[Array, Operator]:
    """HᵀR⁻¹y and HᵀR⁻¹H."""
    weights = Inverse(psd(R))
    return H.transpose_matmul(weights.matmul(y[:, None]))[:, 0], Congruence(H.T, weights)


def precision_update(
    mean: Float[Array, " n"], form: PrecisionForm, H: Operator, R: Operator, y: Float[Array, " m"]
) -> Moments:
    """The update that adds HᵀR⁻¹H to a precision, which may be singular."""
    pull, added = information(H, R, y - H @ mean)
    P = standard_form(psd(simplify(Sum(form.precision, added))))
    cov = PrecisionForm(P, form.constraints).covariance()
    return mean + cov @ pull, cov


def precision_constrain(
    mean: Float[Array, " n"], form: PrecisionForm, A: Operator, e: Float[Array, " k"]
) -> Moments:
    """The law given Ax = e: the nearest point that satisfies it, then the best one."""
    check_dense(A.shape[0], f"{A.shape[0]:,} constraints")
    rows, gap = A.as_matrix(), e[:, None] - A.matmul(mean[:, None])
    if form.constraints is not None:
        rows = jnp.vstack([form.constraints, rows])
        gap = jnp.pad(gap, ((len(form.constraints), 0), (0, 0)))
    cov = PrecisionForm(form.precision, rows).covariance()
    step = shortest(rows, gap)
    return mean + (step - cov.matmul(form.precision.matmul(step)))[:, 0], cov
