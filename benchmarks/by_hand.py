"""Each structure as a competent user would write it in plain JAX, without gaussx.

A class holds the parameters of a covariance K and factorises it at most once, when first needed.
`root_times(z)` is Lz for the Cholesky factor L, and `trace_ratio(P)` is tr(K⁻¹P).
"""

import math
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular, toeplitz


def log_density(K, residual: Array) -> Array:
    quadratic, logdet = K.quadratic_and_logdet(residual)
    return -0.5 * (quadratic + logdet + residual.size * math.log(2 * math.pi))


def kl(P, Q, difference: Array) -> Array:
    quadratic, logdet = Q.quadratic_and_logdet(difference)
    return 0.5 * (Q.trace_ratio(P) - difference.size + quadratic + logdet - P.logdet())


def observe(K, loc: Array, cross: Array, innovation: Array, residual: Array):
    """The posterior mean and spread, from HK and HKHᵀ + R."""
    # A product with L⁻¹, because on JAX 0.10.2 a triangular solve of an FFT's output crashes XLA.
    inverse_root = Dense(innovation).whiten(jnp.eye(len(residual), dtype=residual.dtype))
    W = inverse_root @ cross
    return loc + (inverse_root @ residual) @ W, K.less(W)


class Covariance:
    def less(self, W):
        """K − WᵀW. Only its diagonal, unless K is dense."""
        return self.diag() - (W**2).sum(0)

    def quadratic_and_logdet(self, r):
        return r @ self.solve(r), self.logdet()

    def row(self, i, like):
        return self.times(jnp.zeros_like(like).at[i].set(1))

    def draw(self, key, like):
        return self.root_times(jax.random.normal(key, like.shape, like.dtype))


@dataclass
class Dense(Covariance):
    K: Array

    @cached_property
    def L(self):
        return jnp.linalg.cholesky(self.K)

    def whiten(self, b):
        return solve_triangular(self.L, b, lower=True)

    def less(self, W):
        return self.K - W.T @ W

    def times(self, x):
        return self.K @ x

    def row(self, i, like):
        return self.K[i]

    def diag(self):
        return jnp.diagonal(self.K)

    def solve(self, b):
        return cho_solve((self.L, True), b)

    def logdet(self):
        return 2 * jnp.log(jnp.diagonal(self.L)).sum()

    def quadratic_and_logdet(self, r):
        return (self.whiten(r) ** 2).sum(), self.logdet()

    def diag_inv(self):
        return (self.whiten(jnp.eye(len(self.K), dtype=self.K.dtype)) ** 2).sum(0)

    def trace_ratio(self, P):
        return (self.whiten(P.L) ** 2).sum()

    def root_times(self, z):
        return self.L @ z


@dataclass
class LowRank(Covariance):
    """diag(d) + UUᵀ, by the Woodbury identity."""

    d: Array
    U: Array

    @cached_property
    def scaled(self):
        return self.U / self.d[:, None]

    @cached_property
    def capacitance(self):
        return Dense(jnp.eye(self.U.shape[1], dtype=self.U.dtype) + self.U.T @ self.scaled)

    def times(self, x):
        return self.d * x + self.U @ (x @ self.U)

    def row(self, i, like):
        return (self.U @ self.U[i]).at[i].add(self.d[i])

    def diag(self):
        return self.d + (self.U**2).sum(1)

    def solve(self, b):
        return b / self.d - self.scaled @ self.capacitance.solve(b @ self.scaled)

    def logdet(self):
        return jnp.log(self.d).sum() + self.capacitance.logdet()

    def quadratic_and_logdet(self, r):
        explained = self.capacitance.whiten((r / self.d) @ self.U)
        return r @ (r / self.d) - explained @ explained, self.logdet()

    def diag_inv(self):
        inverse_root = self.capacitance.whiten(jnp.eye(self.U.shape[1], dtype=self.U.dtype))
        return 1 / self.d - ((self.scaled @ inverse_root.T) ** 2).sum(1)

    def trace_ratio(self, P):
        explained = (self.capacitance.whiten(self.scaled.T @ P.U) ** 2).sum()
        return self.diag_inv() @ P.d + (P.U**2 / self.d[:, None]).sum() - explained

    def draw(self, key, like):
        n, k = self.U.shape
        z = jax.random.normal(key, (n + k,), like.dtype)
        return jnp.sqrt(self.d) * z[:n] + self.U @ z[n:]


