"""Properties that a user promises."""

import equinox as eqx
import lineax as lx

from .alias import Alias
from .base import PSD, SYMMETRIC, Operator, OperatorLike, Tags, as_square


class Declared(Alias):
    """An operator with lineax tags that its structure does not show."""

    operator: Operator
    declared: Tags = eqx.field(static=True)

    @property
    def template(self) -> str:
        return "psd({})" if self.declared >= PSD else "{}"

    def expanded(self) -> Operator:
        return self.operator

    @property
    def tags(self) -> Tags:
        return self.operator.tags | self.declared

    def transpose(self) -> Operator:
        if self.declared >= SYMMETRIC:
            return self
        return Declared(self.operator.T, lx.transpose_tags(self.declared))

    def terms(self) -> list[Operator]:
        return [self.operator.symmetric_part() if self.declared >= SYMMETRIC else self.operator]

    def symmetric_part(self) -> Operator:
        inner = self.operator.symmetric_part()
        return Declared(inner, PSD) if self.declared >= PSD else inner


def undeclared(op: Operator) -> Operator:
    """The operator that a declaration is about."""
    return undeclared(op.operator) if isinstance(op, Declared) else op


def psd(op: OperatorLike) -> Operator:
    """Declare that `op` is symmetric and positive semi-definite.

    `solve`, `logdet` and `inv` then use the algorithms for covariances, and give NaN if the
    declaration is false. Gaussian functions and `factorize` need no declaration.

    It computes nothing.

    Example:
        >>> print(gaussx.solve(gaussx.psd([[2, 1], [1, 2]]), [3, 3]))
        [1. 1.]
    """
    op = as_square(op, "op")
    return op if op.tags >= PSD else Declared(op, PSD)
