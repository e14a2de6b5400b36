"""Time every public function on every structure against the same formula written by hand.

With no filter it runs each pair of structure and function once, in a mode, size and dtype that
vary from pair to pair. With filters it runs every case that they match.
"""

import itertools
import random
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from . import results, units
from .by_hand import Spectral
from .contenders import eager, jax_gradient, jitted
from .formulas import FORMULAS
from .harness import (
    PARITY,
    QUICK,
    Contender,
    Effort,
    Inputs,
    Outputs,
    Peer,
    Row,
    Workload,
    attempt,
    measure,
)
from .structures import SIZES, STRUCTURES

EFFORT = Effort(rounds=3, warm_s=0.03, timed_s=0.05)
TOLERANCE = {"float64": 1e-7, "float32": 1e-2}
BATCH = {"tiny": 256, "middle": 8, "large": 2}
AXES = {
    "structure": tuple(STRUCTURES),
    "function": tuple(FORMULAS),
    "mode": ("eager", "jit", "grad", "vmap"),
    "size": SIZES,
    "dtype": tuple(TOLERANCE),
}
COVARIANCES = ("K", "Q")
HAND = "JAX by hand"


class Case(NamedTuple):
    structure: str
    function: str
    mode: str
    size: str
    dtype: str


def add_arguments(parser: ArgumentParser) -> None:
    for axis, choices in AXES.items():
        parser.add_argument(f"--{axis}", nargs="+", choices=choices)
    parser.add_argument("--seed", type=int, default=0, help="picks the subset run with no filter")


def _has_hand_form(case: Case) -> bool:
    method, form = FORMULAS[case.function].method, STRUCTURES[case.structure].by_hand
    # The eigenvalue gaps of a large factor are too small to differentiate `eigh` in float32.
    if issubclass(form, Spectral) and case[2:] == ("grad", "large", "float32"):
        return False
    return method is None or hasattr(form, method)


def _may_deadlock(case: Case) -> bool:
    """Older JAX can hang on a CPU when two batched LAPACK calls run at once."""
    batched = case.mode == "vmap" or case.structure == "stacked"
    two_at_once = case.function == "kl" or case.structure.startswith("kronecker")
    return batched and two_at_once and case.size != "tiny" and jax.__version_info__ < (0, 12, 2)


def _spread(sizes: tuple[str, ...], seed: int) -> list[Case]:
    # A large case costs several small ones, so it is drawn half as often.
    sizes = (*sizes, *(size for size in sizes if size != "large"))
    settings = list(itertools.product(AXES["mode"], sizes, AXES["dtype"]))
    random.Random(seed).shuffle(settings)
    pairs = itertools.product(STRUCTURES, FORMULAS)
    return [Case(*pair, *setting) for pair, setting in zip(pairs, itertools.cycle(settings))]


def _inputs(case: Case) -> Inputs:
    """One flat dictionary, in which "K.U" is the parameter U of the covariance K."""
    structure, formula = STRUCTURES[case.structure], FORMULAS[case.function]
    rng, shape = np.random.default_rng(0), structure.shape(case.size)

    def draw() -> Inputs:
        inputs = formula.data(rng, structure.order(shape))
        for name in COVARIANCES:
            if name in formula.needs:
                inputs |= {f"{name}.{k}": x for k, x in structure.parameters(rng, *shape).items()}
        return {k: x.astype(case.dtype) if x.dtype.kind == "f" else x for k, x in inputs.items()}

    if case.mode != "vmap":
        return draw()
    return jax.tree.map(lambda *xs: np.stack(xs), *(draw() for _ in range(BATCH[case.size])))


def _contender(
    case: Case, inputs: Inputs, build: Callable[..., Any], formula: Callable[..., Any]
) -> Contender:
    # Names are resolved here, so that eager timings do not include the search for them.
    needs = FORMULAS[case.function].needs
    fields = {name: {k[2:]: k for k in inputs if k.startswith(f"{name}.")} for name in COVARIANCES}

    def outputs(**given: Any) -> Outputs:
        args = [
            build(**{p: given[k] for p, k in fields[name].items()})
            if name in fields
            else given[name]
            for name in needs
        ]
        result = formula(*args)
        if isinstance(result, tuple):
            return dict(zip(("mean", "variance"), result, strict=True))
        return {"result": result}

    def loss(**given: Any) -> Any:
        return sum((x**2).sum() for x in outputs(**given).values())

    if case.mode == "grad":
        return jax_gradient(loss, [k for k, x in inputs.items() if x.dtype.kind == "f"])
    if case.mode == "eager":
        return eager(outputs)
    return jitted(jax.vmap(outputs) if case.mode == "vmap" else outputs)


def _measure(case: Case, effort: Effort) -> Row:
    structure, formula, inputs = STRUCTURES[case.structure], FORMULAS[case.function], _inputs(case)
    workload = Workload(
        " ".join(case),
        inputs,
        _contender(case, inputs, structure.operator, formula.gaussx),
        {HAND: Peer(_contender(case, inputs, structure.by_hand, formula.by_hand))},
        symmetric=[f"{name}.{k}" for name in COVARIANCES for k in structure.symmetric],
        tolerance=None if formula.random else TOLERANCE[case.dtype],
    )
    return measure(workload, effort)


def speedup(row: Row) -> float:
    """The time by hand over that of gaussx. A failure counts as zero, so that it sorts first."""
    return 0.0 if "error" in row else row["contenders"][HAND]["speedup"]


def timings(row: Row) -> list[str]:
    return [units.seconds(row["contenders"][name]["median_s"]) for name in ("gaussx", HAND)]


def _line(row: Row) -> str:
    case = "{structure:16}{function:24}{mode:6}{size:7}{dtype:8}".format(**row)
    if "error" in row:
        return f"{'FAILED':>8}  {case}{row['error']}"
    ours, hand = timings(row)
    return f"{units.times(speedup(row)):>8}  {case}{ours:>9}, by hand {hand:>9}"


def _rank(title: str, rows: dict[str, Row], count: int | None = None) -> None:
    ranked = sorted(rows.values(), key=speedup)[:count]
    print(f"\n{title}", *map(_line, ranked), "", sep="\n", flush=True)


def run(args: Namespace) -> int:
    axes = AXES | {"size": ("tiny",)} if args.quick else AXES
    filters = {axis: chosen for axis in AXES if (chosen := getattr(args, axis))}
    if filters:
        cases = list(itertools.starmap(Case, itertools.product(*(axes | filters).values())))
    else:
        cases = _spread(axes["size"], args.seed)
    cases = [case for case in cases if _has_hand_form(case) and not _may_deadlock(case)]
    print(f"{len(cases)} cases. A ratio is the time by hand over that of gaussx.", flush=True)

    rows = {}
    for done, case in enumerate(cases, 1):
        row = case._asdict() | attempt(_measure, case, QUICK if args.quick else EFFORT)
        rows[" ".join(case)] = row
        print(_line(row), flush=True)
        if done % 20 == 0 and done < len(cases):
            _rank(f"The worst after {done} of {len(cases)}:", rows, 5)
    _rank("All, worst first:", rows)
    behind = sum(0 < speedup(row) < PARITY for row in rows.values())
    print(f"{behind} of {len(rows)} are more than 10% slower than by hand.")
    results.save(args.results, "sweep", rows, merge=bool(filters))
    return results.failures(rows)
