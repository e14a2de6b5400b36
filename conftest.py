"""Settings for all tests, and the names that the examples in docstrings use."""

import gc
import os

# Compiling takes most of the suite's time, and machine-code optimisation is most of that.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1",
)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The workers share one GPU.

import jax
import jax.numpy as jnp
import lineax as lx
import pytest

import gaussx

# After the import on purpose: gaussx must not fix a dtype when it is imported.
jax.config.update("jax_enable_x64", True)

# Tracing makes many small objects, and collecting them at the default rate takes 6% of the time.
gc.set_threshold(50_000, 20, 20)


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace):
    doctest_namespace.update(gaussx=gaussx, jax=jax, jnp=jnp, lx=lx)
