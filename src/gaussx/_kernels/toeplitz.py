"""Products, inverses and Cholesky products for a symmetric Toeplitz matrix T."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


def _fft_size(n: int) -> int:
    """A length of at least 2n with no prime factor but 2, 3 and 5."""
    return min(odd << max(1, math.ceil(math.log2(2 * n / odd))) for odd in (1, 3, 5, 9, 15))


def _row_major(x: Array) -> Array:
    """`x`. On CPU, jax 0.10 fails if LAPACK's column-major layout spreads to an FFT."""
    return lax.optimization_barrier(x.ravel()).reshape(x.shape)


def _rfft(x: Array, size: int | None = None) -> Array:
    return _row_major(jnp.fft.rfft(_row_major(x), size))


def _irfft(x: Array, size: int) -> Array:
    return _row_major(jnp.fft.irfft(_row_major(x), size))


def _circulant(column: Float[Array, " n"], size: int) -> Float[Array, " frequencies"]:
    """The eigenvalues of a circulant matrix that has T in its corner."""
    return 2 * _rfft(column, size).real - column[0]


def toeplitz_product(column: Float[Array, " n"], x: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """T x."""
    n, size = len(column), _fft_size(len(column))
    spectrum = _rfft(x.T, size)
    return _irfft(spectrum * _circulant(column, size)[None].astype(spectrum.dtype), size)[:, :n].T


def _shift(x: Array) -> Array:
    """Move the last axis one place to the right."""
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0)] * (x.ndim - 1) + [(1, -1, 0)])


@jax.jit
def predictor(column: Float[Array, " n"]) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
    """The first column of T⁻¹, and the pivots of T's LDLᵀ factorisation.

    This is Levinson's recurrence, taken b orders at a time. Their reflection coefficients
    depend on only b residuals, from which Schur's recurrence finds them in O(b²), along
    with two polynomials that advance the whole predictor by FFT.
    """
    n, dtype = len(column), column.dtype
    size, width = _fft_size(n), min(n, max(32, 4 * math.isqrt(n)))
    rounds = -(-n // width)
    width = -(-n // rounds)
    lags, first = jnp.arange(width), jnp.zeros(width, dtype).at[0].set(1)
    eigenvalues = _circulant(column, size)

    def advance(a: Array, order: Array) -> tuple[Array, Array]:
        spectrum = _rfft(a, size)
        residual = _irfft(spectrum * eigenvalues.astype(spectrum.dtype), size)
        # Rows: the residuals, then the multipliers of a and of its shifted reverse.
        forward = jnp.stack([residual[(order + 1 + lags) % size], first, 0 * first])
        backward = jnp.stack([residual[-lags % size], 0 * first, first])

        def reflect(pair: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], Array]:
            forward, backward = pair
            pivot = backward[0, i]
            k = jnp.where(order + i < n - 1, -forward[0, i] / pivot, 0)
            return (forward + k * backward, _shift(backward + k * forward)), pivot

        (forward, _), pivots = lax.scan(reflect, (forward, backward), lags)
        reverse = jnp.roll(jnp.pad(a, (0, size - n))[::-1], order + 2)
        P, Q = _rfft(forward[1:], size)
        a = _irfft(P * spectrum + Q * _rfft(reverse), size)[:n]
        return jnp.where(jnp.arange(n) <= order + width, a, 0).at[0].set(1), pivots

    start = jnp.zeros(n, dtype).at[0].set(1)
    a, pivots = lax.scan(advance, start, width * jnp.arange(rounds))
    pivots = pivots.ravel()[:n]
    return a / pivots[-1], pivots


def _generators(x: Float[Array, " n"]) -> Float[Array, "2 n"]:
    """u and v, with x₀T⁻¹ = L(u)L(u)ᵀ − L(v)L(v)ᵀ for lower triangular Toeplitz L(·).

    This is the Gohberg-Semencul formula; x is the first column of T⁻¹.
    """
    return jnp.stack([x, _shift(x[::-1])])


def inverse_product(x: Float[Array, " n"], b: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """T⁻¹b."""
    n, size = len(x), _fft_size(len(x))
    spectra = _rfft(_generators(x), size)[:, None]
    halfway = _irfft(spectra.conj() * _rfft(b.T, size)[None], size)[..., :n]
    plus, minus = spectra * _rfft(halfway, size)
    return _irfft(plus - minus, size)[:, :n].T / x[0]


def inverse_diagonal(x: Float[Array, " n"]) -> Float[Array, " n"]:
    """The diagonal of T⁻¹. It reads the same from both ends; the first half cancels less."""
    u, v = _generators(x)
    half = jnp.cumsum((u * u - v * v)[: (len(x) + 1) // 2]) / x[0]
    return jnp.concatenate([half, half[: len(x) // 2][::-1]])


def inverse_band_sums(x: Float[Array, " n"]) -> Float[Array, " n"]:
    """For each lag, the sum of the entries of T⁻¹ at that distance from the diagonal."""
    n, size, generators = len(x), _fft_size(len(x)), _generators(x)
    counts = jnp.arange(n, 0, -1, dtype=x.dtype)[None]
    plus, minus = _rfft(generators, size).conj() * _rfft(counts * generators, size)
    return (2 * _irfft(plus - minus, size)[:n] / x[0]).at[0].multiply(0.5)


@jax.jit
def cholesky_product(column: Float[Array, " n"], z: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """Lz for T = LLᵀ. Schur's recurrence gives L a column at a time, so none is stored."""
    n, width = len(column), math.isqrt(len(column)) + 1
    steps = jnp.arange(-(-n // width) * width)

    def step(state: tuple[Array, ...], i: Array) -> tuple[tuple[Array, ...], None]:
        u, v, result = state
        result = result + jnp.where(i < n, z[jnp.minimum(i, n - 1)], 0)[:, None] * u[None]
        u, ahead = _shift(u), jnp.minimum(i + 1, n - 1)
        k = jnp.where(i + 1 < n, v[ahead] / jnp.where(i + 1 < n, u[ahead], 1), 0)
        scale = jnp.sqrt((1 - k) * (1 + k))
        u = (u - k * v) / scale
        return (u, jnp.where(jnp.arange(n) > ahead, scale * v - k * u, 0), result), None

    # Checkpoints every √n steps keep a gradient's memory to O(n√n).
    sweep = jax.checkpoint(lambda state, steps: lax.scan(step, state, steps))
    u = column * lax.rsqrt(column[0])
    start = u, u.at[0].set(0), jnp.zeros_like(z.T)
    return lax.scan(sweep, start, steps.reshape(-1, width))[0][2].T
