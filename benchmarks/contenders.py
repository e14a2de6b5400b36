"""Turn a function of named arrays into a contender, for JAX, PyTorch or NumPy."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .harness import Contender, Inputs, Outputs, Ready, gradient_key


def with_gradient(fn: Callable[..., Any], wrt: Sequence[str]) -> Callable[..., Outputs]:
    """The value of a scalar JAX function, and its gradient in the inputs named in `wrt`."""

    def outputs(**inputs: Any) -> Outputs:
        moving = {name: inputs[name] for name in wrt}
        value, gradients = jax.value_and_grad(lambda moving: fn(**inputs | moving))(moving)
        return {"value": value} | {gradient_key(name): gradients[name] for name in wrt}

    return outputs


def compile_cold(fn: Callable[..., Any], inputs: Inputs) -> tuple[Any, float]:
    """`fn` compiled for `inputs`, and the seconds that tracing and compiling took."""
    jax.clear_caches()  # Or inner jitted functions would reuse the traces of an earlier case.
    start = time.perf_counter()
    executable = jax.jit(fn).lower(**inputs).compile()
    return executable, time.perf_counter() - start


def peak_bytes(executable: Any) -> int | None:
    """Arguments, results and temporaries, as XLA plans them. LAPACK's workspace is not in it."""
    plan = executable.memory_analysis()
    if plan is None:
        return None
    held = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return held + plan.temp_size_in_bytes


def jitted(fn: Callable[..., Outputs]) -> Contender:
    def prepare(inputs: Inputs) -> Ready:
        inputs = jax.block_until_ready(jax.device_put(inputs))
        executable, seconds = compile_cold(fn, inputs)
        return Ready(
            lambda: jax.block_until_ready(executable(**inputs)), seconds, peak_bytes(executable)
        )

    return prepare


def eager(fn: Callable[..., Outputs]) -> Contender:
    def prepare(inputs: Inputs) -> Ready:
        inputs = jax.device_put(inputs)
        return Ready(lambda: jax.block_until_ready(fn(**inputs)))

    return prepare


def jax_gradient(fn: Callable[..., Any], wrt: Sequence[str]) -> Contender:
    return jitted(with_gradient(fn, wrt))


def torch_device() -> str:
    """The GPU if both libraries have one, so that they race on the same hardware."""
    import torch

    return "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"


def torch_gradient(fn: Callable[..., Any], wrt: Sequence[str]) -> Contender:
    def prepare(inputs: Inputs) -> Ready:
        import torch

        device = torch_device()
        tensors = {
            name: torch.tensor(x, device=device, requires_grad=name in wrt)
            for name, x in inputs.items()
        }

        def call() -> Outputs:
            value = fn(**tensors)
            gradients = torch.autograd.grad(value, [tensors[name] for name in wrt])
            if device == "cuda":
                torch.cuda.synchronize()
            return {"value": value} | dict(zip(map(gradient_key, wrt), gradients, strict=True))

        return Ready(call, to_numpy=lambda x: x.detach().cpu().numpy())

    return prepare


def on_host(fn: Callable[..., Outputs]) -> Contender:
    return lambda inputs: Ready(lambda: fn(**inputs))
