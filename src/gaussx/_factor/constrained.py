"""Gaussians given by a precision, on the subspace where Ax = 0."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._kernels.arrays import epsilon, nan_unless, nonnegative, plus_diagonal, probe, unit_columns
from .._kernels.derivatives import frozen
from .._kernels.products import dot, tdot
from .._operators.alias import Alias
from .._operators.arguments import find_part
from .._operators.base import PSD, Operator, Scaled, Sum, Tags
from .._operators.block_diag import BlockDiag
from .._operators.declared import psd, undeclared
from .._operators.dense import Dense
from .._operators.diagonal import Diagonal
from .._operators.kronecker import Kronecker
from .._operators.low_rank import Outer
from .._operators.normalise import is_dense, normalise
from .._operators.sparse import holds_sparse
from .base import Factorization, Root, unwrapped
from .dense import Cholesky
from .inverse import Inverse
from .precision import Inverted
from .roots import inverse_root, root, side_by_side
from .table import factor


class Constrained(Alias):
    """N (NᵀPN)⁻¹ Nᵀ, where the columns of N span Ax = 0. P may be singular elsewhere.

    Like `Inverse`, it holds only parameters, and factorises when it is applied.
    """

    precision: Operator
    A: Float[Array, "k n"]
    template = "constrained(inv({}), by={})"

    @property
    def shape(self) -> tuple[int, int]:
        return self.precision.shape

    @property
    def tags(self) -> Tags:
        return PSD

    def expanded(self) -> Operator:
        return Subspace.of(self).expanded()

    def transpose(self) -> Operator:
        return self

    def symmetric_part(self) -> Operator:
        return self

    def main_diagonal(self) -> Float[Array, " n"]:
        return Subspace.of(self).main_diagonal()


class Subspace(Factorization):
    """A `Constrained` covariance as S − VVᵀ + WWᵀ. Its inverse and determinant are on the subspace.

    S is the inverse of P with k of its diagonal entries raised, which is definite and as sparse
    as P. Then V imposes the constraints, and W takes the raise out again, exactly.

    No rule returns one: formulas for sums and blocks would go wrong with a pseudo-inverse.
    """

    precision: Operator
    A: Float[Array, "k n"]
    pinned: Factorization
    normals: Cholesky
    """Of ASAᵀ."""
    V: Float[Array, "n k"]
    W: Float[Array, "n k"]
    pin_logdet: Float[Array, ""]

    @classmethod
    def of(cls, op: Constrained) -> "Subspace":
        P, A = op.precision, op.A
        count, size = A.shape
        diagonal = frozen(P).main_diagonal()
        typical = jnp.where(diagonal.any(), diagonal.mean(), 1)
        # The entries that the constraints determine best, and P least, are those it can leave free.
        pins = _pivots(A * lax.rsqrt(diagonal + epsilon(A) * typical)[None])[:count]
        raises = jnp.where(diagonal[pins] > 0, diagonal[pins], typical)
        pinned = factor(Sum(P, Diagonal(jnp.zeros(size, A.dtype).at[pins].set(raises), size)), True)
        E = unit_columns(size, pins, A.dtype) * jnp.sqrt(raises)[None]
        SA, SE = jnp.split(pinned.apply_inverse(jnp.hstack([A.T, E])), 2, axis=1)
        normals = Cholesky.of(dot(A, SA))
        V = normals.substitute(SA.T).T
        spread = SE - dot(V, tdot(V, E))
        release = Cholesky.of(plus_diagonal(-tdot(E, spread), 1.0))
        floor = 8 * epsilon(A)
        ok = (
            pinned.ok
            & (normals.headroom() > floor)
            & (frozen(release).factor.pivots() ** 2 > floor).all()
        )
        W = nan_unless(ok, release.substitute(spread.T).T)
        return cls(ok, P, A, pinned, normals, V, W, release.log_abs_det())

    @property
    def shape(self) -> tuple[int, int]:
        return self.precision.shape

    @property
    def rank(self) -> int:
        return self.shape[0] - len(self.A)

    def expanded(self) -> Operator:
        signs = jnp.repeat(jnp.array([-1, 1], self.A.dtype), len(self.A))
        return Sum(Inverse(self.pinned), Outer(jnp.hstack([self.V, self.W]), signs))

    def main_diagonal(self) -> Float[Array, " n"]:
        free = self.pinned.inverse_diagonal()
        return nonnegative(free + (self.W**2 - self.V**2).sum(1), free)

    def project(self, x: Float[Array, "n c"]) -> Float[Array, "n c"]:
        """The nearest points of the subspace."""
        return x - shortest(self.A, dot(self.A, x))

    def holds(self, x: Float[Array, "n c"], scale: Array | float = 1.0) -> Bool[Array, ""]:
        """Whether the columns of `x`, computed from numbers of that scale, lie in the subspace."""
        return abs(x - self.project(x)).max() <= epsilon(x) ** 0.5 * scale

    def apply_inverse(self, b: Float[Array, "n c"]) -> Float[Array, "n c"]:
        return self.project(self.precision.matmul(self.project(b)))

    def log_abs_det(self) -> Float[Array, ""]:
        rows = Cholesky.of(dot(self.A, self.A.T)).log_abs_det() - self.normals.log_abs_det()
        return rows - self.pinned.log_abs_det() - self.pin_logdet

    def root(self) -> Root:
        free = inverse_root(self.pinned)

        def constrained(z: Array) -> Array:
            x = free.apply(z)
            return x - dot(self.V, self.normals.substitute(dot(self.A, x)))

        return side_by_side(
            [Root(free.width, constrained), Root(len(self.A), Dense(self.W).matmul)]
        )


def shortest(A: Float[Array, "k n"], e: Float[Array, "k c"]) -> Float[Array, "n c"]:
    """The shortest x with Ax = e."""
    return tdot(A, Cholesky.of(dot(A, A.T)).apply_inverse(e))


def _pivots(A: Float[Array, "k n"]) -> Int[Array, " n"]:
    """An order of the columns in which the first k are independent."""
    return lax.linalg.lu(frozen(A).T)[2]


@root.register
def _(op: Constrained) -> Root:
    return Subspace.of(op).root()


class PrecisionForm(NamedTuple):
    """A covariance by its precision, and by the constraints that it is subject to."""

    precision: Operator
    constraints: Float[Array, "k n"] | None

    def covariance(self) -> Operator:
        if self.constraints is None or not len(self.constraints):
            return Inverse(psd(self.precision))
        return Constrained(self.precision, self.constraints)


def holds_inverse(precision: Operator) -> bool:
    """Whether a term is the inverse of a covariance, which must not be evaluated."""
    return any(term.inverted() for term in normalise(unwrapped(precision)))


def precision_form(cov: Operator) -> PrecisionForm | None:
    """The precision that `cov` was given by, if it was. Blocks and factors may have one each."""
    match cov := undeclared(cov):
        case Constrained():
            return PrecisionForm(cov.precision, cov.A)
        case Scaled() if form := precision_form(cov.operator):
            return PrecisionForm(form.precision.scaled(1 / cov.scalar), form.constraints)
        case BlockDiag(stack=None) if cov.is_square_by_block and (forms := _forms(cov.blocks)):
            rows = [jnp.zeros((0, P.shape[0]), cov.dtype) if A is None else A for P, A in forms]
            A = BlockDiag(*rows).as_matrix() if any(map(len, rows)) else None
            return PrecisionForm(BlockDiag(*(form.precision for form in forms)), A)
        case Kronecker() if cov.is_square_by_factor and (forms := _forms(cov.factors)):
            return reduce(_kronecker, forms)
    precision = cov.inverted()
    return precision and PrecisionForm(precision, None)


def _kronecker(first: PrecisionForm, second: PrecisionForm) -> PrecisionForm:
    (P, A), (Q, B) = first, second
    size, rows = P.shape[0], [] if A is None else [jnp.kron(A, jnp.eye(Q.shape[0], dtype=A.dtype))]
    if B is not None:  # Where A determines an entry, B's constraints follow from the others.
        free = jnp.arange(size) if A is None else _pivots(A)[len(A) :]
        rows.append(jnp.kron(unit_columns(size, free, B.dtype).T, B))
    return PrecisionForm(Kronecker(P, Q), jnp.vstack(rows) if rows else None)


def _forms(parts: tuple[Operator, ...]) -> list[PrecisionForm]:
    """A form for every part, if that is needed to keep one of them sparse or constrained."""

    def inverted(part: Operator) -> PrecisionForm:
        inverse = Inverse(psd(part))
        return PrecisionForm(Dense(inverse.as_matrix()) if is_dense(part) else inverse, None)

    forms = [precision_form(part) for part in parts]
    if not any(
        form and (holds_sparse(form.precision) or form.constraints is not None) for form in forms
    ):
        return []
    return [form or inverted(part) for form, part in zip(forms, parts, strict=True)]


def _largest_gain(apply: Callable[[Array], Array], op: Operator) -> Float[Array, ""]:
    """A lower bound on the largest eigenvalue of a map, from two steps of the power method."""
    x = apply(probe(op.shape[0], op.dtype))
    return abs(apply(x / abs(x).max())).max()


def on_support(cov: Operator) -> Factorization:
    """The factorisation of a covariance, on the subspace that its constraints leave."""
    form = precision_form(cov)
    if form is not None and form.constraints is not None:
        return Subspace.of(Constrained(form.precision, form.constraints))
    F = factor(cov if form is None else form.precision, True)
    # A singular covariance has no density, but round-off can leave it a tiny positive pivot.
    if find_part(cov, Constrained) is not None:
        G = frozen(F)
        condition = _largest_gain(G.matmul, G) * _largest_gain(G.apply_inverse, G)
        F = eqx.tree_at(lambda F: F.ok, F, F.ok & (condition < 1 / (32 * epsilon(condition))))
    elif isinstance(F, Cholesky):
        F = eqx.tree_at(lambda F: F.ok, F, F.ok & (F.headroom() > 8 * epsilon(F.matrix)))
    return F if form is None else Inverted(F.ok, F)
