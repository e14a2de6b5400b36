"""Undirected graphs, from the forms in which users have them."""

from functools import cached_property
from typing import Any

import jax
import numpy as np
import scipy.sparse as sp
from jaxtyping import Float, Int
from scipy.sparse.csgraph import connected_components

from .._linalg import diag_inv, factorize, solve
from .._operators.sparse import Sparse, from_library
from ._host import Structure, concrete, count, node_numbers, remembered

Edges = tuple[Int[np.ndarray, "m 2"], Float[np.ndarray, " m"], int]

SMALL = 2000
"""Up to this many nodes, a dense inverse takes less time than compiling a sparse one."""


@jax.tree_util.register_static
class Graph(Structure):
    """An undirected graph with positive weights. Close over it, or pass it through `jax.jit`.

    Args:
        graph: An (n, n) adjacency matrix of weights, sparse or dense, or an (m, 2) list of edges
            between nodes numbered from 0. An edge may come in one direction or both, and a list
            may repeat it: it counts once. Self-loops and zero weights are not edges.
        size: The number of nodes of an edge list. By default the last node is the largest listed.
        weights: One weight for each row of an edge list. By default they are 1.

    Attributes:
        adjacency: The symmetric SciPy matrix W.
        components: For each node, the number of its connected component.

    It costs one sort of the edges.

    Example:
        >>> from gaussx import gmrf
        >>> graph = gmrf.Graph([(0, 1), (1, 2), (2, 1)], size=4)
        >>> print(graph.components, graph.degrees)
        [0 0 0 1] [1. 2. 1. 0.]
    """

    def __init__(self, graph: Any, *, size: int | None = None, weights: Any = None):
        W = self.adjacency = _undirected(*_edges(graph, size, weights))
        self.components: Int[np.ndarray, " n"] = connected_components(W, directed=False)[1]
        super().__init__(W.indptr, W.indices, W.data)

    def __repr__(self) -> str:
        return f"Graph({self.size} nodes, {self.adjacency.nnz // 2} edges)"

    @property
    def size(self) -> int:
        """The number of nodes."""
        return len(self.components)

    @cached_property
    def degrees(self) -> Float[np.ndarray, " n"]:
        """The total weight at each node. An island has none."""
        return self.adjacency.sum(1)

    @cached_property
    def laplacian(self) -> sp.csr_array:
        """D − W, where D holds the degrees."""
        return sp.csr_array(sp.diags_array(self.degrees) - self.adjacency)

    @cached_property
    def scaling(self) -> Float[np.ndarray, " n"]:
        """For each node, the geometric mean of diag((D − W)⁺) over its component; 1 on an island.

        It costs one sparse factorisation and selected inversion, the first time it is read.
        """
        labels, sizes = self.components, np.bincount(self.components)
        # Tie one node of each component to zero, for a covariance S. Centring S in each
        # component then gives the pseudo-inverse, whatever the strength of the ties.
        ties, first = np.zeros(self.size), np.unique(labels, return_index=True)[1]
        ties[first] = np.where(sizes > 1, self.degrees[first], 1)
        diagonal, sums = _inverse_diagonal_and_sums(self.laplacian + sp.diags_array(ties))
        means = sums / sizes[labels]
        variances = diagonal - 2 * means + (np.bincount(labels, means) / sizes)[labels]
        logs = np.log(np.where(self.degrees > 0, variances, 1))
        return np.exp(np.bincount(labels, logs) / sizes)[labels]


def as_graph(graph: Any) -> Graph:
    """`graph`, or the `Graph` that it describes."""
    return graph if isinstance(graph, Graph) else remembered(Graph(graph))


def _inverse_diagonal_and_sums(matrix: Any) -> tuple[np.ndarray, np.ndarray]:
    """The diagonal and the row sums of the inverse of a positive definite SciPy matrix."""
    size = matrix.shape[0]
    if size <= SMALL:
        inverse = np.linalg.inv(matrix.toarray())
        return inverse.diagonal(), inverse.sum(1)
    entries = matrix.tocoo()

    def both(values: Any, ones: Any) -> Any:
        F = factorize(Sparse(entries.coords, values, shape=matrix.shape))
        return diag_inv(F), solve(F, ones)

    # A function that is compiled ahead of time runs at once, even inside a caller's trace.
    with jax.enable_x64(True):
        arguments = entries.data, np.ones(size)
        diagonal, sums = jax.jit(both).lower(*arguments).compile()(*arguments)
        return np.asarray(diagonal), np.asarray(sums)


