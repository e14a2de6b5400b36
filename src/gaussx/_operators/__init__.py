"""Operators say what a matrix is. They hold no solver."""

# Importing these registers `Operator` with lineax, and the cases of `base.as_operator`.
from . import adapters as adapters
from . import contract as contract
