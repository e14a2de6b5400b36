"""Independent Matérn processes plus noise, as one state-space model."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._factor.dense import Cholesky
from .._kernels.arrays import diagonal_of, epsilon, nan_unless, rarely, safe_sqrt
from .._kernels.derivatives import frozen
from .._kernels.products import dot, product
from .._operators.arguments import DENSE_LIMIT, promote
from ._filter import Series
from ._process import Process, ascend, unsort
from ._smoother import Posterior
from ._sweep import System

T = TypeVar("T")


class Stack(Protocol):
    """What this module needs of a `Markov` operator."""

    @property
    def processes(self) -> tuple[Process, ...]: ...
    @property
    def noise(self) -> Array: ...
    @property
    def times(self) -> str: ...
    def order(self) -> Int[Array, " n"]: ...
    def submatrix(self, idx: Int[Array, " r"]) -> Any: ...
    def main_diagonal(self) -> Float[Array, " n"]: ...
    def as_matrix(self) -> Float[Array, "n n"]: ...


def _block_diagonal(blocks: Sequence[Float[Array, "n p p"]]) -> Float[Array, "n d d"]:
    size, rows, done = sum(block.shape[1] for block in blocks), [], 0
    for block in blocks:
        rows.append(jnp.pad(block, ((0, 0), (0, 0), (done, size - done - block.shape[1]))))
        done += block.shape[1]
    return jnp.concatenate(rows, axis=1)


@partial(jax.jit, static_argnames="columns")
def as_system(op: Stack, columns: int = 0) -> System:
    """The model of a stack whose times ascend, for data with that many columns, 0 or 1."""
    processes = op.processes
    dtype, size = processes[0].t.dtype, sum(p.states for p in processes)
    length = max(len(p.weights()) for p in processes)
    H = [p.weights() * jnp.eye(1, p.states, dtype=dtype) for p in processes]
    H = jnp.hstack([jnp.broadcast_to(h, (length, h.shape[1])) for h in H])
    zero, gaps = jnp.zeros((size, columns), dtype), [(p, p.gaps()) for p in processes]
    return System(
        _block_diagonal([p.transitions(x) for p, x in gaps]),
        zero[None],
        _block_diagonal([p.noise(x) for p, x in gaps]),
        H[:, None],
        op.noise.reshape(-1, 1, 1),
        zero,
        _block_diagonal([p.stationary()[None] for p in processes])[0],
    )


def as_series(op: Stack, y: Float[Array, "n 1 k"], mask: Bool[Array, "n 1 1"] | None) -> Series:
    """The same, with its roots and its data."""
    system, fixed = as_system(op, y.shape[2]), frozen(op)
    noise, first = zip(*(p.roots(p.gaps()) for p in fixed.processes), strict=True)
    roots = frozen(system)._replace(
        Q=_block_diagonal(noise),
        R=safe_sqrt(frozen(system.R)),
        cov=_block_diagonal([root[None] for root in first])[0],
    )
    return Series(system, roots, y, mask)


def resolved(op: Stack, precision: Float[Array, "n 1 1"]) -> Bool[Array, " n"]:
    """Whether each value has more variance left, given the earlier ones, than round-off."""
    return precision[:, 0, 0] * op.main_diagonal() < (8 * epsilon(precision)) ** -2


def ascends(op: Stack) -> Bool[Array, ""]:
    """Whether the times of every process do."""
    return ascend(*(p.t for p in op.processes))


def or_dense(usable: Array, size: int, dense: Callable[[], T], linear: Callable[[], T]) -> T:
    """`linear()`, or `dense()` where that is not `usable` and the size allows."""
    # Without the checkpoint, a gradient would fill the dense route's residuals on either route.
    return linear() if size > DENSE_LIMIT else rarely(~usable, jax.checkpoint(dense), linear)


@jax.jit
def leave_out(
    op: Stack, values: Float[Array, "m 1"]
) -> tuple[Float[Array, " r"], Float[Array, " r"]]:
    """The means and variances of the last entries, given that the first m are `values`."""
    op, count = promote(op), len(values)
    order = op.order()
    ordered, size = op.submatrix(order), len(order)

    def linear() -> tuple[Array, Array]:
        seen, y = order < count, jnp.pad(values, ((0, size - count), (0, 0)))[order]
        series = as_series(ordered, y[..., None], seen[:, None, None])
        posterior, H = Posterior.of(series, backward=True), series.system.H
        mean = product(H, posterior.means())
        variance = product(H, posterior.covariances()[0], H.mT)
        variance = variance - frozen(jnp.minimum(variance, 0)) + series.system.R
        ok = (resolved(ordered, posterior.sweep.gains.precision) | ~seen).all()
        ok &= (series.system.R >= 0).all()
        mean, variance = (unsort(x[:, 0, 0], order)[count:] for x in (mean, variance))
        return nan_unless(ok, mean), nan_unless(ok, variance)

    def dense() -> tuple[Array, Array]:
        K = op.as_matrix()
        F = Cholesky.of(K[:count, :count])
        W = F.substitute(K[:count, count:])
        variance = diagonal_of(K)[count:] - (W**2).sum(0)
        return dot(W.T, F.substitute(values))[:, 0], variance - frozen(jnp.minimum(variance, 0))

    return linear() if op.times == "same" else or_dense(ascends(ordered), size, dense, linear)