def _edges(graph: Any, size: int | None, weights: Any) -> Edges:
    """The directed edges, their weights and the number of nodes."""
    listed = size is not None or weights is not None
    if not sp.issparse(graph) and isinstance(op := from_library(graph) or graph, Sparse):
        coordinates = op.pattern.rows, op.pattern.columns
        graph = sp.coo_array((concrete(op.values, "graph"), coordinates), shape=op.shape)
    if not sp.issparse(graph):
        table, graph = graph, concrete(graph, "graph")
        graph = graph.reshape(0, 2) if graph.shape == (0,) else graph
        if graph.shape[1:] == (2,) and (listed or _lists_edges(graph)):
            return _from_list(graph, size, weights)
        _check_labels(table)
    if graph.ndim != 2 or graph.shape[0] != graph.shape[1] or graph.shape[0] == 0:
        raise ValueError(
            "`graph` must be an (n, n) adjacency matrix or an (m, 2) list of edges, got shape "
            f"{graph.shape}. Give each edge a row, and its weight by Graph(edges, weights=...)."
        )
    if weights is not None or size not in (None, graph.shape[0]):
        raise ValueError(
            "`size` and `weights` go with an (m, 2) list of edges, but `graph` is an adjacency "
            f"matrix of shape {graph.shape}."
        )
    entries = sp.coo_array(graph, copy=True)
    entries.sum_duplicates()
    return np.column_stack(entries.coords), entries.data.astype(float), graph.shape[0]


def _lists_edges(pairs: np.ndarray) -> bool:
    """Whether two columns are edges. They might be the adjacency matrix of two nodes."""
    if len(pairs) != 2:
        return True
    if pairs.dtype == bool or (pairs % 1).any() or pairs.tolist() == [[0, 0], [0, 0]]:
        return False
    if (pairs[0] == pairs[1, ::-1]).all() and pairs[0].tolist() != [0, 1]:
        raise ValueError(
            f"`graph` = {pairs.tolist()} could be two edges or an adjacency matrix. "
            "Pass Graph(edges, size=n) or a SciPy sparse matrix."
        )
    return True


def _check_labels(table: Any) -> None:
    """Refuse a data frame whose row i and column i are different nodes, as `crosstab` can give."""
    if hasattr(table, "columns") and table.shape[0] == table.shape[1]:
        rows, columns = list(table.index), list(table.columns)
        if rows != columns and set(rows) & set(columns):
            raise ValueError(
                "The rows and columns of `graph` must have the same labels in the same order. "
                "Reindex it, or pass graph.to_numpy() to ignore the labels."
            )


def _from_list(pairs: np.ndarray, size: int | None, weights: Any) -> Edges:
    size = None if size is None else count(size, "size", 1)
    pairs = node_numbers(pairs, "graph", size)
    if size is None:
        if not (pairs == 0).any():
            raise ValueError(
                "No edge of `graph` has node 0. Nodes are numbered from 0: if yours count from 1, "
                "subtract 1. If node 0 is an island, pass Graph(edges, size=n)."
            )
        size = int(pairs.max()) + 1
    weights = np.ones(len(pairs)) if weights is None else concrete(weights, "weights")
    if weights.shape != (len(pairs),):
        raise ValueError(f"`weights` must have shape ({len(pairs)},), got {weights.shape}.")
    return pairs, weights.astype(float), size


def _undirected(pairs: np.ndarray, weights: np.ndarray, size: int) -> sp.csr_array:
    """The symmetric matrix that has each edge once in each triangle."""
    kept = (pairs[:, 0] != pairs[:, 1]) & (weights != 0)
    pairs, weights = np.sort(pairs[kept], axis=1).astype(np.int64), weights[kept]
    if (bad := ~np.isfinite(weights) | (weights < 0)).any():
        raise ValueError(
            f"The weights of `graph` must be positive and finite, but edge "
            f"{pairs[bad][0].tolist()} has {weights[bad][0]}."
        )
    keys = pairs[:, 0] * size + pairs[:, 1]
    _, first, edge = np.unique(keys, return_index=True, return_inverse=True)
    if (bad := ~np.isclose(weights, weights[first][edge], rtol=1e-6, atol=0)).any():
        raise ValueError(
            f"Edge {pairs[bad][0].tolist()} of `graph` has two weights, "
            f"{weights[first][edge][bad][0]} and {weights[bad][0]}. The graph is undirected, so "
            "its weights must be symmetric; a row-standardised matrix is not."
        )
    upper = sp.csr_array((weights[first], tuple(pairs[first].T)), shape=(size, size))
    return sp.csr_array(upper + upper.T)
