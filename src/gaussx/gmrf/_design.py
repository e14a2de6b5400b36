"""Sparse matrices that read a finite-element field, or its derivatives, at given points."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jaxtyping import Bool, Float, Int

from .._operators.arguments import DENSE_LIMIT
from .._operators.sparse import Sparse
from ._mesh import Mesh, as_mesh, as_points, elements

DERIVATIVES = (None, "x", "y", "xx", "xy", "yx", "yy")
RINGS = 4
"""How many edges away a node may look for enough neighbours to fit a quadratic."""


def design_matrix(mesh: Any, points: Any, derivative: str | None = None) -> Sparse:
    """The (m, n) matrix A for which Au is a field, or a derivative of it, at m points.

    The field has the values u at the n nodes, and is linear on each triangle.

    Args:
        mesh: A `Mesh`, a `scipy.spatial.Delaunay`, or a pair (points, triangles).
        points: Concrete coordinates of shape (m, 2). One outside the mesh is an error.
        derivative: None for values. "x" or "y" for the slope on the triangle that holds the
            point; on an edge, that is either triangle. "xx", "xy" or "yy" for a recovered second
            derivative: that of a quadratic fitted around each node, interpolated linearly. It is
            exact for quadratic fields, also at the boundary.

    A row has 3 entries, or about 15 for a second derivative, and costs O(log² n) on the host.
    The matrix is float32 if `points` is.

    Example:
        >>> from gaussx import gmrf
        >>> mesh = gmrf.Mesh([(0, 0), (2, 0), (0, 2)], [(0, 1, 2)])
        >>> print(gmrf.design_matrix(mesh, [(0.5, 1.0)]).as_matrix())
        [[0.25 0.25 0.5 ]]
        >>> print(gmrf.design_matrix(mesh, [(0.5, 1.0)], "x") @ jnp.array([1.0, 7.0, 1.0]))
        [3.]
    """
    if derivative not in DERIVATIVES:
        raise ValueError(f"`derivative` must be one of {DERIVATIVES}, got {derivative!r}.")
    mesh, points = as_mesh(mesh), as_points(points)
    found = mesh.locate(points)
    if len(outside := np.flatnonzero(found < 0)):
        raise ValueError(
            f"Point {outside[0]} of `points`, {points[outside[0]].tolist()}, is outside the mesh "
            f"({len(outside):,} of {len(points):,} are). Mesh.locate gives −1 for each of them."
        )
    nodes, axes = mesh.triangles[found], ["xy".index(axis) for axis in derivative or ""]
    corners = mesh.points[nodes]
    _, gradients = elements(corners)
    if len(axes) == 1:
        weights = gradients[..., axes[0]]
    else:
        # Each basis function vanishes at the next corner. Only rounding takes it below zero.
        weights = (gradients * (points[:, None] - corners[:, [1, 2, 0]])).sum(2).clip(0)
        weights /= weights.sum(1, keepdims=True)
    rows, shape = np.repeat(np.arange(len(points)), 3), (len(points), mesh.size)
    A = sp.coo_array((weights.ravel(), (rows, nodes.ravel())), shape=shape)
    if len(axes) == 2:
        A = sp.coo_array(A @ _recovery(mesh, np.unique(nodes), axes))
    values = jnp.asarray(A.data, np.float32 if points.dtype == np.float32 else float)
    return Sparse(A.coords, values, shape=shape)


def _recovery(mesh: Mesh, nodes: Int[np.ndarray, " k"], axes: list[int]) -> sp.csr_array:
    """The (n, n) map from a field to its second derivative along `axes`, filled at `nodes`.

    Averaging the slopes twice would be simpler, but does not converge on an irregular mesh.
    """
    G = mesh.stiffness
    neighbours = sp.csr_array((np.ones(G.nnz, bool), G.indices, G.indptr), shape=G.shape)
    result, patches = sp.csr_array(G.shape), neighbours[nodes]
    for ring in range(1, RINGS + 1):
        if not len(nodes):
            break
        # A small patch must determine the quadratic well. A large one has only to determine it.
        weights, good = _fit(mesh.points, nodes, patches, axes, tolerance=0.01**ring)
        sizes = np.diff(patches.indptr)
        rows, kept = np.repeat(nodes, sizes), np.repeat(good, sizes)
        result += sp.csr_array((weights[kept], (rows[kept], patches.indices[kept])), G.shape)
        nodes, patches = nodes[~good], patches[~good]
        if (patches @ np.diff(G.indptr)).sum() > DENSE_LIMIT**2 // 4:
            break  # Around a node with thousands of neighbours, the next ring would be dense.
        patches = patches @ neighbours
    if len(nodes):
        raise ValueError(
            f"The nodes near node {nodes[0]} of the mesh, at {mesh.points[nodes[0]].tolist()}, do "
            "not determine a quadratic, so no second derivative can be recovered. The mesh is too "
            "coarse or too uneven there."
        )
    return result


def _fit(
    points: Float[np.ndarray, "n 2"],
    nodes: Int[np.ndarray, " k"],
    patches: Any,
    axes: list[int],
    tolerance: float,
) -> tuple[Float[np.ndarray, " entries"], Bool[np.ndarray, " k"]]:
    """Least squares for uⱼ − uᵢ = gᵀd + ½ dᵀHd over the patch of each node i, with d = xⱼ − xᵢ.

    Returns the weight of each uⱼ in H[axes], and which fits are well conditioned.
    """
    starts, patch = patches.indptr[:-1], np.repeat(np.arange(len(nodes)), np.diff(patches.indptr))

    def gram(columns: np.ndarray) -> np.ndarray:
        products = [np.add.reduceat(columns * c[:, None], starts) for c in columns.T]
        return np.stack(products, 1) / np.diff(patches.indptr)[:, None, None]

    # In coordinates that make a patch round, conditioning depends on neither units nor stretch.
    offsets = points[patches.indices] - points[nodes][patch]
    whiten = np.linalg.inv(np.linalg.cholesky(gram(offsets)))
    s, t = np.einsum("eij,ej->ie", whiten[patch], offsets)
    features = np.column_stack([s * s / 2, s * t, t * t / 2, s, t])
    normal = gram(features)
    eigenvalues = np.linalg.eigvalsh(normal)
    good = eigenvalues[:, 0] > tolerance * eigenvalues[:, -1]
    normal[~good] = np.eye(5)

    (a, b), (c, d) = (whiten[:, :, axis].T for axis in axes)
    wanted = np.column_stack([a * c, a * d + b * c, b * d, np.zeros((len(nodes), 2))])
    dual = np.linalg.solve(normal, wanted[..., None])[..., 0] / np.diff(patches.indptr)[:, None]
    weights = (features * dual[patch]).sum(1)
    weights[patches.indices == nodes[patch]] = -np.add.reduceat(weights, starts)
    return weights, good
