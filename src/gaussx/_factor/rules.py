"""The rule table. The first rule that matches the terms of an operator factorises it."""

from .._operators.base import Operator, Scaled, add_all
from .._operators.normalise import split_low_rank
from .base import Factorization, unwrapped
from .block_diag import block_diag_rule, repeated_blocks_rule
from .chain import chain_rule
from .dense import dense_rule, fallback_rule
from .diagonal import diagonal_rule
from .eigenbases import spectral_rule
from .iterative.rule import iterative_rule
from .kronecker import kronecker_rule, product_rule, scaling_rule
from .latent import latent_rule
from .low_rank import low_rank_rule
from .marginal import marginal_rule
from .precision import dense_precision_rule, precision_rule
from .schur import schur_rule
from .semiseparable import semiseparable_rule
from .sparse.factor import sparse_rule
from .spectral_root import spectral_root_rule
from .table import RULES, Terms, apply_user_rule, factor
from .toeplitz import toeplitz_rule


def reuse_rule(terms: Terms, definite: bool) -> Factorization | None:
    match terms:
        case [Factorization() as F] if F.definite or not definite:
            return F
    return None


def user_rule(terms: Terms, definite: bool) -> Factorization | None:
    def rewrite(term: Operator) -> Operator | None:
        if isinstance(term, Scaled):
            inner = rewrite(term.operator)
            return inner and Scaled(inner, term.scalar)
        result = apply_user_rule(term, definite)
        # A factorisation cannot absorb other terms, low rank apart.
        alone = len(split_low_rank(terms)[1]) == 1
        return result if alone or not isinstance(result, Factorization) else None

    rewritten = [rewrite(term) for term in terms]
    if any(rewritten):
        parts = [new or old for new, old in zip(rewritten, terms, strict=True)]
        return factor(add_all(parts), definite)
    return None


def unwrap_rule(terms: Terms, definite: bool) -> Factorization | None:
    """A factorisation cannot absorb another term, but the operator behind it may."""
    if any(isinstance(t.operator if isinstance(t, Scaled) else t, Factorization) for t in terms):
        return factor(unwrapped(add_all(terms)), definite)
    return None


RULES.extend(
    [
        reuse_rule,
        iterative_rule,
        user_rule,
        dense_rule,
        diagonal_rule,
        dense_precision_rule,
        low_rank_rule,
        latent_rule,
        precision_rule,
        scaling_rule,
        unwrap_rule,
        block_diag_rule,
        kronecker_rule,
        sparse_rule,
        spectral_rule,
        repeated_blocks_rule,
        chain_rule,
        toeplitz_rule,
        schur_rule,
        marginal_rule,
        product_rule,
        semiseparable_rule,
        spectral_root_rule,
        fallback_rule,
    ]
)
