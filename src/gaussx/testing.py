"""A conformance suite for operators, gaussx's and your own."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jaxtyping import Array

from ._factor.base import Factorization
from ._factor.roots import root
from ._gaussian.conditioning import conditional
from ._gaussian.density import log_marginal_likelihood
from ._gaussian.distribution import MultivariateNormal
from ._gaussian.divergence import dist_kl_divergence
from ._gaussian.natural import GaussianExpFam, to_expectation, to_natural
from ._kernels.arrays import sym
from ._linalg import cholesky, diag, diag_inv, explain, factorize, inv, logdet, solve, sqrt, trace
from ._operators.base import SYMMETRIC, Operator, OperatorLike, as_operator
from ._operators.contract import TAG_TESTS
from ._operators.diagonal import Diagonal, add_diagonal
from ._operators.sparse import Sparse
from ._solver import StructuredSolver

__all__ = ["check_operator"]


class _Case(NamedTuple):
    """One function of an operator and a vector, and the same function of a dense matrix."""

    needs: str
    structured: Callable[[Operator, Array], Array]
    dense: Callable[[Array, Array], Array]


def _logpdf(M: Array, b: Array) -> Array:
    return -0.5 * (b @ jnp.linalg.solve(M, b) + jnp.linalg.slogdet(2 * jnp.pi * M)[1])


def _kl(P: Array, Q: Array, b: Array) -> Array:
    trace = jnp.trace(jnp.linalg.solve(Q, P))
    return 0.5 * (trace - len(b)) + _logpdf(P, 0 * b) - _logpdf(Q, b)


def _moments(mean: Array, cov: Operator) -> Array:
    return jnp.stack([mean, MultivariateNormal(mean, cov).variance, cov @ mean])


def _dense_update(M: Array, H: Array, y: Array, noise: float, kept: slice = slice(None)) -> Array:
    gain = jnp.linalg.solve(H @ M @ H.T + noise * jnp.eye(len(H), dtype=M.dtype), H @ M).T
    mean, cov = (gain @ y)[kept], (M - gain @ H @ M)[kept, kept]
    return jnp.stack([mean, jnp.diag(cov), cov @ mean])


def _update(op: Operator, b: Array) -> Array:
    posterior = MultivariateNormal(0, op).update(b, b[0], 0.5)
    return _moments(posterior.mean, posterior.cov_operator)


def _add_site(op: Operator, b: Array) -> Array:
    site = GaussianExpFam(2 * b, Diagonal(-jnp.ones((), b.dtype), len(b)))
    return _moments(*to_expectation(GaussianExpFam(*to_natural(0, op)) + site))


def _sample_covariance(op: Operator, b: Array) -> Array:
    R = root(op)
    matrix = R.apply(jnp.eye(R.width, dtype=b.dtype))
    return matrix @ (b @ matrix)


def _squared(op: Operator, b: Array) -> Array:
    return op @ (op @ b)


_CASES = {
    "product": _Case("any", lambda op, b: op @ b, lambda M, b: M @ b),
    "transpose": _Case("any", lambda op, b: op.T @ (op @ b), lambda M, b: M.T @ M @ b),
    "diag": _Case("any", lambda op, b: diag(op), lambda M, b: jnp.diag(M)),
    "trace": _Case("invertible", lambda op, b: trace(op), lambda M, b: jnp.trace(M)),
    "solve": _Case("invertible", solve, jnp.linalg.solve),
    "logdet": _Case("invertible", lambda op, b: logdet(op), lambda M, b: jnp.linalg.slogdet(M)[1]),
    "inv": _Case("invertible", lambda op, b: b @ inv(op), lambda M, b: b @ jnp.linalg.inv(M)),
    "factorize": _Case("covariance", lambda op, b: solve(factorize(op), b), jnp.linalg.solve),
    "diag_inv": _Case(
        "covariance", lambda op, b: diag_inv(op), lambda M, b: jnp.diag(jnp.linalg.inv(M))
    ),
    "cholesky": _Case(
        "covariance", lambda op, b: cholesky(op) @ b, lambda M, b: jnp.linalg.cholesky(M) @ b
    ),
    "sqrt": _Case("covariance", lambda op, b: _squared(sqrt(op), b), lambda M, b: M @ b),
    "sample": _Case("covariance", _sample_covariance, lambda M, b: M @ b),
    "log-density": _Case("covariance", lambda op, b: log_marginal_likelihood(0, op, b), _logpdf),
    "masked log-density": _Case(
        "covariance",
        lambda op, b: log_marginal_likelihood(0, op, b, mask=np.arange(len(b)) > 0),
        lambda M, b: _logpdf(M[1:, 1:], b[1:]),
    ),
    "KL": _Case(
        "covariance",
        lambda op, b: dist_kl_divergence(b, op, 0, add_diagonal(op, 0.5)),
        lambda M, b: _kl(M, M + 0.5 * jnp.eye(len(b), dtype=b.dtype), b),
    ),
    "conditional": _Case(
        "covariance",
        lambda op, b: _moments(*conditional(0, op, [0], b[:1])),
        lambda M, b: _dense_update(M, jnp.eye(1, len(b), dtype=b.dtype), b[:1], 0, slice(1, None)),
    ),
    "update": _Case("covariance", _update, lambda M, b: _dense_update(M, b[None], b[:1], 0.5)),
    "natural parameters": _Case(
        "covariance",
        _add_site,
        lambda M, b: _dense_update(M, jnp.eye(len(b), dtype=b.dtype), b, 0.5),
    ),
}


def _pattern(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Fixed numbers that depend only on the shape, and are symmetric if it is square."""
    values = np.random.default_rng(0).uniform(-1, 1, shape)
    square = len(shape) > 1 and shape[-1] == shape[-2]
    return np.asarray((values + values.mT) / 2 if square else values, dtype)


