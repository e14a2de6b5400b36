"""Supernodes padded to a few shapes, and the index tables with which a device sweeps them.

Each shape is compiled once, as the body of a loop that serves every level of the tree. So
compile time depends on the number of shapes, and hardly on the size of the matrix.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from ..._operators.arguments import TooLargeError
from ..._operators.pattern import Indices, Pattern, ranges
from .tree import Supernodes, cost, find_fronts, find_supernodes, first_rounds

STORAGE_LIMIT = 10**9
"""The most numbers that a factor may store."""

_WORTH_COMPILING = 8e5, 0.02
"""Another shape must save this many nanoseconds, and this share of the time."""


class Shape(NamedTuple):
    """Panels of `width` columns and `width + height` rows, taken `batch` at each step.

    The panels lie end to end from `offset`, column by column. The update of a panel between its
    later rows j ≤ i belongs at `bases[j] + Plan.places[pointers[j] + i]`.
    """

    width: int
    height: int
    batch: int
    offset: int
    first_steps: Int[np.ndarray, " rounds+1"]
    fronts: Int[np.ndarray, "steps batch width+height"]
    """The original index of each row, and n for padding."""
    bases: Int[np.ndarray, "steps batch height"]
    pointers: Int[np.ndarray, "steps batch height"]


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """All that depends on a pattern alone. The panels of one round are independent."""

    pattern: Pattern
    size: int
    shapes: list[Shape]
    places: Indices
    entries: Indices
    """Where each entry of the pattern is stored. Mirror images share a place."""
    pivots: Indices
    """Where each entry of the diagonal is stored."""

    def __repr__(self) -> str:
        return f"Plan(stored={self.size})"


def _check_storage(count: int, size: int) -> None:
    if count > STORAGE_LIMIT:
        raise TooLargeError(
            f"The sparse Cholesky factor of this {size:,} × {size:,} pattern would store "
            f"{count:,} numbers ({count * 8 / 1e9:,.1f} GB in float64), above the limit of "
            f"{STORAGE_LIMIT:,}. Its graph has no small separators."
        )


def _choose_shapes(nodes: Supernodes) -> tuple[Indices, Indices]:
    """The width and the label of each supernode's shape, chosen so that padding wastes little.

    A supernode that is wider than its shape is cut into several panels.
    """
    sizes = np.stack([nodes.widths, nodes.heights], 1)
    bins, inverse, counts = np.unique(
        np.ceil(8 * np.log(sizes + 1)) @ [1000, 1], return_inverse=True, return_counts=True
    )
    largest = np.zeros((len(bins), 2), int)
    np.maximum.at(largest, inverse, sizes)
    K, R = largest.T[:, :, None]

    def ladder(top: int) -> Indices:
        return np.unique(np.ceil(top * 0.88 ** np.arange(8 * np.log(top + 1) + 1))).astype(int)

    k, r = (x.ravel() for x in np.meshgrid(ladder(K.max()), ladder(max(1, (K + R).max()))))
    costs = np.where(
        np.maximum(K - k, 0) + R <= r, counts[:, None] * -(-K // k) * cost(k, r), np.inf
    )

    def best_with(others: list[int]) -> tuple[int, float]:
        totals = np.minimum(costs, costs[:, others].min(1, initial=np.inf)[:, None]).sum(0)
        return int(totals.argmin()), totals.min()

    chosen, time = [], np.inf
    while True:
        trial, new = [*chosen, best_with(chosen)[0]], time
        for _ in range(3 * len(trial)):  # Choose each again, given the others.
            best, new = best_with(trial[1:])
            trial = [*trial[1:], best]
        if time - new < max(_WORTH_COMPILING[0], _WORTH_COMPILING[1] * new):
            break
        chosen, time = trial, new
    label = costs[:, chosen].argmin(1)[inverse]
    return k[chosen][label], label


def _batch(width: int, height: int, per_round: Indices, cpu: bool) -> int:
    """How many panels to take at once, trading steps against empty places in them."""
    # On a CPU a step should fit the cache. Small batches also keep LAPACK out of XLA's thread
    # pool, where two factorisations at once can deadlock older versions of JAX.
    most = (
        min(2**16 // (width + height) ** 2, 2 * 10**5 // width**3)
        if cpu
        else 2**26 // (width + height) ** 2
    )
    batches = np.unique(np.geomspace(1, max(1, min(most, per_round.max())), 40).astype(int))
    steps = (-(-per_round[:, None] // batches)).sum(0)
    return int(
        batches[np.argmin(steps * ((2.5e4 if cpu else 1e7) + batches * cost(width, height)))]
    )


@lru_cache(maxsize=16)
def analyse(pattern: Pattern, cpu: bool) -> Plan:
    """The plan for a symmetric pattern. Either kind of plan runs on any device."""
    n, nodes = pattern.shape[0], find_supernodes(pattern)
    K, R = nodes.widths, nodes.heights
    _check_storage(int((K * (K + R)).sum()), n)
    widest, label = _choose_shapes(nodes)
    counts = -(-K // widest)

    # From here on, arrays have one entry for each panel.
    node = np.repeat(np.arange(len(K)), counts)
    part = ranges(0 * counts, counts)
    skipped, label = part * widest[node], label[node]
    widths = np.minimum(widest[node], K[node] - skipped)
    heights = (K + R)[node] - skipped - widths
    rounds = first_rounds(nodes.parents, counts)[node] + part

    layouts, size = [], 0
    slots, offsets, padded = (np.zeros((len(node), *x), int) for x in ((), (), (2,)))
    for at in (np.flatnonzero(label == each) for each in np.unique(label)):
        at = at[np.argsort(rounds[at], kind="stable")]
        padded[at] = k, r = int(widths[at].max()), max(1, int(heights[at].max()))
        per_round = np.bincount(rounds[at], minlength=rounds.max() + 1)
        batch = _batch(k, r, per_round, cpu)
        first_steps = np.r_[0, np.cumsum(-(-per_round // batch))]
        slots[at] = ranges(first_steps[:-1] * batch, per_round)
        offsets[at] = size + slots[at] * k * (k + r)
        layouts.append((at, k, r, batch, size, first_steps))
        size += int(first_steps[-1]) * batch * k * (k + r)
    _check_storage(max(size, int(padded.sum(1).max()) ** 2), n)

    fronts = find_fronts(pattern, nodes)
    starts = fronts.row_starts[node] + skipped
    owner = np.repeat(np.arange(len(node)), widths)
    columns = offsets[owner] + ranges(0 * widths, widths) * padded.sum(1)[owner]

    def place(panel: Indices, row: Indices) -> Indices:
        at = fronts.find(node[panel], row) - starts[panel]
        return np.where(at < widths[panel], at, at + (padded[:, 0] - widths)[panel])

    # The later rows of a panel fall into a few runs, each the columns of one later panel. For
    # each run, `places` has where the rows from there on lie in that later panel.
    source, rank = np.repeat(np.arange(len(node)), heights), ranges(0 * heights, heights)
    later = fronts.columns[(starts + widths)[source] + rank]
    opens = (rank == 0) | (np.diff(owner[later], prepend=-1) != 0)
    lengths = (heights[source] - rank)[opens]
    places = place(
        np.repeat(owner[later][opens], lengths), later[ranges(np.flatnonzero(opens), lengths)]
    )
    slack = int(padded.sum(1).max())  # Padding reads, and adds zeros, a little past the ends.
    pointers = (slack + np.cumsum(lengths) - lengths - rank[opens])[np.cumsum(opens) - 1]

    shapes = []
    for at, k, r, batch, offset, first_steps in layouts:
        tables = np.zeros((first_steps[-1] * batch, k + 3 * r), np.int32)
        tables[:, : k + r] = n
        own = ranges((np.cumsum(widths) - widths)[at], widths[at])
        tables[slots[owner[own]], ranges(0 * at, widths[at])] = nodes.order[own]
        rest = ranges((np.cumsum(heights) - heights)[at], heights[at])
        for start, values in enumerate(
            (nodes.order[later[rest]], columns[later[rest]], pointers[rest])
        ):
            tables[slots[source[rest]], k + start * r + rank[rest]] = values
        tables = np.split(tables.reshape(-1, batch, k + 3 * r), [k + r, k + 2 * r], 2)
        shapes.append(Shape(k, r, batch, offset, first_steps, *tables))

    position = np.argsort(nodes.order)
    low, high = np.sort([position[pattern.rows], position[pattern.columns]], 0)
    entries = columns[low] + place(owner[low], high)
    pivots = (columns + ranges(0 * widths, widths))[position]
    return Plan(pattern, size + slack, shapes, np.pad(places, slack), entries, pivots)
