"""Triangular meshes, and the matrices of linear finite elements on them."""

from functools import cached_property
from typing import Any

import jax
import numpy as np
import scipy.sparse as sp
from jaxtyping import Float, Int

from ._host import Structure, concrete, node_numbers, remembered
from ._locate import Locator, Points, cross, sides

FLAT = 1e-6
"""A triangle is flat if its height is below this share of its length. A precision matrix has
the inverse square of that ratio in it, beside which the other entries would be rounded away."""


@jax.tree_util.register_static
class Mesh(Structure):
    """A triangulation in the plane. Close over it, or pass it through `jax.jit`.

    Args:
        points: The nodes, of shape (n, 2); or a `scipy.spatial.Delaunay`, with no `triangles`.
        triangles: Node numbers from 0, of shape (t, 3), in either orientation. The domain may
            have holes and need not be convex. Repeated triangles count once, and flat ones on
            the boundary are dropped. A flat one inside, or a node in no triangle, is an error.

    Attributes:
        points: The nodes, in the order given. Entry i of a field is its value at node i.
        triangles: The triangles that were kept, anticlockwise.

    It costs a sort of the edges. Matrices and the index for locating points are built on first
    use, and kept.

    Example:
        >>> from gaussx import gmrf
        >>> mesh = gmrf.Mesh([(0, 0), (3, 0), (0, 2), (3, 2)], [(0, 1, 2), (1, 2, 3)])
        >>> print(mesh, mesh.mass)
        Mesh(4 nodes, 2 triangles) [1. 2. 2. 1.]
    """

    def __init__(self, points: Any, triangles: Any = None):
        if triangles is None:
            if not hasattr(points, "simplices"):
                raise TypeError(
                    "A mesh is a Mesh, a scipy.spatial.Delaunay or a pair (points, triangles), "
                    f"got {type(points).__name__}. Delaunay(points) triangulates points."
                )
            points, triangles = points.points, points.simplices
        points, triangles = concrete(points, "points"), concrete(triangles, "triangles")
        if points.shape[1:] != (2,):
            raise ValueError(f"The mesh's `points` must have shape (n, 2), got {points.shape}.")
        if triangles.shape[1:] != (3,) or not len(triangles):
            raise ValueError(f"`triangles` must have shape (t, 3), t > 0, got {triangles.shape}.")
        self.points: Points = np.array(points, float, order="C")
        triangles = node_numbers(triangles, "triangles", len(points))
        self.triangles, dropped = _tidied(self.points, triangles)
        _check_used(self.points, self.triangles)
        self._slack = 2 * dropped + _rounding(points)
        super().__init__(self.points, self.triangles)

    def __repr__(self) -> str:
        return f"Mesh({self.size} nodes, {len(self.triangles)} triangles)"

    @property
    def size(self) -> int:
        """The number of nodes."""
        return len(self.points)

    @cached_property
    def mass(self) -> Float[np.ndarray, " n"]:
        """The lumped mass matrix C, as its diagonal ∫ψᵢ: a third of the area around each node."""
        areas, _ = elements(self.points[self.triangles])
        return np.bincount(self.triangles.ravel(), np.repeat(areas / 3, 3))

    @cached_property
    def stiffness(self) -> sp.csr_array:
        """The stiffness matrix G, with entries ∫∇ψᵢ·∇ψⱼ."""
        areas, gradients = elements(self.points[self.triangles])
        local = areas[:, None, None] * (gradients @ gradients.mT)
        rows, columns = np.repeat(self.triangles, 3), np.tile(self.triangles, 3).ravel()
        return sp.csr_array((local.ravel(), (rows, columns)), shape=(self.size, self.size))

    @cached_property
    def _locator(self) -> Locator:
        return Locator(self.points[self.triangles])

    def locate(self, points: Any) -> Int[np.ndarray, " m"]:
        """For points of shape (m, 2), the row of `triangles` that holds each, or −1 outside.

        The boundary is inside, to within rounding. A point costs O(log² n) on any mesh.

        Example:
            >>> from gaussx import gmrf
            >>> print(gmrf.Mesh([(0, 0), (1, 0), (0, 1)], [(0, 1, 2)]).locate([(0, 1), (1, 1)]))
            [ 0 -1]
        """
        points = as_points(points)
        slack = self._slack + _rounding(self.points, points.dtype)
        return self._locator.find(points.astype(float), slack)


