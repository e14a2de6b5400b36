"""An operator that remembers that it is to be factorised iteratively."""

from collections.abc import Callable

from jaxtyping import Array, Float, Int

from ..._operators.alias import Alias
from ..._operators.base import PSD, Operator, Scaled, Tags, add_all
from ..._operators.congruence import rescale, restrict
from ..._operators.normalise import expand
from ..._operators.weighted import Weighted
from ..base import unwrapped
from .method import Iterative


class MatrixFree(Alias):
    """A covariance and its method. It has no terms, so no exact rule sees what is inside."""

    operator: Operator
    method: Iterative

    def expanded(self) -> Operator:
        return self.operator

    @property
    def tags(self) -> Tags:
        return PSD

    def terms(self) -> None:
        return None

    def transpose(self) -> Operator:
        return self

    def symmetric_part(self) -> Operator:
        return self

    def _by_term(self, change: Callable[[Operator], Operator]) -> Operator:
        """The terms stay apart, because the preconditioner looks for the noise among them."""
        return MatrixFree(add_all([*map(change, bare_terms(self.operator))]), self.method)

    def submatrix(self, idx: Int[Array, " r"]) -> Operator:
        return self._by_term(lambda term: restrict(term, idx))

    def rescaled(self, scales: Float[Array, " n"]) -> Operator:
        return self._by_term(lambda term: rescale(term, scales) or Weighted(term, scales))


def bare_terms(op: Operator) -> list[Operator]:
    """The terms of `op`, with factorisations and marks taken off."""

    def bare(term: Operator) -> list[Operator]:
        match term:
            case MatrixFree():
                return bare_terms(term.operator)
            case Scaled(operator=MatrixFree() as inner):
                return bare_terms(Scaled(inner.operator, term.scalar))
        return [term]

    return [part for term in expand(unwrapped(op)) for part in bare(term)]
