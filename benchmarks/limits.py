"""Check compile time, eager call time, import time and peak memory against their limits."""

import os
import statistics
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import gaussx

from . import results, units
from .contenders import compile_cold, peak_bytes, with_gradient
from .harness import QUICK, Effort, Inputs, Row, attempt, time_in_turn
from .structures import STRUCTURES, covariance, density_inputs, gaussx_density

EFFORT = Effort(rounds=3, warm_s=0.02, timed_s=0.03)

LIMITS = {  # kind: (what is measured, its limit, its unit)
    "compile": ("Trace and compile a gradient", 2.0, units.seconds),
    "eager": ("Warm eager call", 3e-4, units.seconds),
    "import": ("Import time", 0.1, units.seconds),
    "memory": ("Peak memory over inputs and gradients", 4.0, units.times),
}
MEMORY_CASES = (
    ("low_rank", (100_000, 64)),
    ("low_rank", (1_000_000, 64)),
    ("kronecker_noise", (316, 316)),
    ("kronecker_noise", (1000, 1000)),
)
IMPORT_SCRIPT = """
import time, lineax
start = time.perf_counter()
import gaussx
print(time.perf_counter() - start)
"""

Check = tuple[str, str, Callable[[], float]]
"""The kind of limit, the case, and how to measure it."""


def _abstract_gradient(name: str, shape: tuple[int, ...]) -> tuple[Callable[..., Any], Inputs]:
    """The log-density with its gradient in every parameter, and the shapes of its inputs."""
    inputs = density_inputs(STRUCTURES[name], *shape)
    fn = with_gradient(gaussx_density(STRUCTURES[name]), [key for key in inputs if key != "y"])
    return fn, {key: jax.ShapeDtypeStruct(x.shape, x.dtype) for key, x in inputs.items()}


def _compile_time(name: str, shape: tuple[int, ...], repeats: int) -> float:
    fn, inputs = _abstract_gradient(name, shape)
    return statistics.median(compile_cold(fn, inputs)[1] for _ in range(repeats))


def _memory_ratio(name: str, shape: tuple[int, ...]) -> float:
    fn, inputs = _abstract_gradient(name, shape)
    arrays = jax.tree.leaves((inputs, jax.eval_shape(fn, **inputs)))
    return peak_bytes(compile_cold(fn, inputs)[0]) / sum(x.size * x.dtype.itemsize for x in arrays)


def _import_time(repeats: int) -> float:
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", IMPORT_SCRIPT]
        times = [float(subprocess.check_output(command, env=env)) for _ in range(1 + repeats)]
    return statistics.median(times[1:])  # The first run writes the bytecode.


def _eager_time(call: Callable[[], Any], effort: Effort) -> float:
    def finished() -> None:
        jax.block_until_ready(call())

    finished()
    return statistics.median(time_in_turn({"call": finished}, effort)["call"])


def _eager_calls() -> dict[str, Callable[[], Any]]:
    """Every public function on a dense 5 × 5 matrix, and the density of every structure."""
    rng = np.random.default_rng(0)
    K, Q = jax.device_put([covariance(rng, 5), covariance(rng, 5)])
    x, H, y = jax.device_put([rng.normal(size=shape) for shape in (5, (2, 5), 2)])
    seen, cross, small, key = jnp.array([0, 3]), K[:, :2], Q[:2, :2], jax.random.key(0)
    p, q = gaussx.MultivariateNormal(x, K), gaussx.MultivariateNormal(-x, Q)
    natural = gaussx.GaussianExpFam(*gaussx.to_natural(x, K))
    unary = ("factorize", "logdet", "inv", "cholesky", "sqrt", "diag", "trace", "diag_inv", "psd")
    functions = dict.fromkeys(unary, (K,)) | {
        "add_diagonal": (K, 0.1),
        "solve": (K, x),
        "log_marginal_likelihood": (0.0, K, x),
        "dist_kl_divergence": (x, K, 0.0, Q),
        "kl_divergence": (p, q),
        "to_natural": (x, K),
        "to_expectation": (natural,),
        "conditional": (x, K, seen, y),
        "schur_complement": (K, cross, small),
        "conditional_variance": (x**2, cross, small),
        "MultivariateNormal": (x, K),
        "GaussianExpFam": (x, -K),
    }
    methods = {
        "log_prob": (x,),
        "sample": (key,),
        "entropy": (),
        "marginal": (seen,),
        "condition": (seen, y),
        "predict": (H, 0.1),
        "update": (H, y, 0.1),
        "constrain": (H, y),
    }
    calls = {name: partial(getattr(gaussx, name), *args) for name, args in functions.items()}
    for name, args in methods.items():
        calls[f"MultivariateNormal.{name}"] = partial(getattr(p, name), *args)
    calls["MultivariateNormal.variance"] = lambda: p.variance
    calls["GaussianExpFam + GaussianExpFam"] = lambda: natural + natural
    for name, structure in STRUCTURES.items():
        inputs = jax.device_put(density_inputs(structure, *structure.shape("tiny")))
        calls[f"{name}: operator and density"] = partial(gaussx_density(structure), **inputs)
    return calls


def _checks(quick: bool) -> Iterator[Check]:
    for name, structure in STRUCTURES.items():
        for size in ["tiny"] if quick else ["middle", "large"]:
            shape = structure.shape(size)
            yield (
                "compile",
                _label(name, shape),
                partial(_compile_time, name, shape, 1 if quick else 3),
            )
    for name, call in _eager_calls().items():
        yield "eager", name, partial(_eager_time, call, QUICK if quick else EFFORT)
    yield "import", "gaussx after lineax", partial(_import_time, 1 if quick else 5)
    for name, shape in MEMORY_CASES[::2] if quick else MEMORY_CASES:
        yield "memory", _label(name, shape), partial(_memory_ratio, name, shape)


def _label(name: str, shape: tuple[int, ...]) -> str:
    return f"{name}, {' × '.join(f'{n:,}' for n in shape)}"


def is_over(row: Row) -> bool:
    return "error" in row or row["value"] > LIMITS[row["kind"]][1]


def figure(row: Row) -> str:
    return row.get("error") or LIMITS[row["kind"]][2](row["value"])


def run(args: Namespace) -> int:
    rows = {}
    for kind, case, compute in _checks(args.quick):
        row = {"kind": kind, "case": case} | attempt(lambda f: {"value": f()}, compute)
        rows[f"{kind}: {case}"] = row
        _, limit, unit = LIMITS[kind]
        note = f"  OVER {unit(limit)}" if is_over(row) else ""
        print(f"{kind:8}{case:42}{figure(row):>10}{note}", flush=True)
    results.save(args.results, "limits", rows)
    return results.failures(rows)
