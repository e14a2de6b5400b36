"""Operators that are another operator under a more convenient description."""

import abc

from jaxtyping import Array, Float, Int

from .base import Operator


class Alias(Operator):
    """Takes every behaviour from `expanded()`."""

    @abc.abstractmethod
    def expanded(self) -> Operator:
        """The operator that this one stands for."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.expanded().shape

    def matmul(self, x: Float[Array, "m k"]) -> Float[Array, "n k"]:
        return self.expanded().matmul(x)

    def transpose(self) -> Operator:
        return self.expanded().T

    def as_matrix(self) -> Float[Array, "n m"]:
        return self.expanded().as_matrix()

    def main_diagonal(self) -> Float[Array, " n"]:
        return self.expanded().main_diagonal()

    def rows(self, idx: Int[Array, " r"]) -> Float[Array, "r m"]:
        return self.expanded().rows(idx)

    def entries(self, rows: Int[Array, " r"], columns: Int[Array, " c"]) -> Float[Array, "r c"]:
        return self.expanded().entries(rows, columns)

    def terms(self) -> list[Operator] | None:
        return [self.expanded()]

    def symmetric_part(self) -> Operator:
        return self.expanded().symmetric_part()
