"""Runs the cases of `test_sharding.py`, in a process that has the devices for them.

    python sharding_worker.py OUTPUT             one process, with four devices
    python sharding_worker.py OUTPUT PORT RANK   one of two processes, with two devices each

It pickles what `run` gives for each case and layout.
"""

import math
import pickle
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import gaussx as gx

ROWS, RANK, BATCH, POINTS, PROBES = 4800, 10, 400, 1200, 3


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def covariances(count, size):
    roots = normal(count, size, size)
    return roots @ roots.mT / size + np.eye(size)


def everything(K, y):
    K = gx.psd(K)
    return {
        "log_marginal_likelihood": gx.log_marginal_likelihood(0, K, y),
        "solve": gx.solve(K, y),
        "logdet": gx.logdet(K),
        "diag_inv": gx.diag_inv(K),
        "sample": gx.MultivariateNormal(y, K).sample(jax.random.key(0)),
    }


def low_rank(rows, shared):
    U, noise, y = rows
    K = gx.LowRankUpdate(lx.DiagonalLinearOperator(shared * noise), U)
    # One row has almost no noise, so `diag_inv` must find that row and take more care with it.
    sharp = lx.DiagonalLinearOperator(jnp.where(y == y.max(), 1e-8, noise))
    careful = gx.diag_inv(gx.LowRankUpdate(sharp, U))
    return everything(K, y) | {"careful diag_inv": careful}


def long_low_rank(rows, shared):
    U, noise, y = rows
    K = gx.LowRankUpdate(lx.DiagonalLinearOperator(noise), U, shared)
    return {"masked": gx.log_marginal_likelihood(0, K, y, mask=y > -1), "product": K @ y}


def blocks(rows, shared):
    stack, y = rows
    return everything(gx.add_diagonal(gx.BlockDiag.stacked(stack), shared), y)


def kernel(rows, shared):
    X, y = rows
    K = gx.KernelOperator(lambda x, z: jnp.exp(-shared * ((x - z) ** 2).sum()), X)
    method = gx.Iterative(jax.random.key(0), tolerance=1e-10, probes=PROBES, rank=32)
    F = gx.factorize(gx.add_diagonal(K, 10.0), method=method)
    return {"log_marginal_likelihood": gx.log_marginal_likelihood(0, F, y), "product": K @ y}


def batch(rows, shared):
    def member(K, u, weight, y):
        signed = gx.LowRankUpdate(gx.add_diagonal(K, shared), u, weight)
        return {
            "log_marginal_likelihood": gx.log_marginal_likelihood(0, signed, y),
            "diag_inv": gx.diag_inv(signed),
            "sample": gx.MultivariateNormal(y, shared * K).sample(jax.random.key(0)),
        }

    return jax.vmap(member)(*rows)


class Callback(gx.Operator):
    """A user's operator that hides a traced array from the pytree, inside a function."""

    weight: jax.Array
    function: Callable = eqx.field(static=True)
    shape = (2, 2)

    def matmul(self, x):
        return self.weight * self.function(x)

    def transpose(self):
        return self


def closure(rows, shared):
    def member(weight, y):
        return gx.log_marginal_likelihood(0, Callback(weight, lambda x: shared * x), y)

    return {"log_marginal_likelihood": jax.vmap(member)(*rows)}


def low_rank_rows(count, rank):
    return normal(count, rank), np.linspace(1, 2, count), normal(count)


def points():
    return normal(POINTS, 2), normal(POINTS)


def batch_rows():
    # Only the last device has negative weights, so the devices take different branches.
    weights = np.where(np.arange(BATCH) < BATCH - 3, 1.0, -0.01)
    return covariances(BATCH, 9), normal(BATCH, 9, 1), weights, normal(BATCH, 9)


class Case(NamedTuple):
    function: Callable
    """Takes the arrays that are split by rows, and a scalar that all devices share."""
    rows: Callable
    layouts: list[str]
    largest_message: int
    """The most numbers that one array in a collective may hold."""
    memory: float = 0.3
    """The most that each of four devices may hold, as a share of what one device needs."""


CASES = {
    "low rank": Case(low_rank, lambda: low_rank_rows(ROWS, RANK), ["explicit"], 4 * RANK**2),
    # Long enough to take the loop over blocks of rows.
    "long low rank": Case(
        long_low_rank, lambda: low_rank_rows(20_000, 40), ["set_mesh", "auto"], 40**2
    ),
    "blocks": Case(blocks, lambda: (covariances(ROWS // 12, 12), normal(ROWS)), ["explicit"], 1),
    # Each device needs all the points and right sides, but only its own rows of the matrix and
    # of the preconditioner. XLA keeps more strips of the matrix alive than it does on one device.
    "kernel": Case(kernel, points, ["explicit"], POINTS * (PROBES + 1), memory=0.55),
    "batch": Case(batch, batch_rows, ["explicit", "shard_map"], 9 * 9),
    "closure": Case(
        closure, lambda: (np.linspace(1, 2, BATCH), normal(BATCH, 2)), ["shard_map"], 4
    ),
}
ACROSS_PROCESSES = ["long low rank"]

COLLECTIVE = r"= (.*?) (?:all-[\w-]+|collective-[\w-]+|reduce-scatter)\("


def largest(text):
    """The most numbers in any array that this part of a compiled program names."""
    shapes = set(re.findall(r"\b(?:pred|[fsu]\d+)\[([\d,]*)\]", text))
    return max((math.prod(int(n) for n in shape.split(",") if n) for shape in shapes), default=0)


def run(name, layout):
    function, rows, shared = CASES[name].function, CASES[name].rows(), np.array(0.7)
    options = {"axis_types": (AxisType.Auto,)} if layout == "auto" else {}
    mesh = jax.make_mesh((4,), ("rows",), **options)
    if layout != "single":
        split = NamedSharding(mesh, P("rows"))
        rows = [jax.make_array_from_callback(x.shape, split, x.__getitem__) for x in rows]
    if layout == "shard_map":
        function = jax.shard_map(
            function, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows")
        )

    def loss(rows, shared):
        values = function(rows, shared)
        return sum(jnp.arcsinh(x).sum() for x in values.values()), values

    with jax.set_mesh(mesh if layout == "set_mesh" else None):
        program = jax.jit(jax.grad(loss, (0, 1), has_aux=True)).lower(rows, shared).compile()
        (of_rows, of_shared), values = program(rows, shared)
    results = values | {f"gradient {i}": x for i, x in enumerate([of_shared, *of_rows])}
    text, memory = program.as_text(), program.memory_analysis()
    return {
        "results": process_allgather(results, tiled=True),
        "whole": {key for key, x in results.items() if x.ndim and x.is_fully_replicated},
        "largest array": largest(text),
        "largest message": largest(" ".join(re.findall(COLLECTIVE, text))),
        "bytes": sum(getattr(memory, f"{x}_size_in_bytes") for x in ("argument", "temp", "output")),
    }


def main(output, port=None, rank=None):
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 4 if port is None else 2)
    if port is None:
        jobs = [
            (name, layout) for name, case in CASES.items() for layout in ["single", *case.layouts]
        ]
    else:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=int(rank),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
            initialization_timeout=120,
        )
        assert (jax.local_device_count(), jax.device_count()) == (2, 4)
        jobs = [(name, "explicit") for name in ACROSS_PROCESSES]
    Path(output).write_bytes(pickle.dumps({job: run(*job) for job in jobs}))


if __name__ == "__main__":
    main(*sys.argv[1:])
