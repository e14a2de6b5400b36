"""A user's choice of algorithm, which travels inside the operators that are built from it."""

from typing import Any

import equinox as eqx
import jax


class Method(eqx.Module):
    """An algorithm that was asked for. No rule may replace it with a dense step."""


def method_of(tree: Any) -> Any:
    """The first `Method` anywhere in `tree`, or None."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Method))
    return next((node for node in nodes if isinstance(node, Method)), None)
