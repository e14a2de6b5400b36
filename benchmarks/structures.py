"""The core structures: seeded parameters, the gaussx operator, and the form written by hand."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

import gaussx

from . import by_hand
from .harness import Inputs

SIZES = ("tiny", "middle", "large")


@dataclass(frozen=True)
class Structure:
    """`parameters(rng, *shape)` gives the keyword arguments of `operator` and of `by_hand`."""

    parameters: Callable[..., Inputs]
    operator: Callable[..., Any]
    by_hand: type[by_hand.Covariance]
    shapes: tuple[tuple[int, ...], ...]  # One for each of SIZES.
    symmetric: tuple[str, ...] = ()
    order: Callable[[tuple[int, ...]], int] = math.prod

    def shape(self, size: str) -> tuple[int, ...]:
        return self.shapes[SIZES.index(size)]


def covariance(rng: Generator, *shape: int) -> np.ndarray:
    """Matrices of order `shape[-1]`, with distinct eigenvalues from 1 to about 5."""
    n = shape[-1]
    root = rng.normal(size=(*shape, n))
    return root @ root.mT / n + np.eye(n)


def _low_rank(rng: Generator, n: int, k: int) -> Inputs:
    return {"d": rng.uniform(0.5, 1.5, n), "U": rng.normal(size=(n, k)) / math.sqrt(k)}


def _factors(rng: Generator, n: int, m: int) -> Inputs:
    return {"A": covariance(rng, n), "B": covariance(rng, m)}


def _chain(rng: Generator, count: int, d: int) -> Inputs:
    below = rng.uniform(-0.4, 0.4, (count - 1, d, d)) / d  # Small enough to stay definite.
    return {"blocks": covariance(rng, count, d), "below": below}


def _bordered(rng: Generator, n: int, m: int) -> Inputs:
    a, B = rng.uniform(0.5, 1.5, n - m), rng.normal(size=(n - m, m)) / math.sqrt(n)
    return {"a": a, "B": B, "D": covariance(rng, m) + (B.T / a) @ B}


def _toeplitz(rng: Generator, n: int) -> Inputs:
    # A rational quadratic kernel plus noise. An exponential tail would reach the subnormal
    # numbers, which XLA flushes to zero and which slow SciPy down.
    column = 1 / (1 + (np.arange(n) / rng.uniform(5, 10)) ** 2)
    column[0] += 0.5
    return {"column": column}


_GRIDS = (2, 3), (31, 37), (1000, 1000)
_BLOCKS = (2, 2), (1009, 3), (250_000, 4)

STRUCTURES = {
    "dense": Structure(
        lambda rng, n: {"K": covariance(rng, n)},
        lambda K: K,
        by_hand.Dense,
        ((2,), (257,), (2049,)),
        symmetric=("K",),
    ),
    "low_rank": Structure(
        _low_rank,
        lambda d, U: gaussx.LowRankUpdate(gaussx.Diagonal(d), U),
        by_hand.LowRank,
        ((5, 2), (10_007, 13), (1_000_000, 16)),
        order=lambda shape: shape[0],
    ),
    "kronecker": Structure(
        _factors,
        lambda A, B: gaussx.Kronecker(A, B),
        by_hand.Kronecker,
        _GRIDS,
        symmetric=("A", "B"),
    ),
    "kronecker_noise": Structure(
        lambda rng, n, m: _factors(rng, n, m) | {"noise": np.array(rng.uniform(0.1, 0.5))},
        lambda A, B, noise: gaussx.add_diagonal(gaussx.Kronecker(A, B), noise),
        by_hand.KroneckerNoise,
        _GRIDS,
        symmetric=("A", "B"),
    ),
    "kronecker_sum": Structure(
        _factors, gaussx.KroneckerSum, by_hand.KroneckerSum, _GRIDS, symmetric=("A", "B")
    ),
    "stacked": Structure(
        lambda rng, count, d: {"blocks": covariance(rng, count, d)},
        gaussx.BlockDiag.stacked,
        by_hand.Stacked,
        _BLOCKS,
        symmetric=("blocks",),
    ),
    "block_tridiag": Structure(
        _chain,
        lambda blocks, below: gaussx.BlockTriDiag(blocks, below),
        by_hand.Chain,
        _BLOCKS,
        symmetric=("blocks",),
    ),
    "block": Structure(
        _bordered,
        lambda a, B, D: gaussx.Block([[gaussx.Diagonal(a), B], [B.T, D]]),
        by_hand.Bordered,
        ((5, 2), (10_007, 7), (1_000_000, 8)),
        symmetric=("D",),
        order=lambda shape: shape[0],
    ),
    "toeplitz": Structure(_toeplitz, gaussx.Toeplitz, by_hand.Toeplitz, ((3,), (509,), (4097,))),
}


def density_inputs(structure: Structure, *shape: int) -> Inputs:
    """Seeded parameters, and data `y`."""
    rng = np.random.default_rng(0)
    return structure.parameters(rng, *shape) | {"y": rng.normal(size=structure.order(shape))}


def gaussx_density(structure: Structure) -> Callable[..., Any]:
    return lambda y, **p: gaussx.log_marginal_likelihood(0.0, structure.operator(**p), y)


def hand_density(structure: Structure) -> Callable[..., Any]:
    return lambda y, **p: by_hand.log_density(structure.by_hand(**p), y)
