"""Results on disk: one JSON file for each JAX version and backend."""

import json
import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

from .harness import Row

FOLDER = Path("build/benchmarks")
LIBRARIES = (
    *("gaussx", "jax", "jaxlib", "lineax", "numpy", "scipy"),
    *("numpyro", "torch", "gpytorch", "linear_operator", "sparsax", "scikit-learn"),
    *("statsmodels", "dynamax", "celerite2", "tinygp"),
)


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


def environment() -> dict[str, Any]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "processor": _processor(),
        "cores": cores,
        "backend": jax.default_backend(),
        "device": jax.devices()[0].device_kind,
        "python": platform.python_version(),
        "versions": {library: _version(library) for library in LIBRARIES},
    }


def save(folder: Path, section: str, rows: dict[str, Row], *, merge: bool = False) -> None:
    """Replace a section, or with `merge` only the given rows of it."""
    path = folder / f"jax-{jax.__version__}-{jax.default_backend()}.json"
    run = {"environment": environment()}
    if path.exists():
        earlier = json.loads(path.read_text())
        if earlier["environment"] == run["environment"]:
            run = earlier
        else:
            kept = path.replace(path.with_suffix(".old"))
            print(f"The hardware or a library has changed. Earlier results are now in {kept}.")
    run[section] = run.get(section, {}) | rows if merge else rows
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(run, indent=1) + "\n")


def load(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(path.read_text()) for path in sorted(folder.glob("jax-*.json"))]


def failures(rows: dict[str, Row]) -> int:
    return sum("error" in row for row in rows.values())
