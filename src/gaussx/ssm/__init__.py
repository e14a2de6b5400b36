"""Linear Gaussian state-space models and Matérn processes, in time linear in their length."""

from . import _innovations  # noqa: F401  It registers the rule for `Matern`.
from ._inference import (
    Filtered,
    Forecast,
    Smoothed,
    forecast,
    kalman_filter,
    log_likelihood,
    rts_smoother,
    sample_posterior,
)
from ._matern import Matern
from ._model import StateSpaceModel

__all__ = [
    "Filtered",
    "Forecast",
    "Matern",
    "Smoothed",
    "StateSpaceModel",
    "forecast",
    "kalman_filter",
    "log_likelihood",
    "rts_smoother",
    "sample_posterior",
]
