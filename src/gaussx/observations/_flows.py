"""For each linear primitive, which elements of its inputs reach which elements of its outputs."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

Flow = tuple[np.ndarray, np.ndarray, int]
"""Flat positions in a result, the position that reaches each, and the size of the result."""
Output = list[tuple[int, list[Flow]]]
"""Inputs that reach an output, each with the steps that take it there."""

_ELEMENTWISE = {
    *("add", "add_any", "sub", "mul", "div", "neg", "select_n", "real", "imag", "complex", "conj"),
    *("convert_element_type", "reduce_precision", "copy", "name", "sharding_constraint"),
}
_MOVES = {  # How many leading inputs are data; the rest are indices. None means all.
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice"), 1),
    **dict.fromkeys(("split", "unstack", "tile", "gather", "dynamic_slice"), 1),
    **dict.fromkeys(("pad", "dynamic_update_slice"), 2),
    **dict.fromkeys(("concatenate", "stack"), None),
}


class UnknownError(Exception):
    """There is no rule for this primitive, or its indices are not fixed."""


def flows(eqn: Any, moving: list[bool], known: list[Callable[[], Any] | None]) -> list[Output]:
    """The flows from the `moving` inputs to each output."""
    name, params = eqn.primitive.name, eqn.params
    shapes: list[Any] = [getattr(var.aval, "shape", ()) for var in eqn.invars]
    out: Any = getattr(eqn.outvars[0].aval, "shape", ()) if eqn.outvars else ()
    active = [k for k, moves in enumerate(moving) if moves]

    def value(k: int) -> Any:
        if (get := known[k]) is None:
            raise UnknownError
        return get()

    if name in _ELEMENTWISE:
        return [[(k, [] if shapes[k] == out else [_spread(shapes[k], out)]) for k in active]]
    if name in _MOVES:  # Run it on position numbers, and see where they land.
        data = shapes[: _MOVES[name]]
        starts = np.cumsum([0, *map(math.prod, data)])
        numbers = [_numbered(shape) + int(at) for shape, at in zip(data, starts, strict=False)]
        results = _move(eqn, [*numbers, *map(value, range(len(data), len(shapes)))])
        return [[(k, [_landed(r, starts[k], starts[k + 1])]) for k in active] for r in results]
    if name == "reduce_sum":
        return [[(0, [_reduced(shapes[0], params["axes"])])]]
    if name == "cumsum":
        axis = params["axis"]
        return [[(0, [_reduced(out, [axis]), _spread((*out[:axis], 1, *out[axis + 1 :]), out)])]]
    if name in ("dot_general", "gaussx_dot"):
        stack = range(len(out) - 2)
        dims = params.get("dimension_numbers", (([len(out) - 1], [len(out) - 2]), (stack, stack)))
        return [[(k, _contracted(k, shapes[k], out, dims)) for k in active]]
    if name in ("scatter", "scatter-add", "scatter-sub"):
        return [[(k, [_scattered(params, shapes, value(1))] if k else []) for k in active]]
    if name == "conv_general_dilated" and active == [0] and math.prod(shapes[1]) <= 1024:
        return [[(0, [tap]) for tap in _taps(eqn, *shapes)]]
    if name == "bcoo_dot_general" and active == [2] and len(shapes[0]) == len(out) == 1:
        ((axis,), _), _ = params["dimension_numbers"]
        if shapes[1][-1] == 2 and len(shapes[2]) == 1:
            sources, targets = np.asarray(value(1))[:, [axis, 1 - axis]].T
            stored = (sources < shapes[2][0]) & (targets < out[0])
            return [[(2, [(targets[stored] % out[0], sources[stored] % shapes[2][0], out[0])])]]
    raise UnknownError


def _numbered(shape: tuple[int, ...]) -> np.ndarray:
    """Flat positions, counted from 1 so that 0 can mean none."""
    return np.arange(1, math.prod(shape) + 1, dtype=np.int32).reshape(shape)


def _landed(numbers: Any, start: int, stop: int) -> Flow:
    numbers = np.ravel(np.asarray(numbers))
    targets = np.flatnonzero((numbers > start) & (numbers <= stop))
    return targets, numbers[targets] - start - 1, len(numbers)


def _move(eqn: Any, args: list[Any]) -> list[Any]:
    name, params = eqn.primitive.name, eqn.params
    # JAX would compile each of these, and a Python loop over entries makes hundreds.
    if name == "slice":
        ends = params["start_indices"], params["limit_indices"]
        return [args[0][tuple(map(slice, *ends, params["strides"] or [1] * args[0].ndim))]]
    if name == "squeeze":
        return args
    if name == "pad" and all(min(c) >= 0 and c[2] == 0 for c in params["padding_config"]):
        widths = [c[:2] for c in params["padding_config"]]
        return [np.pad(args[0], widths, constant_values=args[1]) if widths else args[0]]
    results = eqn.primitive.bind(*args, **params | ({"fill_value": 0} if name == "gather" else {}))
    return results if eqn.primitive.multiple_results else [results]


def _spread(shape: tuple[int, ...], out: tuple[int, ...]) -> Flow:
    return _landed(np.broadcast_to(_numbered(shape), out), 0, math.prod(shape))


def _reduced(shape: tuple[int, ...], axes: Any) -> Flow:
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    sources, targets, _ = _spread(kept, shape)
    return targets, sources, math.prod(kept)


def _contracted(side: int, shape: tuple[int, ...], out: tuple[int, ...], dims: Any) -> list[Flow]:
    """Sum over the contracted axes, then repeat along the other side's free axes."""
    summed, batch = dims[0][side], dims[1][side]
    free = [axis for axis in range(len(shape)) if axis not in (*summed, *batch)]
    numbers = _numbered(tuple(1 if axis in summed else size for axis, size in enumerate(shape)))
    numbers = numbers.transpose([*batch, *free, *summed])
    own, others = [shape[axis] for axis in free], [1] * (len(out) - len(batch) - len(free))
    numbers = numbers.reshape(
        [*numbers.shape[: len(batch)], *(others + own if side else own + others)]
    )
    return [_reduced(shape, summed), _landed(np.broadcast_to(numbers, out), 0, numbers.size)]


def _scattered(params: Any, shapes: list[tuple[int, ...]], indices: Any) -> Flow:
    """The transpose of adding updates fetches the position that each one goes to."""

    def add(updates: Any) -> Any:
        zeros = np.zeros(shapes[0], np.int32)
        return lax.scatter_add(
            zeros, indices, updates, params["dimension_numbers"], mode=params["mode"]
        )

    (numbers,) = jax.linear_transpose(add, _numbered(shapes[2]))(_numbered(shapes[0]))
    sources, targets, _ = _landed(numbers, 0, math.prod(shapes[0]))
    return targets, sources, math.prod(shapes[0])


def _taps(eqn: Any, shape: tuple[int, ...], kernel: tuple[int, ...]) -> list[Flow]:
    """A convolution whose kernel has a single 1 only moves its input."""
    params = eqn.params | {"preferred_element_type": None}
    units = np.eye(math.prod(kernel), dtype=np.int32).reshape(-1, *kernel)
    moved = (eqn.primitive.bind(_numbered(shape), unit, **params) for unit in units)
    return [_landed(numbers, 0, math.prod(shape)) for numbers in moved]