def _moved(op: Operator, t: Array) -> Operator:
    """A curve through `op` along which each of its parameters changes."""

    def is_whole(node: Any) -> bool:
        return isinstance(node, Factorization | Sparse)

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Factorization):  # Its leaves depend on each other.
            return leaf
        if isinstance(leaf, Sparse):
            change = _pattern(leaf.shape, leaf.dtype)[leaf.pattern.rows, leaf.pattern.columns]
            return leaf.with_values(leaf.values * (1 + t * change))
        floating = jnp.issubdtype(leaf.dtype, jnp.floating)
        return leaf * (1 + t * _pattern(leaf.shape, leaf.dtype)) if floating else leaf

    return jax.tree.map(move, op, is_leaf=is_whole)


def _derivatives(fn: Callable[[Array], dict[str, Array]], t: Array) -> dict[str, Array]:
    """For each result: forward, reverse and second derivatives of a projection, inside `scan`."""
    names: list[str] = []

    def body(t: Array, _: None) -> tuple[Array, Array]:
        results = fn(t)
        names[:] = results
        return t, jnp.stack([(x * _pattern(x.shape, x.dtype)).sum() for x in results.values()])

    def scanned(t: Array) -> tuple[Array, Array]:
        values = jax.lax.scan(body, t, length=1)[1][0]
        return values, values

    gradient = jax.jacrev(scanned, has_aux=True)
    (reverse, _), (second, forward) = jax.jvp(gradient, (t,), (jnp.ones_like(t),))
    return dict(zip(names, jnp.stack([forward, reverse, second], axis=1), strict=True))


@partial(jax.jit, static_argnums=(0, 1))
def _expected(names: tuple[str, ...], symmetric: bool, taylor: Array, b: Array) -> Any:
    def dense(t: Array) -> dict[str, Array]:
        M = taylor[0] + t * taylor[1] + t * t / 2 * taylor[2]

        def reading(needs: str) -> Array:
            return sym(M) if needs == "covariance" or (symmetric and needs != "any") else M

        return {name: _CASES[name].dense(reading(_CASES[name].needs), b) for name in names}

    zero = jnp.zeros((), b.dtype)
    with jax.default_matmul_precision("highest"):
        return dense(zero), _derivatives(dense, zero)


