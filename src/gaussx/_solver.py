"""gaussx's rules, as a solver for `lineax.linear_solve`."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from ._factor.base import Factorization
from ._factor.table import factor
from ._kernels.arrays import nan_unless
from ._operators.arguments import promote
from ._operators.base import as_square

Options = dict[str, Any]


class _State(eqx.Module):
    factorization: Factorization
    structures: Any = eqx.field(static=True)
    """The operator's input and output structures, flattened so that they can be hashed."""
    transposed: bool = eqx.field(static=True)


class StructuredSolver(lx.AbstractLinearSolver):
    """Solves with `gaussx.solve`'s rules, so that lineax, Optimistix and Diffrax keep structure.

    lineax raises on a failed solve, and always does in derivatives. Call `gaussx.solve` where
    a failure must give NaN instead.

    It costs one factorisation, and then one solve for each vector.

    Example:
        >>> op = gaussx.Kronecker([[2, 1], [1, 2]], jnp.eye(2))
        >>> print(lx.linear_solve(op, jnp.full(4, 3.0), gaussx.StructuredSolver()).value)
        [1. 1. 1. 1.]
    """

    def init(self, operator: lx.AbstractLinearOperator, options: Options) -> _State:
        leaves, tree = jax.tree.flatten((operator.in_structure(), operator.out_structure()))
        F = factor(promote(as_square(operator, "operator")), False)
        return _State(F, (tuple(leaves), tree), False)

    def compute(
        self, state: _State, vector: PyTree[Array], options: Options
    ) -> tuple[PyTree[Array], lx.RESULTS, dict[str, Any]]:
        F, (leaves, tree) = state.factorization, state.structures
        b = ravel_pytree(vector)[0][:, None].astype(F.dtype)
        if state.transposed:
            (x,) = jax.vjp(F.apply_inverse, jnp.zeros_like(b))[1](b)
        else:
            x = F.apply_inverse(b)
        zeros = jax.tree.map(jnp.zeros_like, tree.unflatten(leaves)[state.transposed])
        flat, unravel = ravel_pytree(zeros)
        return unravel(nan_unless(F.ok, x[:, 0]).astype(flat.dtype)), lx.RESULTS.successful, {}

    def transpose(self, state: _State, options: Options) -> tuple[_State, Options]:
        return _State(state.factorization, state.structures, not state.transposed), options

    def conj(self, state: _State, options: Options) -> tuple[_State, Options]:
        return state, options

    def assume_full_rank(self) -> bool:
        return True
