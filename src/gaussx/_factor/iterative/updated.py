"""The covariance after many observations, with a solve inside each of its products."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..._kernels.arrays import nan_unless, nonnegative
from ..._operators.arguments import DENSE_LIMIT, TooLargeError
from ..._operators.base import PSD, Operator, Sum, Tags
from ..._operators.congruence import Congruence, Selection, restrict
from ..._operators.method import method_of
from ..._operators.normalise import is_dense
from ..base import Factorization, Root, unwrapped
from ..roots import root
from ..table import factor
from .marked import MatrixFree

COLUMNS = 128
"""Where each entry of a result needs a solve, this many are solved at once."""


class Updated(Operator):
    """K − KHᵀ(HKHᵀ + R)⁻¹HK, at the rows and columns `idx`."""

    K: Operator
    H: Operator
    R: Operator
    innovation: Factorization
    idx: Int[Array, " r"]

    @classmethod
    def of(cls, K: Operator, H: Operator, R: Operator) -> "Updated":
        seen = restrict(K, H.idx) if isinstance(H, Selection) else Congruence(H, K)
        innovation = factor(MatrixFree(Sum(seen, R), method_of(K)), True)
        return cls(K, H, R, innovation, jnp.arange(K.shape[0]))

    @property
    def shape(self) -> tuple[int, int]:
        return self.idx.shape[-1], self.idx.shape[-1]

    @property
    def tags(self) -> Tags:
        return PSD

    def transpose(self) -> Operator:
        return self

    def gain(self, residual: Float[Array, "m k"]) -> Float[Array, "n k"]:
        """KHᵀ(HKHᵀ + R)⁻¹ · residual, at all the rows of K."""
        weights = nan_unless(self.innovation.ok, self.innovation.apply_inverse(residual))
        return self.K.matmul(self.H.transpose_matmul(weights))

    def matmul(self, x: Float[Array, "r k"]) -> Float[Array, "r k"]:
        spread = self.K.matmul(Selection(self.idx, self.K.shape[0], True).matmul(x))
        return (spread - self.gain(self.H.matmul(spread)))[self.idx]

    def main_diagonal(self) -> Float[Array, " r"]:
        def variances(idx: Array) -> Array:
            columns = self.K.rows(idx).T
            prior = columns[idx, jnp.arange(len(idx))]
            return nonnegative(prior - self.innovation.mahalanobis(self.H.matmul(columns)), prior)

        return nan_unless(self.innovation.ok, by_solves(variances, self.idx, self.dtype))

    def submatrix(self, idx: Int[Array, " a"]) -> Operator:
        return eqx.tree_at(lambda op: op.idx, self, self.idx[idx])


@root.register
def _(op: Updated) -> Root:
    """A draw from the prior, moved as if a draw of the data had been observed."""
    prior, noise = root(op.K), root(op.R)

    def apply(z: Array) -> Array:
        x = prior.apply(z[: prior.width])
        return (x - op.gain(op.H.matmul(x) + noise.apply(z[prior.width :])))[op.idx]

    return Root(prior.width + noise.width, apply)


def by_solves(
    entries: Callable[[Array], Array], idx: Int[Array, " r"], dtype: jnp.dtype
) -> Float[Array, " r"]:
    """`entries(idx)`, a few at a time, for a diagonal that costs a solve for each entry."""
    if len(idx) > DENSE_LIMIT:
        raise TooLargeError(
            f"With Iterative, each variance or entry of an inverse's diagonal takes a solve, and "
            f"{len(idx):,} of them are above the limit of {DENSE_LIMIT:,}. Solve for the columns "
            "that you need, take a posterior's `marginal(idx)`, or estimate them from samples."
        )
    if len(idx) == 0:
        return jnp.zeros(0, dtype)
    rounds = -(-len(idx) // COLUMNS)
    chunks = jnp.resize(idx, (rounds, -(-len(idx) // rounds)))
    return lax.map(jax.checkpoint(entries), chunks).ravel()[: len(idx)]


def iterative_update(
    K: Operator, H: Operator, R: Operator, residual: Float[Array, "m 1"]
) -> tuple[Float[Array, "n 1"], Operator] | None:
    """The change in the mean, and the covariance, after seeing Hx + ε. None unless K is
    iterative, or if the exact update needs no more rows of K than a preconditioner would."""
    count, size = H.shape
    if (method := method_of(K)) is None:
        return None
    if count <= min(method.rank, 512, size - 1) and not is_dense(unwrapped(K)):
        return None
    valid = (R.main_diagonal() >= 0).all()  # HKHᵀ + R might hide a negative variance.
    cov = Updated.of(K, H, R)
    cov = eqx.tree_at(lambda cov: cov.innovation.ok, cov, cov.innovation.ok & valid)
    return cov.gain(residual), cov
