"""`factor`: normalise an operator, then take the first rule that matches its terms."""

from collections.abc import Callable
from typing import Any, TypeVar

from .._operators.adapters import Foreign
from .._operators.base import PSD, SYMMETRIC, Operator, Scaled, Symmetrised, as_operator
from .._operators.normalise import normalise
from .base import Factorization

Terms = list[Operator]
Rule = Callable[[Terms, bool], Factorization | None]
"""Takes the normal form, and whether it is expected to be positive definite."""

SMALL = 32
"""Up to this size a dense factorisation costs no more than a structured one, so rules that
cannot pivot leave general matrices to it."""

RULES: list[Rule] = []
"""Filled by `rules`, because each rule calls `factor` on the parts of its operator."""

UserRule = TypeVar("UserRule", bound=Callable[[Any, bool], Any])
_USER_RULES: dict[type, Callable[[Any, bool], Any]] = {}


def factor(op: Operator, definite: bool) -> Factorization:
    """Factorise `op`. If `definite`, read it as its symmetric part and check that it is."""
    definite = definite or op.tags >= PSD
    if definite or op.tags >= SYMMETRIC:
        op = op.symmetric_part()
    # Folding in a scalar of unknown sign would lose the declaration beneath it.
    declared = not definite and isinstance(op, Scaled) and op.operator.tags >= PSD
    terms: Terms = [op] if declared else normalise(op)
    return next(F for rule in RULES if (F := rule(terms, definite)) is not None)


def register_rule(cls: type) -> Callable[[UserRule], UserRule]:
    """Teach gaussx to factorise your own operator class.

    Decorate `rule(op, definite)`. It returns a `Factorization`, or an equal operator built
    from those that gaussx knows, or None to decline. `definite` is True when `op` is meant
    as a covariance, and False when it may be any invertible matrix.

    Example:
        >>> class Exchangeable(gaussx.Operator):
        ...     rho: jax.Array
        ...     shape = (100_000, 100_000)
        ...     def matmul(self, x):
        ...         return x + self.rho * x.sum(0, keepdims=True)
        ...     def transpose(self):
        ...         return self
        >>> @gaussx.register_rule(Exchangeable)
        ... def _(op, definite):
        ...     ones = jnp.ones(op.shape[0], op.dtype)
        ...     return gaussx.LowRankUpdate(gaussx.Diagonal(ones), ones, op.rho)
        >>> print(f"{gaussx.logdet(Exchangeable(jnp.array(0.5))):.3f}")
        10.820
    """

    def register(rule: UserRule) -> UserRule:
        _USER_RULES[cls] = rule
        return rule

    return register


def apply_user_rule(term: Operator, definite: bool) -> Operator | None:
    """What a registered rule makes of `term`, if one applies."""
    op: Any = term.operator if isinstance(term, Symmetrised) else term
    op = op.original if isinstance(op, Foreign) else op
    rule = next((_USER_RULES[cls] for cls in type(op).__mro__ if cls in _USER_RULES), None)
    result = None if rule is None else rule(op, definite)
    if result is None:
        return None
    result = as_operator(result, f"the result of the rule for {type(op).__name__}")
    if result.shape != term.shape:
        raise ValueError(
            f"The rule for {type(op).__name__} gave shape {result.shape}, expected {term.shape}."
        )
    if not isinstance(result, Factorization):
        return result.symmetric_part() if term.tags >= SYMMETRIC else result
    if definite and not result.definite:
        raise ValueError(f"The rule for {type(op).__name__} must pass `definite` on to its result.")
    return result
