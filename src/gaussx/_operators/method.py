"""A user's choice of algorithm, which travels inside the operators that are built from it."""

from typing import Any

import equinox as eqx

from .arguments import find_part


class Method(eqx.Module):
    """An algorithm that was asked for. No rule may replace it with a dense step."""


def method_of(tree: Any) -> Any:
    """The first `Method` anywhere in `tree`, or None."""
    return find_part(tree, Method)
