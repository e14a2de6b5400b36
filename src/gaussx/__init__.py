"""Structured Gaussian linear algebra in JAX: exact, differentiable and fast."""

from . import messages
from ._factor.base import Factorization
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
from ._operators.diagonal import add_diagonal
from ._operators.kronecker import Kronecker, KroneckerSum
from ._operators.low_rank import LowRankUpdate
from ._operators.sparse import Sparse
from ._operators.toeplitz import Toeplitz
from ._solver import StructuredSolver

__all__ = [
    "Block",
    "BlockDiag",
    "BlockTriDiag",
    "Factorization",
    "GaussianExpFam",
    "Kronecker",
    "KroneckerSum",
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
    "inv",
    "kl_divergence",
    "log_marginal_likelihood",
    "logdet",
    "messages",
    "psd",
    "register_rule",
    "schur_complement",
    "solve",
    "sqrt",
    "to_expectation",
    "to_natural",
    "trace",
]
