"""Which triangle holds each point, in O(log² n) steps on any triangulation.

Walking from triangle to triangle needs a convex Delaunay mesh, and buckets or bounding boxes
are slow where triangles are graded or long. This is a segment tree. The nodes' x-coordinates
cut the plane into slabs, which merge in pairs from level to level. Each edge that has a triangle
above it is filed under the few widest slabs that it crosses. Edges do not meet inside a slab, so
they are ordered from bottom to top there, and bisection finds the one under a point.
"""

import numpy as np
from jaxtyping import Float, Int

Points = Float[np.ndarray, "m 2"]


def cross(a: Float[np.ndarray, "... 2"], b: Float[np.ndarray, "... 2"]) -> Float[np.ndarray, "..."]:
    """The signed area of the parallelogram on a and b."""
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def sides(corners: Float[np.ndarray, "t 3 2"]) -> Float[np.ndarray, "t 3 2"]:
    """The vector from each corner to the next."""
    return corners[:, [1, 2, 0]] - corners


class Locator:
    """An index of anticlockwise triangles that do not overlap."""

    def __init__(self, corners: Float[np.ndarray, "t 3 2"]):
        self.corners = corners
        self.owners, side = np.nonzero(sides(corners)[..., 0] > 0)
        left, right = corners[self.owners, side], corners[self.owners, (side + 1) % 3]
        slopes = (right - left)[:, 1] / (right - left)[:, 0]
        self.lines = np.column_stack([left, slopes])
        self.cuts = np.unique(corners[..., 0])

        self.levels: list[tuple[np.ndarray, np.ndarray]] = []
        edges = np.arange(len(left))
        start, stop = (np.searchsorted(self.cuts, end[:, 0]) for end in (left, right))
        while len(edges):
            # A slab at either end of an edge's span is filed now if its twin is not in the span.
            level, first, last = len(self.levels), start % 2 == 1, stop % 2 == 1
            filed = np.concatenate([edges[first], edges[last]])
            slabs = np.concatenate([start[first], stop[last] - 1])
            ends = (self._height(filed, self.cuts[(slabs + i) << level]) for i in (0, 1))
            counts = np.bincount(slabs, minlength=(len(self.cuts) >> level) + 1)
            order = np.lexsort((np.add(*ends), slabs))
            self.levels.append((filed[order].astype(np.int32), np.r_[0, counts.cumsum()]))
            start, stop = (start + 1) // 2, stop // 2
            edges, start, stop = (x[start < stop] for x in (edges, start, stop))

    def find(self, points: Points, slack: float) -> Int[np.ndarray, " m"]:
        """For each point a triangle that holds it, or else one within `slack` of it, or −1."""
        found, depths = np.full(len(points), -1), np.full(len(points), -slack)
        todo = np.argsort(points[:, 0])  # Neighbours then read the same part of the index.
        # A point on the boundary may be just under its triangle, or in the slab beside it.
        for shift, above in [(0, 0), (0, 1), (-slack, 0), (slack, 0), (-slack, 1), (slack, 1)]:
            for level in reversed(range(len(self.levels))):
                some, triangles = self._candidates(level, points[todo] + [shift, 0], above)
                some = todo[some]
                depth = self._depth(triangles, points[some])
                better = depth >= depths[some]
                found[some[better]], depths[some[better]] = triangles[better], depth[better]
                todo = todo[depths[todo] < 0]
        return found

    def _height(self, edges: Int[np.ndarray, " m"], x: Float[np.ndarray, " m"]) -> np.ndarray:
        x0, y0, slope = self.lines.take(edges, axis=0).T
        return y0 + slope * (x - x0)

    def _candidates(self, level: int, points: Points, above: int) -> tuple[np.ndarray, np.ndarray]:
        """The points that have an edge under (or over) them at this level, and its triangle."""
        edges, offsets = self.levels[level]
        x, y = points.T
        slabs = np.searchsorted(self.cuts[1:-1], x, "right") >> level
        start, stop = offsets[slabs], offsets[slabs + 1]
        low, high = start.copy(), stop.copy()
        while len(active := np.flatnonzero(low < high)):
            middle = (low[active] + high[active]) // 2
            under = self._height(edges[middle], x[active]) <= y[active]
            low[active[under]], high[active[~under]] = middle[under] + 1, middle[~under]
        position = low - 1 + above
        some = np.flatnonzero((start <= position) & (position < stop))
        return some, self.owners[edges[position[some]]]

    def _depth(self, triangles: Int[np.ndarray, " m"], points: Points) -> Float[np.ndarray, " m"]:
        """Zero inside each triangle, and minus the distance to it outside."""
        corners = self.corners[triangles]
        along, offsets = sides(corners), points[:, None] - corners
        depth, outside = np.zeros(len(points)), (cross(along, offsets) < 0).any(1)
        along, offsets = (v[outside].view(complex)[..., 0] for v in (along, offsets))
        nearest = along * (offsets / along).real.clip(0, 1)
        depth[outside] = -abs(offsets - nearest).min(1)
        return depth
