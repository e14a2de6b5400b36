"""The Laplace approximation: `priors` gives Newton's equations, `newton` solves them."""
