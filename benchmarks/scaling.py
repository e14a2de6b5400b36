"""Time gaussx and its peers as n grows."""

from argparse import Namespace

from . import results, units, workloads
from .harness import QUICK, Effort, Row, attempt, measure

EFFORT = Effort(rounds=3, warm_s=0.1, timed_s=0.05)

PANELS = {  # title: (workload, its sizes, its sizes under --quick)
    "Dense GP": (workloads.dense_gp, (100, 300, 1000, 2000), (20, 60, 200)),
    "Low rank + diagonal, k = 64": (
        workloads.low_rank,
        (1000, 10_000, 100_000, 300_000),
        (200, 1000, 3000),
    ),
    "Kronecker + noise": (workloads.kronecker, (32, 100, 316, 1000), (10, 20, 50)),
    "Toeplitz": (workloads.toeplitz, (300, 1000, 5000, 20_000), (50, 200, 1000)),
}


def _measure(panel: str, size: int, effort: Effort) -> Row:
    workload = PANELS[panel][0](size)
    return measure(workload, effort) | {"panel": panel, "n": len(workload.inputs["y"])}


def run(args: Namespace) -> int:
    rows = {}
    for panel, (_, sizes, quick_sizes) in PANELS.items():
        for size in quick_sizes if args.quick else sizes:
            row = attempt(_measure, panel, size, QUICK if args.quick else EFFORT)
            rows[f"{panel}, size {size}"] = row
            figures = row.get("contenders", {}).items()
            times = "; ".join(f"{name} {units.seconds(x['median_s'])}" for name, x in figures)
            print(f"{row.get('name', f'{panel}, {size}')}: {row.get('error', times)}", flush=True)
    results.save(args.results, "scaling", rows)
    return results.failures(rows)
