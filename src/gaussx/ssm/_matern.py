"""Matérn covariances on a line, and their sums with each other and with a diagonal."""

import dataclasses
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, Float, Int

from .._kernels.arrays import epsilon, total
from .._operators.arguments import ArrayLike, numeric, promote, shaped, unbatched
from .._operators.base import DIAGONAL, PSD, SYMMETRIC, Operator, OperatorLike, Tags
from .._operators.diagonal import Diagonal
from .._operators.sparse import Sparse
from ._predictive import Predictive, Sequential
from ._process import Process, time_order, unsort
from ._stacked import leave_out


class Markov(Sequential):
    """The sum of the covariances of `processes`, and diag(noise)."""

    processes: tuple[Process, ...]
    noise: Float[Array, " n"] | Float[Array, ""]
    times: Literal["same", "different", "unknown"] = eqx.field(static=True)
    """What is known, without looking at traced values, about the times of the processes."""
    known: Tags = eqx.field(static=True)
    noisy: bool = eqx.field(static=True)
    """False if no diagonal was added, so that `noise` is zero."""

    @property
    def template(self) -> str:
        return " + " if len(self.printed()) > 1 else "{}"

    def printed(self) -> list[Any]:
        noise = [Diagonal(self.noise, self.processes[0].t.shape[-1])] if self.noisy else []
        return [*self.processes, *noise]

    def _with(self, **changes: Any) -> "Markov":
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(Markov)}
        return Markov(**fields | changes)

    @property
    def shape(self) -> tuple[int, int]:
        (size,) = unbatched(self.processes[0].t, 1)
        return size, size

    @property
    def tags(self) -> Tags:
        return self.known

    def transpose(self) -> Operator:
        return self

    def order(self) -> Int[Array, " n"]:
        """The order that sorts the times of every process, if there is one."""
        return time_order(*(p.t for p in self.processes[: 1 if self.times == "same" else None]))

    def matmul(
        self, x: Float[Array, "n k"], order: Int[Array, " n"] | None = None
    ) -> Float[Array, "n k"]:
        op, x = promote((self, x))
        order = op.order() if order is None and op.times == "same" else order
        result = op.main_diagonal()[:, None] * x
        for process in op.processes if len(x) > 1 else ():
            own = time_order(process.t) if order is None else order
            ordered, rows = process.take(own), x[own]
            result += unsort(ordered.triangle(rows, False) + ordered.triangle(rows, True), own)
        return result

    def main_diagonal(self) -> Float[Array, " n"]:
        variances = total(p.variance * p.weights()[:, 0] ** 2 for p in promote(self).processes)
        return jnp.broadcast_to(variances + self.noise, self.shape[:1])

    def entries(self, rows: Int[Array, " r"], columns: Int[Array, " c"]) -> Float[Array, "r c"]:
        op = promote(self)
        noise = Diagonal(op.noise, op.shape[0]).entries(rows, columns)
        return total(process.entries(rows, columns) for process in op.processes) + noise

    def rows(self, idx: Int[Array, " r"]) -> Float[Array, "r n"]:
        return self.entries(idx, jnp.arange(self.shape[0]))

    def as_matrix(self) -> Float[Array, "n n"]:
        return self.rows(jnp.arange(self.shape[0]))

    def scaled(self, scalar: Float[Array, ""]) -> Operator:
        parts = [dataclasses.replace(p, variance=scalar * p.variance) for p in self.processes]
        return self._with(processes=tuple(parts), noise=scalar * self.noise, known=SYMMETRIC)

    def merged(self, other: Operator) -> Operator | None:
        if isinstance(other, Diagonal):
            return self._with(noise=self.noise + other.values, known=SYMMETRIC, noisy=True)
        if not isinstance(other, Markov):
            return None
        verdicts = {self.times, other.times, _compare(self.processes[0].t, other.processes[0].t)}
        times = next((v for v in ("different", "unknown") if v in verdicts), "same")
        return self._with(
            processes=self.processes + other.processes,
            noise=self.noise + other.noise,
            times=times,
            known=self.known & other.known,
            noisy=self.noisy or other.noisy,
        )

    def __add__(self, other: OperatorLike) -> Operator:
        # Merged now, because `jit` would hide whether the two hold the same array of times.
        alike = isinstance(other, Markov) and other.shape == self.shape
        return (alike and self.merged(other)) or super().__add__(other)  # pyright: ignore[reportArgumentType]

    def submatrix(self, idx: Int[Array, " r"]) -> "Markov":
        noise = self.noise[idx] if self.noise.ndim else self.noise
        return self._with(processes=tuple(p.take(idx) for p in self.processes), noise=noise)

    def rescaled(self, scales: Float[Array, " n"]) -> "Markov":
        def rescale(p: Process) -> Process:
            t = jnp.where((scales == 0) & ~jnp.isfinite(p.t), 0, p.t)
            return dataclasses.replace(p, t=t, scales=scales * p.weights()[:, 0])

        noise = jnp.where(scales == 0, 0, self.noise) * scales**2
        return self._with(processes=tuple(map(rescale, self.processes)), noise=noise)

    def conditioned(
        self, seen: Int[Array, " m"], rest: Int[Array, " r"], values: Float[Array, "m 1"]
    ) -> tuple[Float[Array, "r 1"], Operator] | None:
        if self.times == "different" or not (len(seen) and len(rest)):
            return None
        return Predictive.of(self, seen, rest, values)

    def updated(
        self, H: Operator, R: Operator, residual: Float[Array, "m 1"]
    ) -> tuple[Float[Array, "n 1"], Operator] | None:
        """Observations of single entries are the same process, at repeated times, plus noise."""
        picked, (count, size) = _picks(H), H.shape
        if picked is None or self.noisy or self.times == "different" or not R.tags >= DIAGONAL:
            return None
        joint = self.submatrix(jnp.concatenate([picked[0], jnp.arange(size)]))
        joint = joint.rescaled(jnp.pad(picked[1], (0, size), constant_values=1))
        joint = joint._with(noise=jnp.pad(R.main_diagonal(), (0, size)), noisy=True)
        return joint.smoothed(residual)[0][:, None], Predictive(joint, count)

    def smoothed(
        self, values: Float[Array, "m 1"]
    ) -> tuple[Float[Array, " r"], Float[Array, " r"]]:
        return leave_out(self, values)


