"""`Iterative`: the settings of the matrix-free algorithms."""

import copy
from numbers import Integral, Real
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, UInt32

from ..._operators.method import Method

T = TypeVar("T")


class Iterative(Method):
    """Asks `factorize` for conjugate gradients and Lanczos quadrature, which need only products.

    Args:
        key: The source of the probes and the pivots. One key gives one result.
        tolerance: The relative residual ‖b − Kx‖ / ‖b‖ that every solve must reach, or be NaN.
            Default: 1e-6 in float64. In float32, solves aim for 1e-3 and must reach 1e-2.
        max_steps: The most products that one solve may take.
        probes: The random vectors behind log det K and its derivatives, whose errors fall as
            1/√probes.
        rank: The rank of the pivoted Cholesky preconditioner. A higher one means fewer steps
            and smaller errors, for O(n · rank) memory and O(n · rank²) time.

    Besides `ok`, the factorisation has `logdet_error`, the standard error of log det K;
    `residual`, the largest relative residual of the probes' solves; and `steps`, their products.
    `ok` is False if those solves did not converge, or showed that K is not positive definite.

    Example:
        >>> K = gaussx.KernelOperator(lambda x, z: jnp.exp(-((x - z) ** 2)), jnp.arange(200) / 50)
        >>> method = gaussx.Iterative(jax.random.key(0), rank=32)
        >>> F = gaussx.factorize(gaussx.add_diagonal(K, 0.1), method=method)
        >>> print(F.ok, f"{gaussx.logdet(F):.1f} ± {F.logdet_error:.1f}")
        True -425.2 ± 0.0
    """

    seed: UInt32[Array, " 2"]
    """Plain integers: a typed key would not survive casts or `where` over a whole pytree."""
    tolerance: float | None = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)
    probes: int = eqx.field(static=True)
    rank: int = eqx.field(static=True)
    nested: bool = eqx.field(static=True)
    """Whether results feed another solve, or a difference, and so need digits to spare."""

    def __init__(
        self,
        key: PRNGKeyArray,
        *,
        tolerance: float | None = None,
        max_steps: int = 1000,
        probes: int = 16,
        rank: int = 256,
    ):
        try:
            self.seed = jax.random.bits(key, (2,), jnp.uint32)
        except (TypeError, ValueError) as error:
            raise TypeError(f"`key` must be one key, such as jax.random.key(0). {error}") from None
        if tolerance is not None and not (isinstance(tolerance, Real) and 0 < tolerance < 1):
            raise ValueError(f"`tolerance` must be a Python number in (0, 1), got {tolerance!r}.")
        self.tolerance = None if tolerance is None else float(tolerance)
        self.max_steps = _count(max_steps, "max_steps", 1)
        self.probes = _count(probes, "probes", 2)  # One has no standard error.
        self.rank = _count(rank, "rank", 0)
        self.nested = False

    def key(self, purpose: int) -> PRNGKeyArray:
        """An independent key for each purpose."""
        return jax.random.fold_in(jax.random.wrap_key_data(self.seed, impl="threefry2x32"), purpose)

    def limit(self, dtype: jnp.dtype) -> float:
        """The largest residual that counts as converged."""
        return self.tolerance or (1e-6 if dtype == jnp.float64 else 1e-2)

    def aim(self, dtype: jnp.dtype) -> float:
        """Where to stop. It leaves room for the updated residual to drift from the true one."""
        # By default, float32 needs more room: round-off alone often leaves a residual of 1e-3.
        limit = self.tolerance or min(self.limit(dtype), 1e-3)
        spare = max(1e-4 * limit, float(jnp.finfo(dtype).eps))
        return min(spare, limit / 2) if self.nested else limit / 2


def _count(value: Any, name: str, least: int) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"`{name}` must be a Python integer of at least {least}, got {value!r}.")
    return int(value)


def nested(tree: T) -> T:
    """`tree`, with each iterative solve inside it aiming well below its tolerance."""

    def mark(node: Any) -> Any:
        if isinstance(node, Iterative):
            node = copy.copy(node)
            vars(node)["nested"] = True
        return node

    return jax.tree.map(mark, tree, is_leaf=lambda node: isinstance(node, Iterative))
