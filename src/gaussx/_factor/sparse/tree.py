"""The order of elimination, and the tree of dense blocks (supernodes) that it gives."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ..._operators.pattern import Indices, Pattern, ranges

Csr = Any
Coo = Any
"""SciPy's sparse arrays. It and METIS load on first use, which keeps `import gaussx` quick."""
Sizes = Int[np.ndarray, "..."] | int


_SHORT = 8
"""Columns at the bottom of the tree that reach no more rows than this stay single. They need
no library call, which at that size costs more than the arithmetic."""


def _blocked_cost(width: Any, height: Any) -> Any:
    """The terms are library calls, moving the panel, scattering its update, and arithmetic."""
    front = width + height
    return 500 + 160 * width + 4 * width * front + 1.4 * height**2 + 0.045 * width * front**2


def cost(width: Sizes, height: Sizes) -> Float[np.ndarray, "..."]:
    """About the nanoseconds to eliminate `width` columns that reach `height` later rows."""
    return np.where(width == 1, 20 + 4 * height + 1.4 * height**2, _blocked_cost(width, height))


class Supernodes(NamedTuple):
    """Runs of columns, children before parents. Columns are numbered in elimination order."""

    order: Indices
    """The original index of each column."""
    widths: Indices
    heights: Indices
    """How many later rows each one reaches."""
    parents: Indices
    """The first supernode that each one reaches, or the number of supernodes for a root."""


def _csr(entries: Any, shape: tuple[int, int]) -> Csr:
    from scipy.sparse import csr_array

    return csr_array(entries, shape)


def _dissect(graph: Csr) -> Indices:
    """A fill-reducing order. Dense rows go last, since they would spoil every separator."""
    import pymetis

    dense = np.diff(graph.indptr) > 10 * (len(graph.indptr) - 1) ** 0.5
    order = np.flatnonzero(~dense)
    if (rest := graph[order][:, order] if dense.any() else graph).nnz:
        # Trying more separators, and less even ones, saves a tenth of the work on meshes.
        options = pymetis.Options(nseps=3, ufactor=500)
        adjacency = pymetis.CSRAdjacency(rest.indptr.ravel(), rest.indices.ravel())
        order = order[pymetis.nested_dissection(adjacency, options=options)[0]]
    return np.r_[order, np.flatnonzero(dense)]


def _elimination_tree(lower: Coo, n: int) -> tuple[Indices, Indices, Indices]:
    """Each column's parent (n for a root), subtree size, and place in a postorder."""
    parent, top, size = [n] * n, list(range(n)), [1] * n
    for i, j in zip(lower.row.tolist(), lower.col.tolist(), strict=True):
        while (above := top[j]) != i:
            top[j] = i
            if above == j:
                parent[j], size[i] = i, size[i] + size[j]
                break
            j = above
    place, free = [0] * n, [0] * n + [n - 1]
    for j in reversed(range(n)):
        place[j], free[j] = free[parent[j]], free[parent[j]] - 1
        free[parent[j]] -= size[j]
    return np.array(parent), np.array(size), np.array(place)


def _subtree_sums(x: Indices, size: Indices) -> Indices:
    """In postorder, a subtree is the run of that size which ends at its root."""
    totals = np.r_[0, np.cumsum(x)]
    return totals[1:] - totals[np.arange(1, len(x) + 1) - size]


def _column_heights(lower: Coo, parent: Indices, size: Indices) -> Indices:
    """The entries below the diagonal in each column of the factor, without finding them.

    Row i of the factor is the union of the tree's paths from that row's entries up to i. In
    postorder, each path joins the one before it at their lowest common ancestor. So mark +1
    where a path starts and −1 where it joins or ends, and sum the marks over each subtree.
    """
    n, rows, columns = len(parent), lower.row, lower.col
    following = np.where(np.diff(rows, append=n) == 0, np.roll(columns, -1), rows)
    jumps = [np.append(parent, n).astype(np.int32)]
    while (jumps[-1] < n).any():
        jumps.append(jumps[-1][jumps[-1]])
    below = columns
    for jump in reversed(jumps):
        below = np.where((higher := jump[below]) < following, higher, below)
    marks = np.bincount(columns, minlength=n) - np.bincount(parent[below], minlength=n)
    return _subtree_sums(marks, size)


