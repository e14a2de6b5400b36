"""Time gaussx beside other libraries on the headline workloads."""

from argparse import ArgumentParser, Namespace
from functools import partial

from . import latent, matrix_free, probabilistic, results, state_space, units, workloads
from .harness import QUICK, Effort, Row, attempt, measure

EFFORT = Effort(rounds=7, warm_s=0.25, timed_s=0.3)

ROWS = {  # name: (workload, its size, its size under --quick)
    "dense": (workloads.dense_gp, 3000, 150),
    "small2": (partial(workloads.small_gaussians, d=2, target=20), 100_000, 200),
    "small4": (partial(workloads.small_gaussians, d=4, target=12), 100_000, 200),
    "small8": (partial(workloads.small_gaussians, d=8, target=2), 100_000, 200),
    "low_rank": (workloads.low_rank, 100_000, 1000),
    "kronecker": (workloads.kronecker, 400, 30),
    "toeplitz": (workloads.toeplitz, 20_000, 300),
    "logdet": (workloads.dense_logdet, 2000, 100),
    "kl": (workloads.dense_kl, 2000, 100),
    "factorize": (workloads.reused_factor, 2000, 100),
    "series": (workloads.series_precision, 1_000_000, 200),
    **latent.ROWS,
    **state_space.ROWS,
    **matrix_free.ROWS,
    **probabilistic.ROWS,
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(ROWS)} (all)")


def verdict(figures: Row) -> str:
    if "speedup" not in figures:
        return ""
    if figures["speedup"] >= figures["target"]:
        return "met"
    return "missed" if figures["speedup"] >= 1 else "lost"


def _measure(name: str, quick: bool) -> Row:
    workload, size, quick_size = ROWS[name]
    return measure(workload(quick_size), QUICK) if quick else measure(workload(size), EFFORT)


def _show(name: str, row: Row) -> None:
    print(f"{name}: {row.get('error') or row['name']}", flush=True)
    for contender, x in row.get("contenders", {}).items():
        line = (
            f"  {contender:18}{units.seconds(x['median_s']):>10}"
            f"   compile {units.seconds(x['compile_s']):>8}"
            f"   peak {units.megabytes(x['peak_bytes']):>10}"
        )
        if "speedup" in x:
            line += f"{units.times(x['speedup']):>9}, target {x['target']:.2g}×: {verdict(x)}"
        print(line, flush=True)


def run(args: Namespace) -> int:
    if unknown := [name for name in args.names if name not in ROWS]:
        raise SystemExit(f"No row named {', '.join(unknown)}. The rows are {', '.join(ROWS)}.")
    rows = {}
    for name in args.names or ROWS:
        rows[name] = attempt(_measure, name, args.quick)
        _show(name, rows[name])
    results.save(args.results, "peers", rows, merge=bool(args.names))
    return results.failures(rows)