def _check_lineax(op: Operator, M: np.ndarray, b: Array, level: int, close: Callable) -> None:
    close("mv", op.mv(b), M @ b)
    assert op.in_structure() == jax.ShapeDtypeStruct(M.shape[1:], M.dtype), "in_structure"
    assert op.out_structure() == jax.ShapeDtypeStruct(M.shape[:1], M.dtype), "out_structure"
    holds: dict[object, Callable[[], np.ndarray]] = {
        lx.symmetric_tag: lambda: M.T,
        lx.diagonal_tag: lambda: np.tril(np.triu(M)),
        lx.tridiagonal_tag: lambda: np.tril(np.triu(M, -1), 1),
        lx.lower_triangular_tag: lambda: np.tril(M),
        lx.upper_triangular_tag: lambda: np.triu(M),
        lx.positive_semidefinite_tag: lambda: _clip_spectrum(M),
        lx.negative_semidefinite_tag: lambda: -_clip_spectrum(-M),
        lx.unit_diagonal_tag: lambda: M + np.diag(1 - np.diag(M)),
    }
    for tag, test in TAG_TESTS.items():
        if test(op):
            close(f"the tag {tag}", M, holds[tag]())

    def run(op: Operator) -> dict[str, tuple[Any, Any]]:
        results: dict[str, tuple[Any, Any]] = {"lineax.diagonal": (lx.diagonal(op), np.diag(M))}
        for name in ("linearise", "materialise", "conj"):
            results[f"lineax.{name}"] = getattr(lx, name)(op).mv(b), M @ b
        if level == 0:
            return results
        bands = np.concatenate([np.diag(M, k) for k in (0, -1, 1)])
        results["lineax.tridiagonal"] = jnp.concatenate(lx.tridiagonal(op)), bands
        solvers: list[tuple[Any, lx.AbstractLinearSolver]] = [((), StructuredSolver())]
        if level == 2:
            tolerance = float(16 * np.finfo(M.dtype).eps)
            solvers.append((lx.positive_semidefinite_tag, lx.CG(tolerance**0.75, tolerance**0.75)))
        for tags, solver in solvers:

            def solved(t: Array, tags: Any = tags, solver: Any = solver) -> Array:
                return b @ lx.linear_solve(lx.TaggedLinearOperator(t * op, tags), b, solver).value

            value = b @ np.linalg.solve(M, b)
            pair = jnp.stack(jax.value_and_grad(solved)(jnp.ones((), b.dtype)))
            results[f"linear_solve with {type(solver).__name__}"] = pair, jnp.stack([value, -value])
        return results

    for name, (actual, expected) in jax.jit(run)(op).items():
        close(name, actual, expected)


def _clip_spectrum(M: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(M)
    return vectors * np.maximum(values, 0) @ vectors.T


def check_operator(op: OperatorLike) -> None:
    """Check every gaussx function on `op` against its dense matrix, or raise `AssertionError`.

    Each function runs under `jit` and `vmap`. Its forward, reverse and second derivatives
    are taken through `scan`, along a curve that moves every parameter of `op`. The lineax
    contract is checked too. Functions that need an invertible matrix or a covariance run if
    `op` is one.

    Pass a small, well-conditioned example: n from about 5 to 50. Compiling takes a few seconds.

    Example:
        >>> from gaussx.testing import check_operator
        >>> check_operator(gaussx.Kronecker([[1, 2, 3]], [[4], [5]]))
    """
    op = as_operator(op)
    dtype = op.dtype
    zero, b = jnp.zeros((), dtype), jnp.asarray(_pattern(op.shape[1:], dtype) + 0.25)

    def slope(fn: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return lambda t: jax.jvp(fn, (t,), (jnp.ones_like(t),))[1]

    def matrix(t: Array) -> Array:
        return _moved(op, t).as_matrix()

    taylor = jax.jit(
        lambda t: jnp.stack([f(t) for f in (matrix, slope(matrix), slope(slope(matrix)))])
    )(zero)
    M, eps = np.asarray(taylor[0]), float(jnp.finfo(dtype).eps)
    assert M.shape == op.shape, f"as_matrix has shape {M.shape}, expected {op.shape}"
    condition = np.linalg.cond(M) if op.shape[0] == op.shape[1] else np.inf
    level = int(condition < eps**-0.5)
    if level and np.allclose(M, M.T, 0, 64 * eps * abs(M).max()) and np.linalg.eigvalsh(M)[0] > 0:
        level = 2

    def close(what: str, actual: Any, expected: Any) -> None:
        assert actual.dtype == dtype, f"{what} has dtype {actual.dtype}, expected {dtype}"
        margin = 256 * eps * (condition if level else 1) * (1 + np.abs(expected).max(initial=0))
        np.testing.assert_allclose(actual, expected, 0, margin, equal_nan=False, err_msg=what)

    allowed = ["any", "invertible", "covariance"][: level + 1]
    names = tuple(name for name, case in _CASES.items() if case.needs in allowed)
    values, derivatives = _expected(names, op.tags >= SYMMETRIC, taylor, b)

    def structured(t: Array) -> dict[str, Array]:
        moved = _moved(op, t)
        return {name: _CASES[name].structured(moved, b) for name in names}

    batched = jax.jit(jax.vmap(structured))(jnp.zeros(2, dtype))
    actual = jax.jit(partial(_derivatives, structured))(zero)
    for name in names:
        close(f"{name} under vmap", batched[name], np.stack([values[name]] * 2))
        close(f"forward, reverse and second derivatives of {name}", actual[name], derivatives[name])
    if level:
        assert "REFUSED" not in explain(op), "explain"
    _check_lineax(op, M, b, level, close)
