"""Every operator passes the public conformance suite."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.sparse

import gaussx as gx
from gaussx.testing import check_operator

# One size for all, so that the dense references compile once. It is above the size at which
# rules take a dense shortcut.
N = 36


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def spd(n, seed=0):
    root = normal(n, n, seed=seed)
    return root @ root.T / n + np.eye(n)


def general(n, seed=0):
    return normal(n, n, seed=seed) / n**0.5 + 2 * np.eye(n)[::-1]


def diagonal(n=N):
    return lx.DiagonalLinearOperator(jnp.linspace(1.0, 2.0, n))


def noisy_kronecker():
    return gx.add_diagonal(2.0 * gx.Kronecker(spd(4), spd(9)), 0.3)


def chain(count=12, size=3):
    blocks = np.stack([spd(size, seed) + np.eye(size) for seed in range(count)])
    return gx.BlockTriDiag(blocks, 0.3 * normal(count - 1, size, size))


def ring():
    here, there = np.arange(N), np.roll(np.arange(N), 5)
    values = np.r_[np.linspace(3, 4, N), normal(N) / 2, normal(N) / 2]
    return gx.Sparse((np.r_[here, here, there], np.r_[here, there, here]), values)


def arrow():
    border = 0.1 * normal(N - 3, 3)
    return gx.Block([[diagonal(N - 3), border], [border.T, spd(3)]])


OPERATORS = {
    "dense": lambda: spd(N),
    "tiny dense, float32": lambda: spd(3).astype(np.float32),
    "diagonal": lambda: gx.Diagonal(np.linspace(1, 2, N)),
    "low rank": lambda: gx.LowRankUpdate(diagonal(), normal(N, 3)),
    "signed low rank": lambda: gx.LowRankUpdate(
        1.5 * lx.IdentityLinearOperator(jax.ShapeDtypeStruct((N,), float)),
        normal(N, 3) / 6,
        [2.0, 0.0, -0.5],
    ),
    "Kronecker": lambda: gx.Kronecker(-spd(4), -spd(9)),
    "Kronecker plus noise": lambda: gx.psd(noisy_kronecker()),
    "Kronecker sum": lambda: gx.KroneckerSum(gx.psd(spd(4)), gx.psd(spd(9))),
    "two Kronecker terms": lambda: gx.psd(
        gx.Kronecker(spd(9), spd(4)) + gx.Kronecker(diagonal(9), spd(4, 1))
    ),
    "blocks": lambda: gx.BlockDiag(spd(N - 9), diagonal(9)),
    "stacked blocks": lambda: gx.add_diagonal(
        gx.BlockDiag.stacked(np.stack([spd(2, seed) for seed in range(N // 2)])),
        np.linspace(0, 1, N),
    ),
    "block tridiagonal": lambda: gx.psd(chain(18, 2)),
    "lineax tridiagonal": lambda: lx.TridiagonalLinearOperator(
        jnp.linspace(3.0, 4.0, N), jnp.ones(N - 1), jnp.ones(N - 1)
    ),
    "general tridiagonal": lambda: lx.TridiagonalLinearOperator(
        jnp.linspace(3.0, 4.0, N), jnp.ones(N - 1), jnp.linspace(-1.0, 1.0, N - 1)
    ),
    "Schur blocks": arrow,
    "Toeplitz": lambda: gx.Toeplitz(0.6 ** np.arange(N)),
    "sparse": lambda: gx.psd(ring()),
    "inverse": lambda: gx.inv(gx.psd(spd(N))),
    "general dense": lambda: general(N),
    "general low rank": lambda: gx.LowRankUpdate(
        diagonal(), normal(N, 2), [0.1, -0.2], normal(N, 2, seed=1)
    ),
    "general Kronecker": lambda: gx.Kronecker(general(2), general(3), general(6)),
    "general Kronecker sum": lambda: gx.KroneckerSum(general(4), general(9) + 6 * np.eye(9)),
    "indefinite block tridiagonal": lambda: gx.BlockTriDiag(
        np.zeros((18, 2, 2)), np.eye(2) + 0.1 * normal(17, 2, 2)
    ),
    "indefinite Toeplitz": lambda: gx.Toeplitz(np.r_[1.0, 1.7, 0.3, np.zeros(N - 3)]),
    "saddle point": lambda: gx.Block(
        [[diagonal(N - 3), normal(N - 3, 3)], [normal(N - 3, 3).T, None]]
    ),
    "general sparse": lambda: scipy.sparse.csr_array(np.triu(ring().as_matrix())),
    "product": lambda: gx.Kronecker(general(4), general(9)) @ diagonal(),
    "function": lambda: lx.FunctionLinearOperator(
        lambda x: 2 * x + jnp.roll(x, 1), jax.ShapeDtypeStruct((N,), float)
    ),
    "rectangular": lambda: gx.BlockDiag(
        gx.Kronecker(normal(2, 3), normal(4, 2)),
        gx.LowRankUpdate(normal(2, 3), [1, 2], V=[1, 2, 3]),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATORS)
def test_conformance(name, monkeypatch):
    monkeypatch.setattr("gaussx._factor.sparse.factor.DENSE_UP_TO", 0)
    check_operator(OPERATORS[name]())


class WrongDiagonal(gx.Operator):
    values: jax.Array
    shape = (2, 3)

    def matmul(self, x):
        return self.values @ x

    def transpose(self):
        return gx.Kronecker(self.values.T, [[1.0]])

    def main_diagonal(self):
        return jax.lax.stop_gradient(jnp.diagonal(self.values))


def test_a_wrong_derivative_is_caught():
    with pytest.raises(AssertionError, match="derivatives of diag"):
        check_operator(WrongDiagonal(jnp.asarray(normal(2, 3))))
