"""The Matérn field as the finite-element solution of a stochastic PDE."""

import math
from functools import lru_cache
from typing import Any

import scipy.sparse as sp

from .._gaussian.distribution import MultivariateNormal
from .._operators.arguments import ArrayLike
from ._host import count
from ._mesh import Mesh, as_mesh
from ._precision import Terms, hyperparameters


def matern(
    mesh: Any, *, range: ArrayLike, sd: ArrayLike = 1.0, alpha: int = 2
) -> MultivariateNormal:
    """The Matérn field of smoothness ν = alpha − 1, at the n nodes of a mesh.

    It solves (κ² − Δ)^(alpha/2) τx = white noise by linear finite elements, with lumped mass C
    and stiffness G. The precision is τ² C (κ² + C⁻¹G)^alpha, with κ = √(8ν)/range and
    τ⁻² = 4πν κ^2ν sd². As the mesh is refined, the covariance at distance d tends to
    sd² 2^(1−ν) (κd)^ν K_ν(κd) / Γ(ν). The boundary reflects, which doubles the variance along it,
    so extend the mesh by one range beyond the region of interest.

    Args:
        mesh: A `Mesh`, a `scipy.spatial.Delaunay`, or a pair (points, triangles).
        range: The distance at which the correlation falls to about 0.14, in the mesh's units.
        sd: The marginal standard deviation, away from the boundary.
        alpha: An integer, at least 2.

    Each method costs a sparse factorisation, O(n^1.5). With edges of length h, the condition
    number is about (range/h)^(2·alpha).

    Example:
        >>> import numpy as np
        >>> from scipy.spatial import Delaunay
        >>> from gaussx import gmrf
        >>> mesh = Delaunay(np.mgrid[:25, :25].reshape(2, -1).T)
        >>> variance = gmrf.matern(mesh, range=8, sd=3).variance
        >>> print(f"{variance[312] ** 0.5:.1f}")  # At the centre.
        3.1
    """
    mesh, alpha = as_mesh(mesh), count(alpha, "alpha", 2)
    reach, sd = hyperparameters(range=range, sd=sd)
    (terms, unit), nu = _terms(mesh, alpha), alpha - 1
    kappa2 = 8 * nu * (unit / reach) ** 2
    scale = 1 / (4 * math.pi * nu * sd**2)
    powers = enumerate(terms.values)
    return terms.normal([scale * math.comb(alpha, j) * kappa2 ** (1 - j) for j, _ in powers])


@lru_cache(maxsize=4)
def _terms(mesh: Mesh, alpha: int) -> tuple[Terms, float]:
    """C(C⁻¹G)ʲ for j = 0 … alpha, in a unit of length that keeps the powers from overflowing."""
    area = float(mesh.mass.mean())
    step = sp.diags_array(area / mesh.mass) @ mesh.stiffness
    powers = [sp.diags_array(mesh.mass / area)]
    for _ in range(alpha):
        powers.append(powers[-1] @ step)
    return Terms(*powers), math.sqrt(area)
