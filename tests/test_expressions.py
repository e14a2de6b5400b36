"""Random nested expressions, built side by side with their dense NumPy matrices."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import scipy.linalg
import scipy.stats
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import gaussx as gx

# Every example compiles a program, so there is no time to shrink a failure.
SETTINGS = {
    "deadline": None,
    "derandomize": True,
    "phases": [Phase.generate],
    "suppress_health_check": list(HealthCheck),
}


def spd(rng, n):
    root = rng.normal(size=(n, n))
    return root @ root.T / n + np.eye(n)


def leaf(draw, rng, n):
    kind = draw(st.sampled_from(["dense", "diagonal", "identity", "toeplitz", "stacked", "chain"]))
    d = draw(st.sampled_from([d for d in (1, 2, 3) if n % d == 0]))
    blocks = np.stack([spd(rng, d) + 2 * np.eye(d) for _ in range(n // d)])
    if kind == "dense":
        M = spd(rng, n)
        return lx.MatrixLinearOperator(jnp.asarray(M)), M
    if kind == "diagonal":
        values = rng.uniform(1, 2, n)
        return lx.DiagonalLinearOperator(values), np.diag(values)
    if kind == "identity":
        return lx.IdentityLinearOperator(jax.ShapeDtypeStruct((n,), float)), np.eye(n)
    if kind == "toeplitz":
        column = 2 * rng.uniform(-0.4, 0.4) ** np.arange(n)
        return gx.Toeplitz(column), scipy.linalg.toeplitz(column)
    if kind == "stacked":
        return gx.BlockDiag.stacked(blocks), scipy.linalg.block_diag(*blocks)
    below = rng.uniform(-0.3, 0.3, (n // d - 1, d, d))
    M = scipy.linalg.block_diag(np.zeros((d, 0)), *below, np.zeros((0, d)))
    return gx.BlockTriDiag(blocks, below), scipy.linalg.block_diag(*blocks) + M + M.T


def covariance(draw, rng, n, depth):
    """A positive definite expression of size n, and its matrix."""
    if depth == 0 or n == 1:
        return leaf(draw, rng, n)

    def part(size):
        return covariance(draw, rng, size, draw(st.integers(max(0, depth - 2), depth - 1)))

    kinds = ["low rank", "kronecker", "blocks", "noise", "scale", "sum", "inverse", "psd"]
    kind = draw(st.sampled_from([*kinds, "kronecker sum", "schur", "factorized", "sandwich"]))
    if kind in ("kronecker", "kronecker sum"):
        m = draw(st.sampled_from([m for m in range(1, n + 1) if n % m == 0]))
        (a, A), (b, B) = part(m), part(n // m)
        if kind == "kronecker":
            return gx.Kronecker(a, b), np.kron(A, B)
        return gx.KroneckerSum(a, b), np.kron(A, np.eye(n // m)) + np.kron(np.eye(m), B)
    if kind in ("blocks", "schur"):
        m = draw(st.integers(1, n - 1))
        (a, A), (b, B) = part(m), part(n - m)
        if kind == "blocks":
            return gx.BlockDiag(a, b), scipy.linalg.block_diag(A, B)
        C = rng.normal(size=(m, n - m))
        C *= 0.5 * (np.linalg.eigvalsh(A)[0] * np.linalg.eigvalsh(B)[0]) ** 0.5 / np.linalg.norm(C)
        return gx.Block([[a, C], [C.T, b]]), np.block([[A, C], [C.T, B]])
    op, M = part(n)
    if kind == "low rank":
        U = rng.normal(size=(n, 2)) / n**0.5
        d = np.array(
            [2, draw(st.sampled_from([1, 0, -0.3])) / (U[:, 1] @ np.linalg.solve(M, U[:, 1]))]
        )
        return gx.LowRankUpdate(op, U, d), M + U * d @ U.T
    if kind == "noise":
        d = draw(st.sampled_from([0.5, rng.uniform(0.5, 1, n)]))
        return gx.add_diagonal(op, d), M + np.eye(n) * d
    if kind == "scale":
        return -(op * 3.0) / -2.0, 1.5 * M
    if kind == "sum":
        other, N = part(n)
        return op + other, M + N
    if kind == "inverse":
        return gx.inv(op), np.linalg.inv(M)
    if kind == "sandwich":
        scales = rng.uniform(0.5, 2, n)
        D = lx.DiagonalLinearOperator(scales)
        return D @ op @ D, scales[:, None] * M * scales
    return (gx.psd if kind == "psd" else gx.factorize)(op), M


@st.composite
def covariances(draw):
    rng = np.random.default_rng(draw(st.integers(0, 9)))
    n = draw(st.sampled_from([36, 48, 12, 2]))
    return (*covariance(draw, rng, n, draw(st.sampled_from([2, 3]))), rng.normal(size=n))


@settings(max_examples=40, **SETTINGS)
@given(covariances())
def test_any_nesting_matches_its_matrix(example):
    op, M, y = example

    @jax.jit
    def results(op):
        density = jax.value_and_grad(lambda c: gx.log_marginal_likelihood(0, c * op, y))(1.0)
        return {
            "matrix": op.as_matrix(),
            "diag": gx.diag(op),
            "solve": gx.solve(op, y),
            "logdet": gx.logdet(op),
            "diag_inv": gx.diag_inv(op),
            "density": jnp.stack(density),
            "KL": gx.dist_kl_divergence(0, op, y, gx.add_diagonal(op, 1.0)),
        }

    n, Q = len(y), M + np.eye(len(y))
    logdet = np.linalg.slogdet(M)[1]
    spread = np.trace(np.linalg.solve(Q, M + np.outer(y, y)))
    expected = {
        "matrix": M,
        "diag": np.diag(M),
        "solve": np.linalg.solve(M, y),
        "logdet": logdet,
        "diag_inv": np.diag(np.linalg.inv(M)),
        "density": [
            scipy.stats.multivariate_normal.logpdf(y, cov=M),
            0.5 * (y @ np.linalg.solve(M, y) - n),
        ],
        "KL": 0.5 * (spread - n + np.linalg.slogdet(Q)[1] - logdet),
    }
    for name, value in results(op).items():
        np.testing.assert_allclose(value, expected[name], rtol=1e-9, atol=1e-10, err_msg=name)


def test_operators_print_as_expressions():
    K = gx.add_diagonal(2.0 * (gx.Kronecker(np.eye(2), np.eye(3)) + gx.Toeplitz(np.ones(6))), 0.1)
    text = "(Kronecker(f64[2,2], f64[3,3]) + Toeplitz(f64[6])) * weak_f64[] + weak_f64[] * eye(6)"
    assert repr(K) == text
    assert f"inv(psd({text.replace('weak_', '')}))" in repr(
        gx.MultivariateNormal.from_precision(0, K)
    )
