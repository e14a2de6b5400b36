"""Names that the examples in docstrings use."""

import jax
import jax.numpy as jnp
import lineax as lx
import pytest

import gaussx

# After the import on purpose: gaussx must not fix a dtype when it is imported.
jax.config.update("jax_enable_x64", True)


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace):
    doctest_namespace.update(gaussx=gaussx, jax=jax, jnp=jnp, lx=lx)
