"""Programs lower for accelerators, with no host callback and with full-precision products."""

import re

import jax
import jax.numpy as jnp
import pytest
from test_conformance import OPERATORS, N

import gaussx as gx

COVARIANCES = [
    "dense",
    "signed low rank",
    "two Kronecker terms",
    "stacked blocks",
    "block tridiagonal",
    "Schur blocks",
    "Toeplitz",
    "sparse",
]


def loss(op, y):
    posterior = gx.MultivariateNormal(0, op).update(y, 1.0, 0.1)
    draw = posterior.sample(jax.random.key(0))
    return gx.log_marginal_likelihood(draw, op, y) + gx.diag_inv(op).sum()


@pytest.mark.parametrize("name", COVARIANCES)
def test_value_and_gradient_lower_for_gpu_and_tpu(name, monkeypatch):
    monkeypatch.setattr("gaussx._factor.sparse.factor.DENSE_UP_TO", 0)
    args = jax.tree.map(lambda x: x.astype("float32"), (OPERATORS[name](), jnp.ones(N)))
    leaves, tree = jax.tree.flatten(args)
    program = jax.jit(jax.value_and_grad(lambda leaves: loss(*tree.unflatten(leaves))))
    for platform in ("cuda", "tpu"):
        text = jax.export.export(program, platforms=[platform])(leaves).mlir_module()
        assert not re.search(r"custom_call @\w*callback", text)
        if platform == "cuda":  # On TPU the text also holds JAX's own eigensolver.
            products = re.findall(r"stablehlo\.dot_general.*", text)
            assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
