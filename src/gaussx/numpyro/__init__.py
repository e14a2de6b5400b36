"""Structured Gaussians as a NumPyro distribution. It needs the `numpyro` extra."""

try:
    import numpyro  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        "gaussx.numpyro needs the `numpyro` extra. Run `pip install numpyro`."
    ) from error

from . import _divergence as _divergence  # Registers the KL divergence with NumPyro.
from ._distribution import MultivariateNormal
from ._reparam import NonCenteredReparam

__all__ = ["MultivariateNormal", "NonCenteredReparam"]
