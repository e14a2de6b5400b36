"""Every prior's precision is Σ wₖMₖ: fixed sparse matrices, weighted by its hyperparameters."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jax.core import Tracer
from jaxtyping import Array, Float

from .._factor.constrained import PrecisionForm
from .._gaussian.distribution import MultivariateNormal
from .._kernels.arrays import nan_unless, total
from .._operators.arguments import as_float, numeric, promote
from .._operators.pattern import arrange
from .._operators.sparse import SparseSymmetric

_POSITIVE = "positive and finite", lambda x: (x > 0) & (x < math.inf)
_DOMAINS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "sd": _POSITIVE,
    "range": _POSITIVE,
    "rho": ("strictly between −1 and 1", lambda x: abs(x) < 1),
    "phi": ("at least 0 and below 1", lambda x: (x >= 0) & (x < 1)),
}


def hyperparameters(**given: Any) -> list[Float[Array, ""]]:
    """Scalars of one float type. One outside its domain raises, or is NaN if it is traced."""
    scalars = []
    for name, value in given.items():
        (domain, allows), known = _DOMAINS[name], numeric(value, name)
        if known.ndim:
            raise ValueError(
                f"`{name}` must be a scalar, got shape {known.shape}. Use jax.vmap for a batch."
            )
        if not isinstance(known, Tracer) and not allows(np.asarray(known)):
            raise ValueError(f"`{name}` must be {domain}, got {value}.")
        scalars.append(as_float(value, name))
    pairs = zip(given, promote(scalars), strict=True)
    return [nan_unless(_DOMAINS[name][1](x), x) for name, x in pairs]


class Terms:
    """Symmetric SciPy matrices on the union of their patterns, which no weight can change."""

    def __init__(self, *matrices: Any):
        parts = [sp.coo_array((matrix + matrix.T) / 2) for matrix in matrices]
        rows, columns = np.concatenate([part.coords for part in parts], axis=1)
        self.pattern = arrange(rows, columns, matrices[0].shape).pattern
        self.values = np.zeros((len(parts), len(self.pattern)))
        for values, part in zip(self.values, parts, strict=True):
            values[self.pattern.find(*part.coords)] = part.data

    def normal(
        self, weights: Sequence[Float[Array, ""]], null: Float[Any, "k n"] | None = None
    ) -> MultivariateNormal:
        """The zero-mean law with precision Σ wₖMₖ, given that `null` @ x = 0."""
        dtype = weights[0].dtype
        values = _weighted(weights, list(self.values.astype(dtype, copy=False)))
        precision = SparseSymmetric(pattern=self.pattern, values=values)
        form = PrecisionForm(precision, None if null is None else jnp.asarray(null, dtype))
        return MultivariateNormal(0, form.covariance())


@jax.jit
def _weighted(weights: Sequence[Array], values: list[Any]) -> Float[Array, " entries"]:
    # Without the barrier, XLA would spend its compile time evaluating whatever is constant.
    values = jax.lax.optimization_barrier(values)
    return total(weight * row for weight, row in zip(weights, values, strict=True))
