"""Structured Gaussian linear algebra in JAX: exact, differentiable and fast."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._factor.base import Factorization
from ._factor.iterative.method import Iterative
from ._factor.table import register_rule
from ._gaussian.conditioning import conditional, conditional_variance, schur_complement
from ._gaussian.density import log_marginal_likelihood
from ._gaussian.distribution import MultivariateNormal
from ._gaussian.divergence import dist_kl_divergence
from ._gaussian.natural import GaussianExpFam, kl_divergence, to_expectation, to_natural
from ._linalg import cholesky, diag, diag_inv, explain, factorize, inv, logdet, solve, sqrt, trace
from ._operators.base import Operator
from ._operators.block import Block
from ._operators.block_diag import BlockDiag
from ._operators.chain import BlockTriDiag
from ._operators.declared import psd
from ._operators.diagonal import Diagonal, add_diagonal
from ._operators.kernel import KernelOperator
from ._operators.kronecker import Kronecker, KroneckerSum
from ._operators.low_rank import LowRankUpdate
from ._operators.sparse import Sparse
from ._operators.toeplitz import Toeplitz
from ._solver import StructuredSolver

if TYPE_CHECKING:
    from . import gmrf, messages, observations, ssm
    from ._laplace.approximation import Laplace, laplace

__all__ = [
    "Block",
    "BlockDiag",
    "BlockTriDiag",
    "Diagonal",
    "Factorization",
    "GaussianExpFam",
    "Iterative",
    "KernelOperator",
    "Kronecker",
    "KroneckerSum",
    "Laplace",
    "LowRankUpdate",
    "MultivariateNormal",
    "Operator",
    "Sparse",
    "StructuredSolver",
    "Toeplitz",
    "add_diagonal",
    "cholesky",
    "conditional",
    "conditional_variance",
    "diag",
    "diag_inv",
    "dist_kl_divergence",
    "explain",
    "factorize",
    "gmrf",
    "inv",
    "kl_divergence",
    "laplace",
    "log_marginal_likelihood",
    "logdet",
    "messages",
    "observations",
    "psd",
    "register_rule",
    "schur_complement",
    "solve",
    "sqrt",
    "ssm",
    "to_expectation",
    "to_natural",
    "trace",
]


def __getattr__(name: str) -> Any:
    """What sits on top of the core is loaded on first use, which keeps the import quick."""
    if name in ("Laplace", "laplace"):
        return getattr(import_module("._laplace.approximation", __name__), name)
    if name in (*__all__, "numpyro", "testing"):
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
