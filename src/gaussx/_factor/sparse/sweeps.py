"""The numerical passes over a plan. They give values only, and allow forward-mode derivatives.

With a panel's diagonal block A = CCᵀ and the block B below it, the factor stores the transpose
of [C⁻¹; −BA⁻¹]. That is the panel's own factor of L⁻¹, so a solve needs only products.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..._kernels.arrays import sym
from ..._kernels.indexing import add_at, collect, table, take
from .plan import Plan, Shape

T = TypeVar("T")
Storage = Float[Array, " stored"]
Panels = Float[Array, "batch width front"]

_einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)
_each = jax.vmap(take, (0, None))


def _pairs(size: int) -> tuple[Int[Array, " pairs"], Int[Array, " pairs"]]:
    """All j ≤ i, from the triangle folded into a rectangle."""
    a, b = divmod(jnp.arange(size * (size + 1) // 2, dtype=jnp.int32), size + 1)
    j, i = jnp.where(b > a, a, size - 1 - a), jnp.where(b > a, b - 1, size - 1 - a + b)
    return lax.optimization_barrier((j, i))  # Once, not again at each step.


def _unfolding(size: int) -> Int[Array, "size size"]:
    """The index among `_pairs` of each entry of a symmetric matrix."""
    a, b = jnp.indices((size, size), jnp.int32, sparse=True)
    j, i = jnp.minimum(a, b), jnp.maximum(a, b)
    index = jnp.where(j < size // 2, j * (size + 1) + i + 1, (size - 1 - j) * (size + 1) + i - j)
    return lax.optimization_barrier(index)


class _Step(NamedTuple):
    """One batch of panels."""

    shape: Shape
    offset: Int[Array, ""]
    fronts: Int[Array, "batch front"]
    bases: Int[Array, "batch height"]
    pointers: Int[Array, "batch height"]
    places: Int[Array, " places"]
    pairs: tuple[Int[Array, " pairs"], Int[Array, " pairs"]]

    def read(self, storage: Storage) -> Panels:
        k, r, batch = self.shape[:3]
        panels = lax.dynamic_slice(
            storage, [self.offset], [batch * k * (k + r)], allow_negative_indices=False
        )
        return panels.reshape(batch, k, k + r)

    def write(self, storage: Storage, panels: Panels) -> Storage:
        return lax.dynamic_update_slice(
            storage, panels.ravel(), [self.offset], allow_negative_indices=False
        )

    def targets(self) -> Int[Array, "batch pairs"]:
        """Where the entry between each pair of later rows is stored."""
        j, i = self.pairs
        return _each(self.bases, j) + take(self.places, _each(self.pointers, j) + i[None])

    def halves(self, size: int) -> Int[Array, "batch front"]:
        """`fronts`, with the panel's own columns moved to the second half of a doubled vector."""
        own = jnp.arange(self.fronts.shape[1]) < self.shape.width
        return self.fronts + (size + 1) * own[None].astype(jnp.int32)


def _sweep(plan: Plan, visit: Callable[[_Step, T], T], state: T, down: bool = False) -> T:
    """Visit every panel, children first; or parents first, if `down`."""
    places = table(plan.places)
    tables = [[table(x) for x in shape[4:]] for shape in plan.shapes]
    pairs = {shape.height: _pairs(shape.height) for shape in plan.shapes}
    count = len(plan.shapes[0].first_steps) - 1

    def step(shape: Shape, rows: list[Array], i: Array, state: T) -> T:
        stride = shape.batch * shape.width * (shape.width + shape.height)
        fronts, bases, pointers = (take(x, i) for x in rows)
        offset = shape.offset + i * stride
        return visit(
            _Step(shape, offset, fronts, bases, pointers, places, pairs[shape.height]), state
        )

    def one_round(i: Array, state: T) -> T:
        i = count - 1 - i if down else i
        for shape, (first, *rows) in zip(plan.shapes, tables, strict=True):
            state = lax.fori_loop(
                take(first, i), take(first, i + 1), partial(step, shape, rows), state
            )
        return state

    return lax.fori_loop(0, count, one_round, state)


