"""Benchmarks for gaussx. With no command: peers, limits, scaling, then report."""

import argparse
import os
from pathlib import Path

import jax
import jax.numpy as jnp

from . import limits, peers, report, results, scaling, sweep


def parser() -> argparse.ArgumentParser:
    # Suppressed defaults let these options stand before or after the command.
    common = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    common.add_argument("--quick", action="store_true", help="small sizes, to check the code")
    common.add_argument("--results", type=Path, help="JSON folder (build/benchmarks[/quick])")
    common.add_argument("--docs", type=Path, help="folder of performance.md (docs)")
    top = argparse.ArgumentParser("python -m benchmarks", description=__doc__, parents=[common])
    commands = top.add_subparsers(dest="command")
    for module in (peers, limits, scaling, sweep, report):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__.splitlines()[0], parents=[common])
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
        command.set_defaults(steps=[module])
    return top


def configure_jax() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_enable_compilation_cache", False)
    jax.config.update("jax_default_matmul_precision", "highest")  # As gaussx asks for itself.
    # Loading the compiler and LAPACK would otherwise be charged to the first contender.
    jnp.linalg.cholesky(jnp.eye(2)).block_until_ready()


def main() -> None:
    defaults = argparse.Namespace(quick=False, results=None, docs=None, names=[])
    args = parser().parse_args(namespace=defaults)
    args.results = args.results or (results.FOLDER / "quick" if args.quick else results.FOLDER)
    args.docs = args.docs or (args.results if args.quick else Path("docs"))
    configure_jax()
    steps = args.steps if args.command else [peers, limits, scaling, report]
    failures = sum(step.run(args) for step in steps)
    if failures:
        raise SystemExit(f"{failures} case(s) raised or disagreed.")


if __name__ == "__main__":
    main()