@dataclass
class Grid(Covariance):
    """Two factors, acting on the two axes of a grid."""

    A: Array
    B: Array

    def grid(self, x):
        return x.reshape(len(self.A), len(self.B))

    def combine(self, a, b):
        """The diagonal of K on the grid, if the factors have diagonals a and b."""
        return jnp.outer(a, b)

    def diag(self):
        return self.combine(jnp.diagonal(self.A), jnp.diagonal(self.B)).ravel()

    def times(self, x):
        return (self.A @ self.grid(x) @ self.B.T).ravel()

    def row(self, i, like):
        return jnp.kron(self.A[i // len(self.B)], self.B[i % len(self.B)])


class Kronecker(Grid):
    """A ⊗ B, by one Cholesky factorisation of each."""

    @cached_property
    def factors(self):
        return Dense(self.A), Dense(self.B)

    def solve(self, x):
        a, b = self.factors
        return b.solve(a.solve(self.grid(x)).T).T.ravel()

    def logdet(self):
        a, b = self.factors
        return len(self.B) * a.logdet() + len(self.A) * b.logdet()

    def quadratic_and_logdet(self, r):
        a, b = self.factors
        return (b.whiten(a.whiten(self.grid(r)).T) ** 2).sum(), self.logdet()

    def diag_inv(self):
        return jnp.kron(*(factor.diag_inv() for factor in self.factors))

    def trace_ratio(self, P):
        return math.prod(q.trace_ratio(p) for q, p in zip(self.factors, P.factors, strict=True))

    def root_times(self, z):
        a, b = self.factors
        return (a.L @ self.grid(z) @ b.L.T).ravel()


class Spectral(Grid):
    """By the eigenvectors of each factor. The gradient needs well-separated eigenvalues."""

    @cached_property
    def eigen(self):
        (a, U), (b, V) = jnp.linalg.eigh(self.A), jnp.linalg.eigh(self.B)
        return U, self.combine(a, b), V

    def solve(self, x):
        U, values, V = self.eigen
        return (U @ (U.T @ self.grid(x) @ V / values) @ V.T).ravel()

    def logdet(self):
        return jnp.log(self.eigen[1]).sum()

    def quadratic_and_logdet(self, r):
        U, values, V = self.eigen
        return ((U.T @ self.grid(r) @ V) ** 2 / values).sum(), self.logdet()

    def diag_inv(self):
        U, values, V = self.eigen
        return (U**2 @ (1 / values) @ V.T**2).ravel()

    def trace_ratio(self, P):
        U, values, V = self.eigen
        return (P.combine((U * (P.A @ U)).sum(0), (V * (P.B @ V)).sum(0)) / values).sum()

    def draw(self, key, like):
        U, values, V = self.eigen
        z = jax.random.normal(key, values.shape, like.dtype)
        return (U @ (jnp.sqrt(values) * z) @ V.T).ravel()


@dataclass
class KroneckerNoise(Spectral):
    """A ⊗ B + noise·I."""

    noise: Array

    def combine(self, a, b):
        return jnp.outer(a, b) + self.noise

    def times(self, x):
        return super().times(x) + self.noise * x

    def row(self, i, like):
        return super().row(i, like).at[i].add(self.noise)

    def draw(self, key, like):
        signal, noise = jax.random.normal(key, (2, like.size), like.dtype)
        return Kronecker(self.A, self.B).root_times(signal) + jnp.sqrt(self.noise) * noise


class KroneckerSum(Spectral):
    """A ⊗ I + I ⊗ B."""

    def combine(self, a, b):
        return a[:, None] + b[None]

    def times(self, x):
        return (self.A @ self.grid(x) + self.grid(x) @ self.B.T).ravel()

    def row(self, i, like):
        j, k = jnp.divmod(i, len(self.B))
        return self.grid(jnp.zeros_like(like)).at[:, k].add(self.A[j]).at[j].add(self.B[k]).ravel()


@dataclass
class Stacked(Covariance):
    """Independent blocks, by a batched Cholesky factorisation."""

    blocks: Array

    @cached_property
    def L(self):
        return jnp.linalg.cholesky(self.blocks)

    def split(self, x):
        return x.reshape(len(self.blocks), -1, 1)

    def whiten(self, b):
        return solve_triangular(self.L, b, lower=True)

    def times(self, x):
        return (self.blocks @ self.split(x)).ravel()

    def diag(self):
        return jnp.diagonal(self.blocks, axis1=1, axis2=2).ravel()

    def solve(self, b):
        return cho_solve((self.L, True), self.split(b)).ravel()

    def logdet(self):
        return 2 * jnp.log(jnp.diagonal(self.L, axis1=1, axis2=2)).sum()

    def quadratic_and_logdet(self, r):
        return (self.whiten(self.split(r)) ** 2).sum(), self.logdet()

    def diag_inv(self):
        eye = jnp.broadcast_to(jnp.eye(self.L.shape[1], dtype=self.L.dtype), self.L.shape)
        return (self.whiten(eye) ** 2).sum(1).ravel()

    def trace_ratio(self, P):
        return (self.whiten(P.L) ** 2).sum()

    def root_times(self, z):
        return (self.L @ self.split(z)).ravel()


# These steps stand outside the class so that an eager `scan` compiles each only once.
def _factor_step(C, blocks):
    diagonal, below = blocks
    L = jnp.linalg.cholesky(diagonal - C @ C.T)
    C = solve_triangular(L, below.T, lower=True).T
    return C, (L, C)


def _forward_step(carried, step):
    L, C, b = step
    z = solve_triangular(L, b - carried, lower=True)
    return C @ z, z


def _backward_step(later, step):
    L, C, z = step
    x = solve_triangular(L, z - C.T @ later, lower=True, trans=1)
    return x, x


def _inverse_step(later, step):
    L, C = step
    inverse = solve_triangular(L, jnp.eye(len(L), dtype=L.dtype), lower=True)
    gain = C @ inverse
    below = -later @ gain
    diagonal = inverse.T @ inverse - gain.T @ below
    return diagonal, (diagonal, below)


@dataclass
class Chain(Stacked):
    """Block tridiagonal, by a block Cholesky factorisation in one `scan`."""

    below: Array

    @cached_property
    def factor(self):
        zero = jnp.zeros_like(self.blocks[0])
        below = jnp.concatenate([self.below, zero[None]])
        return jax.lax.scan(_factor_step, zero, (self.blocks, below))[1]

    @property
    def L(self):
        return self.factor[0]

    @cached_property
    def inverse_band(self):
        return jax.lax.scan(_inverse_step, jnp.zeros_like(self.L[0]), self.factor, reverse=True)[1]

    def whiten(self, b):
        return jax.lax.scan(_forward_step, jnp.zeros_like(b[0]), (*self.factor, b))[1]

    def times(self, x):
        x = self.split(x)
        product = (self.blocks @ x).at[1:].add(self.below @ x[:-1])
        return product.at[:-1].add(self.below.mT @ x[1:]).ravel()

    def solve(self, b):
        z = self.whiten(self.split(b))
        _, x = jax.lax.scan(_backward_step, jnp.zeros_like(z[0]), (*self.factor, z), reverse=True)
        return x.ravel()

    def diag_inv(self):
        return Stacked(self.inverse_band[0]).diag()

    def trace_ratio(self, P):
        diagonal, below = self.inverse_band
        return (diagonal * P.blocks).sum() + 2 * (below[:-1] * P.below).sum()

    def root_times(self, z):
        (L, C), z = self.factor, self.split(z)
        return (L @ z).at[1:].add(C[:-1] @ z[:-1]).ravel()


@dataclass
class Bordered(Covariance):
    """[[diag(a), B], [Bᵀ, D]], by the Schur complement of the diagonal."""

    a: Array
    B: Array
    D: Array

    @cached_property
    def gain(self):
        return self.B / self.a[:, None]

    @cached_property
    def schur(self):
        return Dense(self.D - self.B.T @ self.gain)

    def split(self, x):
        return x[: len(self.a)], x[len(self.a) :]

    def times(self, x):
        u, v = self.split(x)
        return jnp.concatenate([self.a * u + self.B @ v, u @ self.B + self.D @ v])

    def diag(self):
        return jnp.concatenate([self.a, jnp.diagonal(self.D)])

    def solve(self, b):
        u, v = self.split(b)
        tail = self.schur.solve(v - u @ self.gain)
        return jnp.concatenate([u / self.a - self.gain @ tail, tail])

    def logdet(self):
        return jnp.log(self.a).sum() + self.schur.logdet()

    def quadratic_and_logdet(self, r):
        u, v = self.split(r)
        return u @ (u / self.a) + (self.schur.whiten(v - u @ self.gain) ** 2).sum(), self.logdet()

    def diag_inv(self):
        inverse = self.schur.solve(jnp.eye(len(self.D), dtype=self.D.dtype))
        head = 1 / self.a + (self.gain @ inverse * self.gain).sum(1)
        return jnp.concatenate([head, jnp.diagonal(inverse)])

    def trace_ratio(self, P):
        reduced = P.D + self.gain.T @ (P.a[:, None] * self.gain - 2 * P.B)
        return (P.a / self.a).sum() + jnp.trace(self.schur.solve(reduced))

    def root_times(self, z):
        u, v = self.split(z)
        root = jnp.sqrt(self.a)
        return jnp.concatenate([root * u, (u / root) @ self.B + self.schur.L @ v])


def _levinson_step(state, _):
    """K⁻¹ is the sum of bbᵀ/v over the backward predictors b and their error variances v."""
    column, rhs, forward, backward, variance, solution = state
    solution += backward * (backward @ rhs / variance)
    shifted = jnp.concatenate([jnp.zeros_like(backward[:1]), backward[:-1]])
    reflection = -(shifted @ column) / variance
    predictors = forward + reflection * shifted, shifted + reflection * forward
    state = column, rhs, *predictors, variance * (1 - reflection**2), solution
    return state, variance


@dataclass
class Toeplitz(Covariance):
    """By Levinson's recursion and the FFT; densely where those do not serve."""

    column: Array

    @cached_property
    def dense(self):
        return Dense(toeplitz(self.column))

    def levinson(self, b):
        first = jnp.zeros_like(b).at[0].set(1)
        start = self.column, b, first, first, self.column[0], jnp.zeros_like(b)
        state, variances = jax.lax.scan(_levinson_step, start, length=len(b))
        return state[-1], jnp.log(variances).sum()

    def times(self, x):
        n, zero = len(x), jnp.zeros_like(x[:1])
        circulant = jnp.concatenate([self.column, zero, self.column[:0:-1]])
        return jnp.fft.irfft(jnp.fft.rfft(circulant) * jnp.fft.rfft(x, 2 * n))[:n]

    def row(self, i, like):
        return self.column[abs(jnp.arange(like.size) - i)]

    def diag(self):
        return jnp.full_like(self.column, self.column[0])

    def solve(self, b):
        return self.levinson(b)[0]

    def logdet(self):
        return self.levinson(self.column)[1]

    def quadratic_and_logdet(self, r):
        solution, logdet = self.levinson(r)
        return r @ solution, logdet

    def diag_inv(self):
        x = self.solve(jnp.zeros_like(self.column).at[0].set(1))  # Gohberg–Semencul.
        return jnp.cumsum((x**2).at[1:].add(-(x[:0:-1] ** 2))) / x[0]

    def trace_ratio(self, P):
        return self.dense.trace_ratio(P.dense)

    def root_times(self, z):
        return self.dense.root_times(z)
