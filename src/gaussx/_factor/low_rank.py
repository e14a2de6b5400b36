"""Low rank on top of any structure, by the Woodbury identity."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._kernels.arrays import (
    diagonal_of,
    epsilon,
    mend_cancellation,
    plus_diagonal,
    rarely,
    safe_sqrt,
    smallest,
    sym,
    unit_columns,
)
from .._kernels.cholesky import cholesky_factor
from .._kernels.derivatives import frozen, implicit
from .._kernels.products import dot, tdot
from .._kernels.roots import update_root
from .._operators.base import Operator, Sum, add_all
from .._operators.diagonal import Diagonal
from .._operators.low_rank import Outer
from .._operators.normalise import split_low_rank
from .base import Factorization
from .dense import LU, Cholesky, factor_matrix
from .diagonal import Elementwise
from .inverse import inverse_of
from .semiseparable import Semiseparable
from .table import Terms, factor


class Woodbury(Factorization):
    """K = B + UCVᵀ, through the k×k capacitance M = I + VᵀB⁻¹UC. It never inverts C."""

    base: Factorization
    outer: Outer
    capacitance: Cholesky | LU

    def expanded(self) -> Operator:
        return Sum(self.base, self.outer)

    def _project(self, x: Float[Array, "n c"]) -> Float[Array, "k c"]:
        return tdot(self.outer.right, x)

    def _spread(self, v: Float[Array, "k c"]) -> Float[Array, "n c"]:
        return dot(self.outer.U, self.outer.weigh(v))

    def _weights(self, b: Float[Array, "n c"]) -> Float[Array, "k c"]:
        """VᵀK⁻¹b."""
        return self.capacitance.apply_inverse(self._project(self.base.apply_inverse(b)))

    def apply_inverse(self, b: Float[Array, "n c"]) -> Float[Array, "n c"]:
        v = self._weights(b)
        x = self.base.apply_inverse(b - self._spread(v))
        # That difference cancels where B is small. The residual it leaves is UC(v − Vᵀx),
        # and K⁻¹UC = B⁻¹UCM⁻¹ removes it with no difference of its own.
        correction = self.capacitance.apply_inverse(v - self._project(x))
        return x + self.base.apply_inverse(self._spread(correction))

    def mahalanobis(self, b: Float[Array, "n c"]) -> Float[Array, " c"]:
        if not self.definite:
            return super().mahalanobis(b)

        def value(at: tuple[Woodbury, Array]) -> Array:
            F, b = at
            v = F._weights(b)  # The two terms do not cancel if the weights are positive.
            return F.base.mahalanobis(b - F._spread(v)) + (v * F.outer.weigh(v)).sum(0)

        def rule(at: tuple[Woodbury, Array], moving: tuple[Woodbury, Array]) -> Array:
            # The value is stationary in z = Cv, so z can be held still.
            (F, b), (G, c) = at, moving
            v = F._weights(b)
            fit = G.base.mahalanobis(c - dot(G.outer.U, F.outer.weigh(v)))
            return fit - (v * G.outer.weigh(v)).sum(0)

        return implicit(value, rule, (self, b))

    def log_abs_det(self) -> Float[Array, ""]:
        return self.base.log_abs_det() + self.capacitance.log_abs_det()

    def _correction(self) -> Outer:
        """K⁻¹ − B⁻¹."""
        core = -self.outer.weigh(self.capacitance.inverse_matrix())
        left = self.base.apply_inverse(self.outer.U)
        if self.definite:
            return Outer(left, sym(core))
        return Outer(left, core, factor(self.base.T, False).apply_inverse(self.outer.right))

    def inverse(self) -> Operator:
        return Sum(inverse_of(self.base), self._correction())

    def inverse_matrix(self) -> Float[Array, "n n"]:
        return self.apply_inverse(jnp.eye(self.shape[0], dtype=self.dtype))

    def _plain_inverse_diagonal(self) -> Float[Array, " n"]:
        return self.base.inverse_diagonal() + self._correction().main_diagonal()

    def inverse_diagonal(self) -> Float[Array, " n"]:
        scale, plain, rank = (
            self.base.inverse_diagonal(),
            self._plain_inverse_diagonal(),
            self.outer.rank,
        )
        if not (self.definite and isinstance(self.base, Elementwise)):
            return mend_cancellation(plain, scale, rank, frozen(self).mahalanobis)
        kept = frozen(abs(plain / scale))

        def rebased() -> Array:
            # At most k entries of the base can be too small. Raising those, and taking the raise
            # off again as k more columns, mends the derivatives as well as the values.
            worst = smallest(kept, rank)
            raises = frozen(self).main_diagonal()[worst]
            base = Diagonal(self.base.main_diagonal().at[worst].add(raises), len(kept))
            F = factor(
                Sum(base, self.outer, Outer(unit_columns(len(kept), worst, kept.dtype), -raises)),
                True,
            )
            return F._plain_inverse_diagonal() if isinstance(F, Woodbury) else F.inverse_diagonal()

        return rarely((kept < epsilon(kept) ** 0.25).any(), jax.checkpoint(rebased), lambda: plain)

    def cholesky(self) -> Operator | None:
        if isinstance(self.base, Elementwise):
            return Semiseparable.of(self.base.main_diagonal(), self.outer)
        return None

    def sqrt(self) -> Operator | None:
        if not (isinstance(self.base, Elementwise) and self.base.operator.is_scalar):
            return None
        U, scale = self.outer.U, safe_sqrt(self.base.operator.values)
        core = update_root(sym(tdot(U, U)), self.outer.core_matrix(), scale)
        return Sum(Diagonal(scale, len(U)), Outer(U, core))

    def describe(self) -> list[str]:
        text = f"Woodbury with rank k = {self.outer.rank}: k solves with the base, O(nk² + k³)"
        return self.node(text, self.base.describe())


def _stays_definite(gram: Float[Array, "k k"], outer: Outer) -> Bool[Array, ""]:
    """Whether B + UCUᵀ is positive definite, given that B is: whether I + RᵀCR is, RRᵀ = G."""
    gram, outer = frozen((gram, outer))
    assert outer.core is not None

    def check() -> Array:
        scales = jnp.sqrt(diagonal_of(gram))[:, None]
        values, vectors = jnp.linalg.eigh(jnp.where(gram == 0, 0, gram / (scales * scales.T)))
        R = scales * vectors * jnp.sqrt(jnp.maximum(values, 0))[None]
        return cholesky_factor(plus_diagonal(dot(R.T, outer.weigh(R)), 1.0)).ok()

    if outer.core.ndim == 2:
        return check()
    return rarely((outer.core < 0).any(), check, lambda: jnp.array(True))


def low_rank_rule(terms: Terms, definite: bool) -> Factorization | None:
    outer, rest = split_low_rank(terms)
    if outer is None:
        return None
    size = outer.shape[0]
    if 2 * outer.rank >= size:  # Dense costs no more, and it allows a singular base.
        note = f"rank {outer.rank} is at least n/2, so "
        return factor_matrix(add_all(terms).as_matrix(), definite, note)
    base = factor(add_all(rest or [Diagonal(jnp.zeros((), outer.dtype), size)]), definite)
    if outer.rank == 0:
        return base
    symmetric = outer.V is None and (base.definite or isinstance(base, Elementwise))
    gram = base.gram(outer.U) if symmetric else tdot(outer.right, base.apply_inverse(outer.U))
    capacitance = factor_matrix(
        plus_diagonal(outer.transpose().weigh(gram.T).T, 1.0), definite and outer.core is None
    )
    # If round-off swamps the identity in M, the results would be finite and meaningless.
    ok = base.ok & capacitance.ok & (capacitance.headroom() > 8 * epsilon(gram))
    if definite and outer.core is not None:
        ok &= _stays_definite(gram, outer)
    return Woodbury(ok, base, outer, capacitance, definite=definite)
