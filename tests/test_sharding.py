"""Arrays split by rows give one device's results, and each device holds only its share.

The number of devices is fixed when JAX starts, so `sharding_worker.py` runs the cases in other
processes, on virtual CPU devices, whatever backend this one has.
"""

import os
import pickle
import socket
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import sharding_worker
from sharding_worker import ACROSS_PROCESSES, CASES


def run_workers(folder, *arguments):
    """Start one worker for each list of arguments, all at once, and give their results."""
    env = {key: value for key, value in os.environ.items() if "_proxy" not in key.lower()}
    env["JAX_PLATFORMS"] = "cpu"
    outputs = [folder / f"{len(arguments)}-{i}.pickle" for i in range(len(arguments))]
    with ExitStack() as stack:
        workers = []
        for output, rest in zip(outputs, arguments, strict=True):
            command = [sys.executable, sharding_worker.__file__, output, *map(str, rest)]
            workers.append(stack.enter_context(subprocess.Popen(command, env=env)))
            stack.callback(workers[-1].kill)
        for worker in workers:
            assert worker.wait(timeout=600) == 0
    return [pickle.loads(output.read_bytes()) for output in outputs]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def check(run, single, case):
    assert run["results"].keys() == single["results"].keys()
    for key, expected in single["results"].items():
        tolerance = 1e-10 * abs(expected).max()
        np.testing.assert_allclose(
            run["results"][key], expected, rtol=0, atol=tolerance, equal_nan=False, err_msg=key
        )
    assert 0 < run["largest message"] <= case.largest_message
    assert run["largest array"] < 0.26 * single["largest array"]
    assert run["bytes"] < case.memory * single["bytes"]
    assert not run["whole"], "These results should be split, as the arguments are."


def test_four_devices_and_two_processes_match_one_device(tmp_path, subtests):
    """One test, so that a parallel run of the suite starts the workers only once."""
    (runs,) = run_workers(tmp_path, [])
    port = free_port()
    ranks = run_workers(tmp_path, [port, 0], [port, 1])
    for name, case in CASES.items():
        found = {layout: runs[name, layout] for layout in case.layouts}
        if name in ACROSS_PROCESSES:
            found |= {f"process {i}": rank[name, "explicit"] for i, rank in enumerate(ranks)}
        for layout, run in found.items():
            with subtests.test(f"{name}, {layout}"):
                check(run, runs[name, "single"], case)
