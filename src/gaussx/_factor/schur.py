"""Block matrices, by the Schur complement of the first block."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._operators.base import LOWER, Operator, Product, Sum
from .._operators.block import Block
from .._operators.congruence import Congruence
from .._operators.declared import Declared
from .._operators.dense import Dense
from .._operators.low_rank import Outer
from .._operators.normalise import diagonal, is_dense, simplify
from .base import Factorization, Root, verified
from .dense import factor_matrix
from .inverse import Inverse, inverse_of
from .roots import or_dense, root
from .square_roots import cholesky_of
from .table import SMALL, Terms, factor
from .traces import trace_of_product


class Schur(Factorization):
    """[[A, B], [C, D]], from factorisations of A and of S = D − CA⁻¹B."""

    operator: Block
    A: Factorization
    B: Operator
    C: Operator
    S: Factorization

    def expanded(self) -> Operator:
        return self.operator

    def _times_C(self, x: Float[Array, "a k"]) -> Float[Array, "m k"]:
        return self.B.transpose_matmul(x) if self.definite else self.C.matmul(x)

    def _eliminate(self, b: Float[Array, "n k"]) -> tuple[Array, Array]:
        top, bottom = jnp.split(b, [self.A.shape[0]])
        return top, bottom - self._times_C(self.A.apply_inverse(top))

    def apply_inverse(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        top, bottom = self._eliminate(b)
        bottom = self.S.apply_inverse(bottom)
        return jnp.vstack([self.A.apply_inverse(top - self.B.matmul(bottom)), bottom])

    def mahalanobis(self, b: Float[Array, "n k"]) -> Float[Array, " k"]:
        if not self.definite:
            return super().mahalanobis(b)
        top, bottom = self._eliminate(b)
        return self.A.mahalanobis(top) + self.S.mahalanobis(bottom)

    def log_abs_det(self) -> Float[Array, ""]:
        return self.A.log_abs_det() + self.S.log_abs_det()

    def inverse_diagonal(self) -> Float[Array, " n"]:
        A = inverse_of(self.A)
        left = simplify(Product(A, self.B))
        if self.definite and _is_thin(left):
            coupling = Outer(left.as_matrix(), self.S.inverse_matrix())
        else:
            coupling = Product(left, inverse_of(self.S), simplify(Product(self.C, A)))
        top = self.A.inverse_diagonal() + diagonal(coupling)
        return jnp.concatenate([top, self.S.inverse_diagonal()])

    def inverse_trace(self, term: Operator) -> Float[Array, ""]:
        if not (isinstance(term, Block) and term.heights == term.widths == self.operator.heights):
            return super().inverse_trace(term)
        # K⁻¹ is A⁻¹ in the first block, plus [−A⁻¹B; I] S⁻¹ [−CA⁻¹, I].
        A, (P, Q, R, T) = inverse_of(self.A), _quarters(term)
        left, right = simplify(Product(self.C, A)), simplify(Product(A, self.B))
        reduced = T - left @ Q - R @ right + left @ P @ right
        return trace_of_product(A, P) + trace_of_product(inverse_of(self.S), reduced)

    def cholesky(self) -> Operator:
        first = cholesky_of(self.A)
        below = simplify(Product(self.C, Inverse(first.T)))
        return Declared(Block([[first, None], [below, cholesky_of(self.S)]]), LOWER)

    def root(self) -> Root:
        first, second = root(self.A), root(self.S)

        def apply(z: Array) -> Array:
            top = first.apply(z[: first.width])
            mean = self._times_C(self.A.apply_inverse(top))
            return jnp.vstack([top, mean + second.apply(z[first.width :])])

        return or_dense(self, Root(first.width + second.width, apply))

    def describe(self) -> list[str]:
        return self.node(
            "the first block and its Schur complement", self.A.describe(), self.S.describe()
        )


def _is_thin(op: Operator) -> bool:
    return isinstance(op, Dense) and op.shape[1] <= op.shape[0]


def _quarters(op: Block) -> tuple[Operator, Operator, Operator, Operator]:
    """The first block, the rest of its row, the rest of its column, and all the others."""
    (A, *right), *below = op.blocks
    B, C = Block([right]), Block([row[:1] for row in below])
    return A, simplify(B), simplify(C), Block([row[1:] for row in below])


def schur_rule(terms: Terms, definite: bool) -> Factorization | None:
    op = terms[0]
    if len(terms) > 1 or not isinstance(op, Block) or op.heights != op.widths:
        return None
    all_dense = all(is_dense(row[i]) for i, row in enumerate(op.blocks))
    if all_dense or (not definite and op.shape[0] <= SMALL):
        return factor_matrix(op.as_matrix(), definite, "small or dense blocks, so ")
    A, B, C, D = _quarters(op)
    first = factor(A, definite)
    if not definite:
        correction = Product(C, inverse_of(first), B)
    elif _is_thin(B):
        correction = Dense(first.gram(B.as_matrix()))
    else:  # As a congruence, a low-rank correction keeps its rank when it is read as symmetric.
        correction = Congruence(C, inverse_of(first))
    second = factor(Sum(D, -correction), definite)
    F = Schur(first.ok & second.ok, op, first, B, C, second, definite=definite)
    return F if definite else verified(F)
