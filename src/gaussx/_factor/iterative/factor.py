"""The iterative factorisation: a preconditioner, and solves with random probes."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..._kernels.arrays import nan_unless, unit_columns
from ..._kernels.derivatives import frozen, implicit
from ..._operators.base import Operator, add_all
from ..base import Frozen, Root
from ..dense import name_terms
from ..roots import root
from ..table import factor
from .cg import conjugate_gradients
from .marked import MatrixFree, bare_terms
from .method import Iterative, nested
from .preconditioner import Preconditioner
from .roots import inverse_root_product
from .updated import by_solves


class Krylov(Frozen):
    """K, by conjugate gradients. With probes z of covariance P, the preconditioner,

        log det K = log det P + E[zᵀ log(P⁻¹K) P⁻¹z]   and   tr(K⁻¹B) = E[(K⁻¹z)ᵀ B P⁻¹z].

    Both hold for any P, so P is a constant, and derivatives of every order are unbiased.
    """

    method: Iterative
    operator: Operator
    preconditioner: Preconditioner
    probes: Float[Array, "n m"]
    solutions: Float[Array, "n m"]
    estimate: Float[Array, ""]
    logdet_error: Float[Array, ""]
    residual: Float[Array, ""]
    steps: Int[Array, ""]
    has_root: Bool[Array, ""]

    @classmethod
    def of(cls, op: Operator, method: Iterative) -> "Krylov":
        op = nested(add_all(bare_terms(op.symmetric_part())))
        K = frozen(op)
        P = Preconditioner.of(K, method.rank, method.key(0))
        z = P.colour(jax.random.rademacher(method.key(1), (P.width, method.probes), K.dtype))
        found = conjugate_gradients(K.matmul, P.solve, z, method)
        estimate = P.logdet() + found.logarithm.mean()
        ok = found.converged.all() & jnp.isfinite(estimate)
        error = nan_unless(ok, found.logarithm.std(ddof=1) / method.probes**0.5)
        report = error, found.residual.max(), found.steps, ok & found.inside.all()
        return cls(ok, method, op, P, z, found.x, estimate, *report)

    def expanded(self) -> Operator:
        return MatrixFree(self.operator, self.method)

    def submatrix(self, idx: Int[Array, " r"]) -> Operator | None:
        return self.expanded().submatrix(idx)

    def _solve(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        # A failed factorisation would spend every step on a result that is thrown away.
        b = nan_unless(self.ok, b)
        return conjugate_gradients(self.matmul, self.preconditioner.solve, b, self.method).x

    def apply_inverse(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        x = super().apply_inverse(b)
        return nan_unless(jnp.isfinite(x).all(0, keepdims=True), x)

    def _solved_probes(self) -> Float[Array, "n m"]:
        """K⁻¹z, which is known already, with its derivatives in K."""

        def rule(F: Krylov, moving: Krylov) -> Array:
            return -F.apply_inverse(moving.matmul(F._solved_probes()))

        return implicit(lambda F: F.solutions, rule, self)

    def probe_pair(self) -> tuple[Float[Array, "n m"], Float[Array, "n m"]]:
        """Constant z and w = P⁻¹z, so that E[zwᵀ] = I."""
        P, z = frozen((self.preconditioner, self.probes))
        return z, P.solve(z)[0]

    def _forms(self, moving: Frozen, x: Float[Array, "n k"]) -> tuple[Array, Array]:
        """xᵀBx for each column, and an estimate of tr(K⁻¹B), from one product with B."""
        w, count = self.probe_pair()[1], x.shape[1]
        forms = (jnp.hstack([x, self._solved_probes()]) * moving.matmul(jnp.hstack([x, w]))).sum(0)
        return forms[:count], forms[count:].mean() + frozen(self.preconditioner).control(moving, w)

    def inverse_trace(self, term: Operator) -> Float[Array, ""]:
        # No control variate: for a term that is rougher than K, it would add to the error.
        return (self._solved_probes() * term.matmul(self.probe_pair()[1])).sum(0).mean()

    def _logdet(self) -> Float[Array, ""]:
        return self.estimate

    def _logdet_rule(self, moving: Frozen) -> Float[Array, ""]:
        return self._forms(moving, self.probes[:, :0])[1]

    def _from_one_solve(self, b: Float[Array, "n k"], logdet: bool) -> Float[Array, " k"]:
        """bᵀK⁻¹b, with log det K or without. The value and the derivative share the solve."""

        def value(at: tuple[Krylov, Array, Array]) -> Array:
            F, b, x = at
            return (b * x).sum(0) + (F.estimate if logdet else 0)

        def rule(at: tuple[Krylov, Array, Array], moving: tuple[Krylov, Array, Array]) -> Array:
            (F, _, x), (G, c, _) = at, moving
            quadratic, trace = F._forms(G, x) if logdet else (G._quadratic(x), 0)
            return 2 * (x * c).sum(0) - quadratic + trace

        return implicit(value, rule, (self, b, self.apply_inverse(b)))

    def mahalanobis(self, b: Float[Array, "n k"]) -> Float[Array, " k"]:
        return self._from_one_solve(b, False)

    def mahalanobis_plus_logdet(self, b: Float[Array, "n k"]) -> Float[Array, " k"]:
        return self._from_one_solve(b, True)

    def inverse_diagonal(self) -> Float[Array, " n"]:
        size, dtype = self.shape[0], self.dtype
        return by_solves(
            lambda idx: self.mahalanobis(unit_columns(size, idx, dtype)), jnp.arange(size), dtype
        )

    def inverse_root(self) -> Root:
        P = frozen(self.preconditioner)

        def apply(z: Array) -> Array:
            return inverse_root_product(self.operator, P, self.method, nan_unless(self.has_root, z))

        return Root(P.width, apply)

    def root(self) -> Root:
        R = self.inverse_root()
        return Root(R.width, lambda z: self.matmul(R.apply(z)))

    def describe(self) -> list[str]:
        return self.node(
            f"ITERATIVE on {name_terms(bare_terms(self.operator))}: conjugate gradients to a "
            f"residual of {self.method.limit(self.dtype):g}, a preconditioner of rank "
            f"{len(self.preconditioner.L)}, and {self.method.probes} probes for log det"
        )


@root.register
def _(op: MatrixFree) -> Root:
    return root(factor(op, True))
