"""Long loops over small matrices: one compiled kernel on a CPU, and lanes on an accelerator."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Float

from .arrays import total
from .devices import alike

T = TypeVar("T")

Step = Callable[[Any, Any, Any], tuple[Any, Any]]

_WINDOW_BYTES = 2**16
_FEW = 16
"""A loop of fewer steps gains nothing from a kernel, nor one of a few times that from lanes."""


def _one_kernel(fn: Callable[..., T], *args: Any) -> T:
    """`fn(*args)`, marked for XLA to compile as a whole. `fn` must close over no traced array."""
    if jax.device_count() > 1:  # A sharded argument would put communication in the kernel.
        return fn(*args)
    leaves, tree = jax.tree.flatten(args)

    @jax.jit
    def call(*filled: Array) -> tuple[T, Array]:
        given = iter(filled)
        inputs = [next(given) if x.size else jnp.zeros(x.shape, x.dtype) for x in leaves]
        witness = total(x[(0,) * x.ndim].astype("float32") for x in filled)
        return fn(*tree.unflatten(inputs)), witness

    # In jax 0.10, XLA aborts on such a call if it finds an argument unused. So the witness reads
    # each, and the barriers keep it alive and stop constants from being moved inside.
    result, witness = call(*lax.optimization_barrier([x for x in leaves if x.size]))
    witness = set_xla_metadata(witness, xla_cpu_small_call="true", inlineable="false")
    return jax.tree.map(lambda x: lax.optimization_barrier((x, witness))[0], result)


def plain_scan(
    step: Step, shared: Any, start: T, items: Any, reverse: bool = False
) -> tuple[T, Any]:
    """`lax.scan` of `step(shared, carry, item)`."""
    shared, start, items = alike((shared, start, items))
    return lax.scan(partial(step, shared), start, items, reverse=reverse)


def kernel_scan(
    step: Step, shared: Any, start: T, items: Any, reverse: bool = False
) -> tuple[T, Any]:
    """`plain_scan` for a CPU, compiled into one kernel. It gives values only.

    XLA otherwise launches each operation of each step separately, which on tiny matrices takes
    several times as long as the arithmetic. A kernel cannot call a library, and XLA may hand any
    reduction or product to one. So `step` may hold only elementwise operations and slices.

    XLA declines to do this for a loop over several large arrays, so a long one goes by windows.
    """

    def run(step: Step, start: Any, items: Any) -> Any:
        return _one_kernel(partial(plain_scan, step, reverse=reverse), shared, start, items)

    shapes = jax.eval_shape(partial(plain_scan, step), shared, start, items)[1]
    arrays = jax.tree.leaves((items, shapes))
    count, largest = len(arrays[0]), max(x.size * x.dtype.itemsize for x in arrays)
    windows = min(-(-largest // _WINDOW_BYTES), count // _FEW)
    if windows <= 1:
        return run(step, start, items)
    size = -(-count // windows)
    windows = -(-count // size)
    # The first window is too long by `spare` steps. Those are void, and the next repeats them.
    spare = windows * size - count

    def window(state: tuple[Any, Any], i: Array) -> tuple[tuple[Any, Any], None]:
        def guarded(shared: Any, old: Any, item: tuple[Array, Any]) -> tuple[Any, Any]:
            new, out = step(shared, old, item[1])
            return jax.tree.map(partial(jnp.where, item[0]), new, old) if spare else new, out

        at = jnp.maximum(i * size - spare, 0)
        at, wanted = (count - size - at if reverse else at), np.arange(size) < size - spare
        wanted = (i > 0) | (wanted[::-1] if reverse else wanted)
        now = (*items[:-1], state[1]) if in_place else items
        piece = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, at, size), now)
        carry, outs = run(guarded, state[0], (wanted, piece))
        if in_place and spare:
            outs = jnp.where(wanted[:, None, None], outs, piece[-1])
        put = partial(lax.dynamic_update_slice_in_dim, start_index=at, axis=0)
        return (carry, jax.tree.map(put, state[1], outs)), None

    # Fresh memory costs more than a light step does, so a result overwrites an item like it.
    in_place = getattr(shapes, "ndim", 0) == 3 and shapes.shape == items[-1].shape
    empty = items[-1] if in_place else jax.tree.map(lambda x: lax.empty(x.shape, x.dtype), shapes)
    return lax.scan(window, alike(((start, empty), shared, items))[0], jnp.arange(windows))[0]


def by_platform(
    serial: Callable[..., T], parallel: Callable[..., T] | None, tiny: bool, *args: Any
) -> T:
    """`serial(scan, *args)` on a CPU, with `kernel_scan` if it is `tiny`; else `parallel(*args)`.

    The first of `args` must be as long as the loop. A short loop is serial everywhere.
    """
    args = alike(args)
    plain, count = partial(serial, plain_scan), len(jax.tree.leaves(args[0])[0])
    cpu = partial(serial, kernel_scan) if tiny and count >= _FEW else plain
    other = parallel if parallel and count >= 4 * _FEW else plain
    return plain(*args) if cpu is other else lax.platform_dependent(*args, cpu=cpu, default=other)


def in_lanes(items: T, count: int) -> T:
    """`count` steps cut into about √count lanes. Steps past the last item repeat it."""
    steps = math.isqrt(count // 2) + 1
    order = jnp.arange(-(-count // steps) * steps).reshape(-1, steps)
    return jax.tree.map(lambda x: x.at[order].get(mode="clip"), items)


def rejoin(x: Float[Array, "lanes steps ..."], count: int) -> Float[Array, "count ..."]:
    """The results of the lanes, in the order of their steps."""
    return lax.collapse(x, 0, 2)[:count]
