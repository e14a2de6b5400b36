"""The Matérn field as the finite-element solution of a stochastic PDE."""

import math
import operator
from functools import lru_cache
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jax.core import Tracer

from .._gaussian.distribution import MultivariateNormal
from .._kernels.arrays import epsilon, nan_unless
from .._operators.arguments import ArrayLike
from ._host import count
from ._mesh import Mesh, as_mesh
from ._precision import Terms, hyperparameters

LOST = 0.01
"""The share of a variance that rounding may be expected to cost."""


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
    number is about (range/h)^(2·alpha), and thin triangles raise it. A `range` at which rounding
    would cost more than about 1% is an error, or gives NaN if it is traced.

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
    spde, eps = _spde(mesh, alpha), epsilon(reach)
    traced = isinstance(range, Tracer)
    with np.errstate(all="ignore"):
        accurate = eps * spde.sensitivity(reach if traced else np.asarray(range, float)) <= LOST
    if not traced and not accurate:
        raise ValueError(
            f"In {reach.dtype}, rounding would spoil a field with `range` = {range} and `alpha` = "
            f"{alpha} on this mesh. Its triangles are too small or too thin for that, most of all "
            f"at node {spde.stiffest}, {mesh.points[spde.stiffest].tolist()}. Use a coarser or "
            f"more even mesh{', or float64' if reach.dtype == np.float32 else ''}."
        )
    tau = nan_unless(jnp.asarray(accurate), sd**-2)
    return spde.terms.normal([tau * weight for weight in spde.weights(reach)])


class _Equation:
    """The precision for sd = 1, as a polynomial in κ² with the coefficients C(C⁻¹G)ʲ."""

    def __init__(self, mesh: Mesh, alpha: int):
        # The mean area of a node is the unit, which keeps the powers from overflowing.
        self.alpha, self.size, self.area = alpha, mesh.size, float(mesh.mass.mean())
        step = sp.diags_array(self.area / mesh.mass) @ mesh.stiffness
        powers = [sp.diags_array(mesh.mass / self.area)]
        for _ in range(alpha):
            powers.append(powers[-1] @ step)
        self.terms = Terms(*powers)
        diagonals = np.stack([power.diagonal() for power in powers])
        self.peaks, self.means = diagonals.max(1).tolist(), diagonals.mean(1).tolist()
        self.stiffest = int(diagonals[-1].argmax())

    def weights(self, reach: Any) -> list[Any]:
        nu = self.alpha - 1
        kappa2 = 8 * nu * (math.sqrt(self.area) / reach) ** 2
        binomials = [math.comb(self.alpha, j) for j in range(self.alpha + 1)]
        return [b / (4 * math.pi * nu) * kappa2 ** (1 - j) for j, b in enumerate(binomials)]

    def sensitivity(self, reach: Any) -> Any:
        """About how much a relative change in Q's entries is magnified in the variances.

        Changing Qᵢᵢ by δ changes the variances near node i by the share δ·Var(xᵢ). That adds up
        over the nodes within a range, or comes from one node in a thin triangle. A Cholesky
        factorisation can succeed long after this has made its result meaningless.
        """
        weights = self.weights(reach)
        peak, mean = (sum(map(operator.mul, weights, x)) for x in (self.peaks, self.means))
        nearby = 1 / weights[0]
        # Errors at many nodes cancel in part: about a tenth of their sum was measured to remain.
        return (1 + nearby / self.size) * peak + 0.1 * nearby * mean


_spde = lru_cache(maxsize=4)(_Equation)