def _picks(H: Operator) -> tuple[Int[Array, " m"], Float[Array, " m"]] | None:
    """The column and value of the one entry in each row, if the structure shows just one."""
    if H.shape[0] == 0:
        return None
    if H.tags >= DIAGONAL:
        return jnp.arange(H.shape[0]), H.main_diagonal()
    if isinstance(H, Sparse) and np.array_equal(H.pattern.rows, np.arange(H.shape[0])):
        return jnp.asarray(H.pattern.columns), H.values
    return None


def _compare(a: Array, b: Array) -> str:
    if a is b:
        return "same"
    if isinstance(a, Tracer) or isinstance(b, Tracer):
        return "unknown"
    return "same" if np.array_equal(a, b, equal_nan=True) else "different"


class Matern(Markov):
    """The Matérn covariance of a process at the times `t`.

    With x = √(2ν)·|tᵢ − tⱼ|/lengthscale, entry (i, j) is variance·e⁻ˣ times 1, 1 + x or
    1 + x + x²/3, for ν = ½, 3/2 or 5/2.

    Args:
        t: Shape (n,). The times may be irregular, unsorted or repeated.
        lengthscale: A positive scalar.
        variance: A scalar that is not negative.
        nu: 0.5, 1.5 or 2.5. It is static under `jit`.

    Products, solves, log-determinants, masks, samples and `conditional` cost O(n), plus a sort
    if the times need one. That holds too with a diagonal added, and for sums of Matérn
    covariances on the same times. Repeated times need noise to be positive definite.

    Example:
        >>> from gaussx.ssm import Matern
        >>> K = Matern([0, 2, 1], lengthscale=1, variance=1, nu=0.5)
        >>> print(f"{gaussx.log_marginal_likelihood(0, K, [1, 2, 3]):.4f}")
        -7.5822
    """

    def __init__(
        self, t: ArrayLike, lengthscale: ArrayLike, variance: ArrayLike = 1.0, nu: float = 1.5
    ):
        if isinstance(nu, Tracer) or np.ndim(nu) or nu not in (0.5, 1.5, 2.5):
            raise ValueError(f"`nu` must be the concrete number 0.5, 1.5 or 2.5, got {nu}.")
        with jax.ensure_compile_time_eval():  # What is concrete stays so under `jit`.
            t = shaped(_from_first(numeric(t, "t")), "t", ("n",))
            lengthscale = shaped(lengthscale, "lengthscale", ())
            variance = shaped(variance, "variance", ())
            self.noise = jnp.asarray(0.0)
        if not isinstance(lengthscale, Tracer) and float(lengthscale) <= 0:
            raise ValueError(f"`lengthscale` must be positive, got {lengthscale}.")
        if not isinstance(variance, Tracer) and float(variance) < 0:
            raise ValueError(f"`variance` must not be negative, got {variance}.")
        with jax.ensure_compile_time_eval():
            sharp = _keeps_digits(t, lengthscale)
        if isinstance(sharp, Tracer):
            lengthscale = lengthscale * jnp.where(sharp, 1.0, jnp.nan)  # A weak type stays weak.
        elif not sharp:
            raise ValueError(
                f"`t` is so far from zero that {t.dtype} has rounded it by over 1% of "
                "`lengthscale`. Subtract the first time in NumPy, before it becomes a JAX array."
            )
        self.processes = (Process(t, lengthscale, variance, None, int(nu + 0.5)),)
        self.times, self.known, self.noisy = "same", PSD, False


@jax.jit
def _keeps_digits(t: Float[Array, " n"], lengthscale: Float[Array, ""]) -> Bool[Array, ""]:
    """False if an offset that all the times share has made their rounding matter."""
    offset = jnp.where(jnp.isnan(t), jnp.inf, abs(t)).min(initial=jnp.inf)
    return ~(jnp.isfinite(offset) & (epsilon(t) * offset > 0.01 * lengthscale))


def _from_first(t: Any) -> Any:
    """Timestamps that are about to lose digits, measured from the earliest."""
    narrowed = isinstance(t, np.ndarray) and jax.dtypes.canonicalize_dtype(t.dtype) != t.dtype
    if t.size == 0 or not (narrowed or t.dtype.kind in "iu"):
        return t
    if isinstance(t, jax.Array):
        return t - t.min()
    finite = t[np.isfinite(t)]
    t = t - (finite.min() if finite.size else 0)
    return t.astype(float) if narrowed else t
