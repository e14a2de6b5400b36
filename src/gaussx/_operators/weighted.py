"""A matrix with its rows and columns rescaled, for structures that cannot absorb that."""

from jaxtyping import Array, Float, Int

from .base import PSD, Operator, Tags


class Weighted(Operator):
    """diag(scales) · operator · diag(scales)."""

    operator: Operator
    scales: Float[Array, " n"]

    @property
    def shape(self) -> tuple[int, int]:
        return self.operator.shape

    @property
    def tags(self) -> Tags:
        return self.operator.tags & PSD

    def matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        scales = self.scales[:, None]
        return scales * self.operator.matmul(scales * x)

    def transpose(self) -> Operator:
        return Weighted(self.operator.T, self.scales)

    def as_matrix(self) -> Float[Array, "n n"]:
        return self.scales[:, None] * self.scales[None] * self.operator.as_matrix()

    def main_diagonal(self) -> Float[Array, " n"]:
        return self.scales**2 * self.operator.main_diagonal()

    def rows(self, idx: Int[Array, " r"]) -> Float[Array, "r n"]:
        return self.scales[idx][:, None] * self.scales[None] * self.operator.rows(idx)

    def symmetric_part(self) -> Operator:
        return Weighted(self.operator.symmetric_part(), self.scales)

    def rescaled(self, scales: Float[Array, " n"]) -> Operator:
        return Weighted(self.operator, scales * self.scales)
