"""The normal form of an expression: a list of unlike terms, with the scalars folded in."""

import math
from functools import reduce

from jaxtyping import Array, Float

from .._kernels.arrays import total
from .arguments import DENSE_LIMIT
from .base import Operator, Product, Scaled, Symmetrised, add_all
from .block_diag import BlockDiag
from .dense import Dense
from .diagonal import Diagonal
from .kronecker import Kronecker
from .low_rank import Outer
from .sparse import holds_sparse
from .sparsify import as_sparse


def expand(op: Operator) -> list[Operator]:
    """Terms that add up to `op`, none of which is a sum."""
    match op:
        case Scaled():
            return [term.scaled(op.scalar) for term in expand(op.operator)]
        case Symmetrised():
            return [term.symmetric_part() for term in expand(op.operator)]
        case Product():
            return _multiply_out(op)
    parts = op.terms()
    return [op] if parts is None else [term for part in parts for term in expand(part)]


def normalise(op: Operator) -> list[Operator]:
    """`expand`, with each term merged into another that can absorb it."""
    terms: list[Operator] = []
    for term in expand(op):
        terms = _insert(terms, term)
    return terms


def simplify(op: Operator) -> Operator:
    """The sum of the terms of the normal form."""
    return add_all(normalise(op))


def diagonal(op: Operator) -> Float[Array, " n"]:
    """The main diagonal, using what structure a product's factors have in common."""
    if isinstance(op, Product):
        return total(term.main_diagonal() for term in expand(op))
    return op.main_diagonal()


def is_dense(op: Operator) -> bool:
    """Whether `op` already holds a matrix of its full size."""
    return any(isinstance(term, Dense) for term in expand(op))


def split_low_rank(terms: list[Operator]) -> tuple[Outer | None, list[Operator]]:
    """The low-rank term of a normal form, if it has one, and the others."""
    outer = next((term for term in terms if isinstance(term, Outer)), None)
    return outer, [term for term in terms if term is not outer]


def _insert(terms: list[Operator], new: Operator) -> list[Operator]:
    if new.inverted() is None:
        for old in terms:
            if old.inverted() is None and (merged := old.merged(new) or new.merged(old)):
                return _insert([term for term in terms if term is not old], merged)
    return [*terms, new]


def _multiply_out(product: Product) -> list[Operator]:
    if len(product.factors) == 1:
        return expand(product.factors[0])
    left, right = product.halves()
    stored = max((math.prod(f.shape) for f in product.factors if is_dense(f)), default=-1)

    def low_rank() -> list[Operator]:
        return [Outer(left.as_matrix(), None, right.T.as_matrix())]

    if stored >= max(math.prod(left.shape), math.prod(right.shape)) and 2 * left.shape[1] < min(
        product.shape
    ):
        return low_rank()
    if stored >= math.prod(product.shape):
        return [Dense(product.as_matrix())]

    def times(lefts: list[Operator], factor: Operator) -> list[Operator]:
        pairs = [_multiply(a, b) for a in lefts for b in normalise(factor)]
        terms = [term for term in pairs if term is not None]
        return normalise(add_all(terms)) if terms and len(terms) == len(pairs) else []

    if terms := reduce(times, product.factors[1:], normalise(product.factors[0])):
        return terms
    for i, factor in enumerate(product.factors):  # One low-rank factor makes it all low rank.
        if isinstance(outer := simplify(factor), Outer):
            U = Product(*product.factors[:i], Dense(outer.U)).as_matrix()
            V = Product(Dense(outer.right.T), *product.factors[i + 1 :]).as_matrix().T
            return [Outer(U, outer.core, V)]
    narrow = 2 * left.shape[1] < min(product.shape) and left.shape[1] <= DENSE_LIMIT
    return low_rank() if narrow or stored >= math.prod(left.shape) else [product]


def _multiply(a: Operator, b: Operator) -> Operator | None:
    """a @ b as one structured term, if there is one."""
    match a, b:
        case Diagonal(), Diagonal():
            return Diagonal(a.values * b.values, a.size)
        case Diagonal(), _ if a.is_scalar:
            return b.scaled(a.values)
        case _, Diagonal() if b.is_scalar:
            return a.scaled(b.values)
        case Outer(), _:
            return Outer(a.U, a.core, b.T.matmul(a.right))
        case _, Outer():
            return Outer(a.matmul(b.U), b.core, b.right)
        case Kronecker(), Kronecker():
            if [f.shape[1] for f in a.factors] == [f.shape[0] for f in b.factors]:
                return Kronecker(*map(Product, a.factors, b.factors))
        case BlockDiag(), _ if pair := a.aligned(b):
            return pair[0].map_blocks(Product, pair[1].blocks)
        case _, BlockDiag() if pair := b.aligned(a):
            return pair[1].map_blocks(Product, pair[0].blocks)
    if holds_sparse((a, b)):
        return as_sparse(Product(a, b))
    return None
