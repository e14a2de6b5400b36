"""Conjugate gradients and Lanczos quadrature, for any operator, when they are asked for."""
