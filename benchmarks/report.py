"""Write the saved results into performance.md, and draw scaling.png beside it.

A table goes between `<!-- benchmark:NAME -->` and `<!-- /benchmark:NAME -->`, for each NAME in
TABLES whose markers are on the page. The rest of the page is left alone. The README beside
the docs gets the headline in the same way.
"""

import re
import statistics
from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import Any

from . import figure, limits, peers, results, sweep, units
from .harness import PARITY, Row

WORST = 10
"""How many of the cases that the sweep loses are listed, for each run."""

HEADLINE = (
    *("dense", "small4", "low_rank", "kronecker", "toeplitz", "grid", "grid_value"),
    *("classifier", "kalman", "kalman_gradient", "matern", "matrix_free"),
)
"""The rows of `peers` that the README repeats."""

Runs = dict[str, dict[str, Any]]


def _label(run: dict[str, Any]) -> str:
    env = run["environment"]
    device = "" if env["backend"] == "cpu" else f" on {env['device']}"
    return f"JAX {env['versions']['jax']}{device}"


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([str(cell).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _environment(runs: Runs) -> str:
    def line(label: str, env: dict[str, Any]) -> list[str]:
        versions = ", ".join(f"{name} {v}" for name, v in env["versions"].items() if v)
        return [label, f"{env['processor']}, {env['cores']} cores", env["python"], versions]

    return _table(["Run", "Processor", "Python", "Libraries"], map(line, runs, runs.values()))


def _headline_cell(row: Row | None) -> str:
    if row is None or "error" in row:
        return "**failed**" if row else units.BLANK
    ours, *others = row["contenders"].items()
    if not others:
        return units.seconds(ours[1]["median_s"])
    name, fastest = min(others, key=lambda item: item[1]["median_s"])
    return f"{units.seconds(ours[1]['median_s'])}: {units.times(fastest['speedup'])} {name}"


def _headline(runs: Runs) -> str:
    """One line for each workload: the time of gaussx, and its speed-up over the fastest peer."""
    names = {key: row.get("name", key) for rows in runs.values() for key, row in rows.items()}
    lines = (
        [names[key].partition(" (")[0], *(_headline_cell(rows.get(key)) for rows in runs.values())]
        for key in HEADLINE
        if key in names
    )
    return _table(["Workload", *runs], lines)


def _peer_lines(key: str, row: Row) -> Iterable[list[str]]:
    if "error" in row:
        yield [key, f"**failed**: {row['error']}", *[""] * 6]
    for name, x in row.get("contenders", {}).items():
        ours, verdict = name == "gaussx", peers.verdict(x)
        yield [
            row["name"] if ours else "",
            name,
            units.seconds(x["median_s"]),
            "" if ours else units.times(x["speedup"]),
            "" if ours else f"{x['target']:.2g}×",
            verdict if verdict in ("", "met") else f"**{verdict}**",
            units.seconds(x["compile_s"]),
            units.megabytes(x["peak_bytes"]),
        ]


def _peers(runs: Runs) -> str:
    header = "Workload", "Contender", "Median", "Speed-up", "Target", "Result", "Compile", "Memory"
    parts = []
    for label, rows in runs.items():
        lines = (line for key, row in rows.items() for line in _peer_lines(key, row))
        parts += [f"**{label}**", _table(header, lines)]
    note = (
        "The speed-up is the peer's time over that of gaussx. Compile time includes tracing. "
        "Memory is XLA's plan for arguments, results and temporaries. "
        f"PyTorch and SciPy have neither figure ({units.BLANK})."
    )
    return "\n\n".join([*parts, note])


def _limits(runs: Runs) -> str:
    def cell(row: Row | None) -> str:
        if row is None:
            return units.BLANK
        return f"**{limits.figure(row)}** (over)" if limits.is_over(row) else limits.figure(row)

    lines = []
    for kind, (title, limit, unit) in limits.LIMITS.items():
        found = [{k: r for k, r in rows.items() if r["kind"] == kind} for rows in runs.values()]
        shown = [(k, r) for rows in found for k, r in rows.items()]
        if kind == "eager":  # There are dozens, so show the slowest and any that are over.
            slowest = [max(rows.values(), key=lambda r: r.get("value", 0)) for rows in found]
            shown = [(k, r) for k, r in shown if r in slowest or limits.is_over(r)]
            title = f"{title}, the slowest of {len(found[0])}"
        for i, (key, row) in enumerate(dict(shown).items()):
            first = [title, unit(limit)] if i == 0 else ["", ""]
            lines.append([*first, row["case"], *(cell(rows.get(key)) for rows in found)])
    return _table(["Measure", "Limit", "Case", *runs], lines)


def _sweep_summary(name: str, rows: list[Row]) -> list[Any]:
    ratios = [sweep.speedup(row) for row in rows if "error" not in row]
    spread = [units.times(f(ratios) if ratios else None) for f in (min, statistics.median, max)]
    return [name, len(rows), *spread, sum(r < PARITY for r in ratios), len(rows) - len(ratios)]


def _sweep_loss(name: str, row: Row) -> list[str]:
    if "error" in row:
        return [name, "", "", f"**failed**: {row['error']}"]
    return [name, *sweep.timings(row), units.times(sweep.speedup(row))]


def _sweep(runs: Runs) -> str:
    header = "Structure", "Cases", "Worst", "Median", "Best", "Over 10% slower", "Failed"
    parts = []
    for label, rows in runs.items():
        groups: dict[str, list[Row]] = {}
        for row in rows.values():
            groups.setdefault(row["structure"], []).append(row)
        groups["all"] = list(rows.values())
        summary = _table(header, map(_sweep_summary, groups, groups.values()))
        parts += [f"**{label}**: speed-up over the formula written by hand", summary]
        ranked = sorted(rows.items(), key=lambda item: sweep.speedup(item[1]))
        lost = [_sweep_loss(name, row) for name, row in ranked if sweep.speedup(row) < PARITY]
        if lost:
            title = f"Lost cases: the worst {WORST}" if len(lost) > WORST else "Lost cases"
            parts.append(_table([title, "gaussx", "By hand", "Speed-up"], lost[:WORST]))
    return "\n\n".join(parts)


TABLES = {  # marker: (the section of the results that it shows, its table)
    "environment": ("environment", _environment),
    "peers": ("peers", _peers),
    "limits": ("limits", _limits),
    "sweep": ("sweep", _sweep),
}


def _marked(name: str, body: str = "") -> str:
    return f"<!-- benchmark:{name} -->\n\n{body}\n\n<!-- /benchmark:{name} -->"


def _between(name: str) -> re.Pattern[str]:
    return re.compile(f"<!-- benchmark:{name} -->.*?<!-- /benchmark:{name} -->", re.DOTALL)


def run(args: Namespace) -> int:
    saved = results.load(args.results)
    if not saved:
        raise SystemExit(f"No results in {args.results}. Run a benchmark first.")

    def section(name: str) -> Runs:
        return {_label(run): run[name] for run in saved if run.get(name)}

    args.docs.mkdir(parents=True, exist_ok=True)
    readme = args.docs.parent / "README.md"
    if readme.exists() and (runs := section("peers")):
        table = _marked("headline", _headline(runs))
        readme.write_text(
            _between("headline").sub(lambda _: table, readme.read_text("utf-8")), "utf-8"
        )
    page = args.docs / "performance.md"
    text = page.read_text("utf-8") if page.exists() else "\n\n".join(map(_marked, TABLES)) + "\n"
    for name, (source, table) in TABLES.items():
        old = _between(name).search(text)
        if old and (runs := section(source)):
            text = text[: old.start()] + _marked(name, table(runs)) + text[old.end() :]
            print(f"{page}: wrote {name}")
        else:
            print(f"{page}: skipped {name}, which has no {'results' if old else 'markers'}")
    page.write_text(text, "utf-8")

    curves = {
        label: [row for row in rows.values() if "error" not in row]
        for label, rows in section("scaling").items()
    }
    if any(curves.values()):
        figure.draw(curves, args.docs / "scaling.png")
        print(f"{args.docs / 'scaling.png'}: drawn")
    return 0