def as_mesh(mesh: Any) -> Mesh:
    """`mesh`, or the `Mesh` that it describes."""
    if isinstance(mesh, Mesh):
        return mesh
    pair = isinstance(mesh, tuple | list) and len(mesh) == 2
    return remembered(Mesh(*mesh) if pair else Mesh(mesh))


def as_points(points: Any) -> Points:
    """An (m, 2) array, in its own dtype. One point may come by itself."""
    points = concrete(points, "points")
    if points.shape not in ((0,), (2,)) and points.shape[1:] != (2,):
        raise ValueError(f"`points` must have shape (m, 2), got {points.shape}.")
    return points.reshape(-1, 2)


def elements(
    corners: Float[np.ndarray, "t 3 2"],
) -> tuple[Float[np.ndarray, " t"], Float[np.ndarray, "t 3 2"]]:
    """The areas of anticlockwise triangles, and the gradient of each corner's basis function."""
    along = sides(corners)
    doubled = cross(along[:, 0], along[:, 1])
    return doubled / 2, along[:, [1, 2, 0], ::-1] * [-1, 1] / doubled[:, None, None]


def _rounding(points: np.ndarray, dtype: Any = None) -> float:
    """How far rounding may have moved coordinates as large as these."""
    single = (points.dtype if dtype is None else dtype) == np.float32
    return float(abs(points).max()) * (2e-7 if single else 1e-13)


def _tidied(points: Points, triangles: np.ndarray) -> tuple[Int[np.ndarray, "t 3"], float]:
    """The distinct triangles that have an area, anticlockwise, and the greatest height dropped."""
    ordered = np.sort(triangles, axis=1)
    order = np.lexsort(ordered.T)
    fresh = np.diff(ordered[order], axis=0, prepend=-1).any(1)
    rows = np.sort(order[fresh & np.diff(ordered[order], axis=1).all(1)])
    triangles = triangles[rows]

    along = sides(points[triangles])
    doubled = cross(along[:, 0], along[:, 1])
    triangles = np.where(doubled[:, None] < 0, triangles[:, ::-1], triangles)
    lengths = np.linalg.norm(sides(points[triangles]), axis=2)
    longest = lengths.max(1)
    flat = abs(doubled) <= FLAT * longest**2

    def name(i: Any) -> str:
        return f"{rows[i]} (nodes {ordered[rows[i]].tolist()})"

    # Anticlockwise neighbours run along their common edge in opposite directions.
    heads = triangles[:, [1, 2, 0]]
    forward, backward = triangles * len(points) + heads, heads * len(points) + triangles
    edges = np.sort(forward[~flat], axis=None)
    if len(twice := edges[1:][edges[1:] == edges[:-1]]):
        first, second = np.flatnonzero((forward == twice[0]).any(1) & ~flat)[:2]
        raise ValueError(f"Triangles {name(first)} and {name(second)} of the mesh overlap.")
    bases = np.flatnonzero(flat), lengths[flat].argmax(1)
    if flat.any() and (inner := np.isin([forward[bases], backward[bases]], edges).any(0)).any():
        raise ValueError(
            f"Triangle {name(bases[0][inner][0])} is flat, and dropping it would cut a slit in "
            "the mesh. Merge nodes that nearly coincide, or move the node off the edge."
        )
    heights = abs(doubled[flat]) / np.maximum(longest[flat], np.finfo(float).tiny)
    return triangles[~flat], float(heights.max(initial=0))


def _check_used(points: Points, triangles: np.ndarray) -> None:
    """Refuse a node with no area around it, where the field would have no distribution."""
    unused = np.flatnonzero(np.bincount(triangles.ravel(), minlength=len(points)) == 0)
    if len(unused):
        node = unused[0]
        twins = np.setdiff1d(np.flatnonzero((points == points[node]).all(1)), node)
        raise ValueError(
            f"Node {node} of the mesh, at {points[node].tolist()}, is in no triangle that has an "
            f"area ({len(unused):,} such in all). "
            + (
                f"It repeats node {twins[0]}: triangulate np.unique(points, axis=0)."
                if len(twins)
                else "Remove it. Delaunay leaves out points that are very close together for "
                "their distance from the origin: centring the coordinates may keep them."
            )
        )
