"""The small Gaussian identities of variational message passing and expectation propagation.

Each function takes scalars, arrays and operators alike. Arrays give arrays, and an operator
gives an operator that keeps its structure. A *marginal* is a plain array (a point mass), a
`MultivariateNormal`, a `GaussianExpFam`, or a NumPyro distribution.
"""

from ._algebra import add_outer, diageye, promote_cluster, scaled_outer, trace_product
from ._moments import (
    gaussian_average_energy,
    gaussian_cross_moment,
    gaussian_difference_moment,
    gaussian_second_moment,
    gaussian_variational_covariance,
    gaussian_variational_variance,
)
from ._precisions import gaussian_coupled_precision, gaussian_series_precision
from ._scaling import negate, scale

__all__ = [
    "add_outer",
    "diageye",
    "gaussian_average_energy",
    "gaussian_coupled_precision",
    "gaussian_cross_moment",
    "gaussian_difference_moment",
    "gaussian_second_moment",
    "gaussian_series_precision",
    "gaussian_variational_covariance",
    "gaussian_variational_variance",
    "negate",
    "promote_cluster",
    "scale",
    "scaled_outer",
    "trace_product",
]
