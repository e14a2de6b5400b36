"""Check that the contenders of a workload agree, then time them in turn."""

import statistics
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Inputs = dict[str, Any]
Outputs = dict[str, Any]
Row = dict[str, Any]

PARITY = 1 / 1.1
"""The speed-up at which gaussx takes 10% longer than the other contender."""


@dataclass(frozen=True)
class Ready:
    """A contender with its inputs on the device. `call` returns once the results exist."""

    call: Callable[[], Outputs]
    compile_s: float | None = None
    peak_bytes: int | None = None
    to_numpy: Callable[[Any], np.ndarray] = np.asarray


Contender = Callable[[Inputs], Ready]


@dataclass(frozen=True)
class Peer:
    """A contender, and the least speed-up over it that gaussx aims for."""

    contender: Contender
    target: float = PARITY


@dataclass(frozen=True)
class Workload:
    """One computation, done by gaussx and by its peers.

    Each output of a peer must match that of gaussx to `tolerance` in relative norm, or in shape
    alone if that is None. Libraries lay out the gradient in a symmetric matrix differently, so
    for the inputs named in `symmetric` only its symmetric part is compared.

    Where the contenders only estimate, `reference` gives the exact outputs, and the row's name
    then holds each one's errors. A workload with slow calls may set its own `effort`.
    """

    name: str
    inputs: Inputs
    gaussx: Contender
    peers: dict[str, Peer] = field(default_factory=dict)
    symmetric: Collection[str] = ()
    tolerance: float | None = 1e-7
    reference: Callable[..., Outputs] | None = None
    effort: "Effort | None" = None


@dataclass(frozen=True)
class Effort:
    """In each round, a contender is warmed up for `warm_s`, then timed for at least `timed_s`."""

    rounds: int
    warm_s: float
    timed_s: float


QUICK = Effort(rounds=2, warm_s=0.002, timed_s=0.002)
SLOW_S = 1.0
"""A call this long gains nothing from warm caches, so a pause stands in for its warm-up."""


class Disagreement(Exception):
    """A peer and gaussx gave different answers."""


def gradient_key(name: str) -> str:
    return f"gradient in {name}"


def _check(workload: Workload, peer: str, ours: Outputs, theirs: Outputs) -> None:
    symmetric = set(map(gradient_key, workload.symmetric))
    for key, b in theirs.items():
        a = ours[key]
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            raise Disagreement(f"{key}: gaussx {a.dtype}{a.shape}, {peer} {b.dtype}{b.shape}")
        for name, x in (("gaussx", a), (peer, b)):
            if not np.isfinite(x).all():
                raise Disagreement(f"{key}: not finite in {name}")
        if key in symmetric:
            a, b = a + a.mT, b + b.mT
        error, size = np.linalg.norm(a - b), np.linalg.norm(b)
        if workload.tolerance is not None and error > workload.tolerance * size:
            raise Disagreement(f"{key}: {peer} differs by {error:.1e} in a norm of {size:.1e}")


def _errors(outputs: Outputs, exact: Outputs) -> str:
    """The relative errors of the value and of the gradient."""

    def error(keys: list[str]) -> float:
        a, b = (np.hstack([x[key] for key in keys]) for x in (outputs, exact))
        return float(np.linalg.norm(a - b) / np.linalg.norm(b))

    return f"{error(['value']):.1e} and {error([key for key in exact if key != 'value']):.1e}"


def _repeat(call: Callable[[], Any], seconds: float) -> list[float]:
    times, end = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def time_in_turn(calls: dict[str, Callable[[], Any]], effort: Effort) -> dict[str, list[float]]:
    """The median time of each call in each round. Taking turns spreads machine drift evenly."""
    medians: dict[str, list[float]] = {name: [] for name in calls}
    names = list(calls)
    for _ in range(effort.rounds):
        for name in names:
            # The thread pool of the last contender spins for a while after its work is done.
            if medians[name] and medians[name][-1] > SLOW_S:
                time.sleep(effort.warm_s)
            elif effort.warm_s:
                _repeat(calls[name], effort.warm_s)
            medians[name].append(statistics.median(_repeat(calls[name], effort.timed_s)))
        names = [*names[1:], names[0]]
    return medians


def measure(workload: Workload, effort: Effort) -> Row:
    """The figures of each contender. `speedup` is the time of a peer over that of gaussx."""
    ready = {"gaussx": workload.gaussx(workload.inputs)}
    ready |= {name: peer.contender(workload.inputs) for name, peer in workload.peers.items()}

    def answer(name: str) -> Outputs:
        return {key: ready[name].to_numpy(x) for key, x in ready[name].call().items()}

    ours = answer("gaussx")
    exact = workload.reference and workload.reference(**workload.inputs)
    errors = [f"gaussx {_errors(ours, exact)}"] if exact else []
    for name in workload.peers:
        theirs = answer(name)
        _check(workload, name, ours, theirs)
        errors += [f"{name} {_errors(theirs, exact)}"] if exact else []
        del theirs
    del ours

    rounds = time_in_turn({name: r.call for name, r in ready.items()}, workload.effort or effort)
    figures = {
        name: {
            "median_s": statistics.median(rounds[name]),
            "rounds_s": rounds[name],
            "compile_s": r.compile_s,
            "peak_bytes": r.peak_bytes,
        }
        for name, r in ready.items()
    }
    for name, peer in workload.peers.items():
        speedup = figures[name]["median_s"] / figures["gaussx"]["median_s"]
        figures[name] |= {"speedup": speedup, "target": peer.target}
    note = f" (errors of value and gradient: {', '.join(errors)})" if errors else ""
    return {"name": workload.name + note, "contenders": figures}


def attempt(compute: Callable[..., Row], *args: Any) -> Row:
    """`compute(*args)`, or a row that holds its error, so that one case cannot stop the rest."""
    try:
        return compute(*args)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        return {"error": f"{type(error).__name__}: {first_line[:300]}"}