@partial(jax.jit, static_argnums=0)
def factorise(plan: Plan, values: Float[Array, " entries"]) -> Storage:
    """The factor of the symmetric part of a matrix. It holds NaN unless that is definite."""

    def eliminate(step: _Step, storage: Storage) -> Storage:
        k, r = step.shape[:2]
        panels, eye = step.read(storage), jnp.eye(k, k + r, dtype=values.dtype)[None]
        padding = step.fronts[:, :k, None] == plan.pattern.shape[0]
        A = jnp.where(jnp.tri(k, dtype=bool)[None], panels[..., :k].mT, panels[..., :k])
        A = jnp.where(padding, eye[..., :k], A)
        right = jnp.where(jnp.arange(k + r)[None, None] < k, eye, panels)
        if k == 1:
            X = (lax.rsqrt(A) * right).mT
        else:
            C = lax.linalg.cholesky(A.mT, symmetrize_input=False)
            X = lax.linalg.triangular_solve(C, right, left_side=True, lower=True).mT
        Y = -_einsum("bik,bjk->bij", X, X[:, k:])
        storage = step.write(storage, jnp.concatenate([X[:, :k], Y[:, :k]], 2))
        if k == 1:
            # XLA would fuse the first read into the update, and copy all of `storage` to keep it
            # valid after the write. So the update comes from what was written.
            X = step.read(storage).mT
            X = X / X[:, :1]
            Y = -_einsum("bik,bjk->bij", X, X[:, k:])
        j, i = step.pairs
        return add_at(storage, step.targets(), _each(Y.reshape(len(Y), -1), (k + j) * r + i))

    diagonal = lax.optimization_barrier(plan.pattern.rows == plan.pattern.columns)
    storage = collect(plan.size, plan.entries, jnp.where(diagonal, values, 0.5 * values))
    return _sweep(plan, eliminate, storage)


def _doubled(first: Float[Array, "n k"], second: Float[Array, "n k"]) -> Array:
    return jnp.concatenate([jnp.pad(x, ((0, 1), (0, 0))) for x in (first, second)])


@partial(jax.jit, static_argnums=0)
def forward(plan: Plan, factor: Storage, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """L⁻¹b, where LLᵀ is the matrix, and L is triangular in the order of elimination."""

    def visit(step: _Step, x: Array) -> Array:
        own = take(x, step.fronts[:, : step.shape.width])
        return add_at(x, step.halves(len(b)), _einsum("bkf,bkq->bfq", step.read(factor), own))

    return _sweep(plan, visit, _doubled(b, jnp.zeros_like(b)))[len(b) + 1 : -1]


@partial(jax.jit, static_argnums=0)
def backward(plan: Plan, factor: Storage, z: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """L⁻ᵀz."""

    def visit(step: _Step, x: Array) -> Array:
        own = _einsum("bkf,bfq->bkq", step.read(factor), take(x, step.halves(len(z))))
        return add_at(x, step.fronts[:, : step.shape.width], own)

    return _sweep(plan, visit, _doubled(jnp.zeros_like(z), z), down=True)[: len(z)]


def _pull_back(
    plan: Plan, factor: Storage, seed: Callable[[_Step, Array], tuple[Panels, Array]]
) -> Storage:
    """The gradient in the matrix, at every stored place, of a function of the factor."""

    unfold = {shape.height: _unfolding(shape.height) for shape in plan.shapes}

    def visit(step: _Step, storage: Storage) -> Storage:
        k, r = step.shape[:2]
        panels = step.read(storage)
        later = _each(lax.optimization_barrier(take(storage, step.targets())), unfold[r])
        side = _einsum("bki,bij->bkj", panels[..., k:], later)
        own, extra = seed(step, panels[..., :k])
        corner = _einsum("bkf,blf->bkl", panels, jnp.concatenate([own, side + 2 * extra], 2))
        return step.write(storage, jnp.concatenate([sym(corner), side + extra], 2))

    return _sweep(plan, visit, factor, down=True)


@partial(jax.jit, static_argnums=0)
def selected_inverse(plan: Plan, factor: Storage) -> Float[Array, " entries"]:
    """The entries of the inverse on the pattern, which are the gradient of log det."""
    return take(
        _pull_back(plan, factor, lambda _, own: (own, jnp.zeros((), own.dtype))), plan.entries
    )


@partial(jax.jit, static_argnums=0)
def root_gradient(
    plan: Plan,
    factor: Storage,
    z: Float[Array, "n k"],
    x: Float[Array, "n k"],
    u: Float[Array, "n k"],
) -> Float[Array, " entries"]:
    """The gradient of Σ wᵀL⁻ᵀz in the entries of the matrix, given x = L⁻ᵀz and u = L⁻¹w."""
    both, u = _doubled(x, z), jnp.pad(u, ((0, 1), (0, 0)))

    def seed(step: _Step, own: Array) -> tuple[Panels, Array]:
        k, r = step.shape[:2]
        outer = _einsum(
            "bkq,bfq->bkf", take(u, step.fronts[:, :k]), take(both, step.halves(len(z)))
        )
        weights = jnp.triu(jnp.ones((k, k + r), u.dtype)) - 0.5 * jnp.eye(k, k + r, dtype=u.dtype)
        parts = -_einsum("bkl,blf->bkf", own, outer * weights[None])
        return parts[..., :k], 0.5 * parts[..., k:]

    return take(_pull_back(plan, factor, seed), plan.entries)