def _merge(parent: Indices, size: Indices, heights: Indices) -> Indices:
    """The last column of each column's supernode. Zeros are stored wherever that saves time."""
    n = len(parent)
    children = np.flatnonzero((parent < n) & (_subtree_sums(heights > _SHORT, size) > 0))
    zeros = heights[parent[children]] + 1 - heights[children]
    up, height, top, width = parent.tolist(), heights.tolist(), list(range(n)), [1] * n
    # Chains that add no zeros come first, so that a wide parent is known to be wide.
    priority = np.where(zeros == 0, 0, heights[parent[children]] + 1)
    for j in children[np.argsort(priority, kind="stable")].tolist():
        p = up[j]
        while top[p] != p:
            top[p], p = top[top[p]], top[p]
        joined = width[j] + width[p]
        apart = _blocked_cost(width[j], height[j]) + _blocked_cost(width[p], height[p])
        if _blocked_cost(joined, height[p]) < apart:
            top[j], width[p] = p, joined
    last = np.array(top)
    while (last[last] != last).any():
        last = last[last]
    return last


def _lower(pattern: Pattern, order: Indices) -> Coo:
    """The entries below the diagonal in that order, sorted by row and column."""
    place = np.argsort(order)
    rows, columns = place[pattern.rows], place[pattern.columns]
    keep = rows > columns
    return _csr((keep[keep], (rows[keep], columns[keep])), pattern.shape).tocoo()


def find_supernodes(pattern: Pattern) -> Supernodes:
    """The supernodes of a symmetric pattern, in time about linear in its entries."""
    n, off = pattern.shape[0], pattern.rows != pattern.columns
    order = _dissect(_csr((off[off], (pattern.rows[off], pattern.columns[off])), (n, n)))
    parent, size, place = _elimination_tree(_lower(pattern, order), n)
    post = np.argsort(place)
    order, parent, size = order[post], np.append(place, n)[parent[post]], size[post]
    heights = _column_heights(_lower(pattern, order), parent, size)
    tops, owner, widths = np.unique(
        _merge(parent, size, heights), return_inverse=True, return_counts=True
    )
    parents = np.append(owner, len(tops))[parent[tops]]
    return Supernodes(order[np.argsort(owner, kind="stable")], widths, heights[tops], parents)


def first_rounds(parents: Indices, durations: Indices) -> Indices:
    """The first round in which each supernode can start, if its children take that many."""
    start = [0] * (len(parents) + 1)
    for s, (parent, duration) in enumerate(zip(parents.tolist(), durations.tolist(), strict=True)):
        start[parent] = max(start[parent], start[s] + duration)
    return np.array(start[:-1])


def find_fronts(pattern: Pattern, nodes: Supernodes) -> Pattern:
    """One row for each supernode: its own columns, then the later rows that it reaches."""
    n, count = pattern.shape[0], len(nodes.widths)
    owner, ends = np.repeat(np.arange(count), nodes.widths), np.cumsum(nodes.widths)
    lower = _lower(pattern, nodes.order)
    own = _csr((lower.data, (owner[lower.col], lower.row)), (count, n))
    starts = np.r_[0, np.cumsum(nodes.widths + nodes.heights)]
    fronts = np.empty(starts[-1], np.int32)
    fronts[ranges(starts[:-1], nodes.widths)] = np.arange(n)
    below = starts[:-1] + nodes.widths
    levels = np.append(first_rounds(nodes.parents, np.ones(count, int)), -1)
    for level in range(levels.max() + 1):
        at, children = (
            np.flatnonzero(levels == level),
            np.flatnonzero(levels[nodes.parents] == level),
        )
        direct, heights = own[at].tocoo(), nodes.heights[children]
        node = np.r_[at[direct.row], np.repeat(nodes.parents[children], heights)]
        row = np.r_[direct.col, fronts[ranges(below[children], heights)]]
        keys = np.sort((node * n + row)[row >= ends[node]])
        fronts[ranges(below[at], nodes.heights[at])] = keys[np.diff(keys, prepend=-1) > 0] % n
    return Pattern(np.repeat(np.arange(count), np.diff(starts)), fronts, (count, n))
