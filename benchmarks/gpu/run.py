"""Checks and benchmarks everything on a GPU in under 8 minutes, and writes a results file.

First, tests and compilations share all cores. Then, with the machine quiet, one process at a time
times what it prepared. A peer that has not compiled by then is left out, and the table says so.
"""

from __future__ import annotations

import argparse
import collections
import json
import multiprocessing
import os
import platform
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import gpu_worker
import torch
import triton
from checkout import ROOT
from gpu_workloads import OPS, REHEARSAL, WORKLOADS, Workload

PREPARING_SHARE = 0.62
OUR_PROCESSES = 4
PEERS = "eager", "compiled"
ON_GPU = "tests/gpu/test_triton_on_gpu.py"
TEST_PATHS = [
    ON_GPU,
    "tests/gpu/test_triton_executor.py",
    "tests/gpu/test_triton_launch.py",
    "tests/gpu/test_triton_private.py",
    "tests/gpu/plan",
    "tests/gpu/kernels",
    "tests/ops/test_executors.py",
    "tests/ops/test_cases.py",
]
# The random blocks would compile for minutes, and the largest tensors need the GPU to themselves.
SHARED_TESTS = [*TEST_PATHS, "-n", "6", "-k", "triton and not random_blocks and not past_32_bit"]
LONE_TESTS = [ON_GPU, "-k", "past_32_bit"]
REHEARSED_TESTS = [*TEST_PATHS, "-k", "triton and frozen_chain"]

Results = dict[str, dict[str, dict[str, Any]]]
"""Findings by workload and side."""


def assignments(workloads: Sequence[Workload], rehearse: bool) -> list[tuple[str, list[Workload]]]:
    """Each process's side and workloads. torch.compile takes minutes over a training step."""
    train, ops, freeze = (
        [work for work in workloads if work.kind == kind] for kind in ("train", "op", "freeze")
    )
    if rehearse:
        return [(side, list(workloads)) for side in ("ours", *PEERS)]
    jobs = [("ours", list(workloads[i::OUR_PROCESSES])) for i in range(OUR_PROCESSES)]
    jobs += [("eager", list(workloads)), ("ours channels-last", ops)]
    jobs += [("compiled", group) for group in (*([work] for work in train), ops, freeze)]
    return [(side, group) for side, group in jobs if group]


def collect(pipes: Sequence[Connection], deadline: float, results: Results) -> list[Connection]:
    """Files the findings that arrive, and returns the pipes whose phase ended in time."""
    busy, finished = list(pipes), []
    while busy and (left := deadline - time.monotonic()) > 0:
        ready = wait(busy, left)
        for pipe in [pipe for pipe in busy if pipe in ready]:
            try:
                message = pipe.recv()
            except EOFError:
                busy.remove(pipe)
                continue
            if message is None:
                busy.remove(pipe)
                finished.append(pipe)
            else:
                work, side, findings = message
                results[work].setdefault(side, {}).update(findings)
    return finished


def start_tests(chosen: Sequence[str], log: Any) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *chosen]
    return subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True)


def finish_tests(tests: subprocess.Popen[bytes], deadline: float) -> str:
    try:
        return "failed" if tests.wait(max(deadline - time.monotonic(), 0)) else "passed"
    except subprocess.TimeoutExpired:
        os.killpg(tests.pid, signal.SIGKILL)
        return "unfinished"


def run(workloads: Sequence[Workload], seconds: float, rehearse: bool) -> dict[str, Any]:
    start = time.monotonic()
    prepared_by = start + PREPARING_SHARE * seconds
    results: Results = {str(work): {} for work in workloads}
    context, processes = multiprocessing.get_context("spawn"), {}
    with tempfile.TemporaryFile("w+") as log:
        tests = start_tests(REHEARSED_TESTS if rehearse else SHARED_TESTS, log)
        try:
            for side, group in assignments(workloads, rehearse):
                pipe, theirs = context.Pipe()
                processes[pipe] = context.Process(
                    target=gpu_worker.serve, args=(side, group, theirs)
                )
                processes[pipe].start()
                theirs.close()
            ready = collect(list(processes), prepared_by, results)
            for pipe in processes.keys() - ready:
                processes[pipe].kill()
            outcomes = [finish_tests(tests, prepared_by)]
            for pipe in [pipe for pipe in processes if pipe in ready]:
                pipe.send("your turn")
                collect([pipe], start + seconds, results)
                processes[pipe].kill()
            if not rehearse:
                tests = start_tests(LONE_TESTS, log)
                outcomes.append(finish_tests(tests, start + seconds))
        finally:
            finish_tests(tests, 0)
            for process in processes.values():
                process.kill()
        log.seek(0)
        return {
            "machine": torch.cuda.get_device_name() if not rehearse else "interpreter (rehearsal)",
            "python": platform.python_version(),
            "torch": torch.__version__,
            "triton": triton.__version__,
            "seconds": round(time.monotonic() - start),
            "tests": next((outcome for outcome in outcomes if outcome != "passed"), "passed"),
            "test log": log.read(),
            "results": results,
        }


def gain(sides: dict[str, dict[str, Any]], measure: str) -> float | None:
    """The best peer's figure over ours."""
    peers = [sides[peer][measure] for peer in PEERS if measure in sides.get(peer, {})]
    ours = sides.get("ours", {}).get(measure)
    return min(peers) / ours if peers and ours else None


def is_sound(sides: dict[str, dict[str, Any]]) -> bool:
    ours = [found for side, found in sides.items() if side.startswith("ours")]
    return bool(ours) and all(f.get("correct") and "ms" in f and "error" not in f for f in ours)


def _cell(ratio: float | None, target: float | None) -> str:
    if ratio is None:
        return "-"
    return f"{ratio:.2f}x" + (f" (< {target})" if target and ratio < target else "")


def table(workloads: Sequence[Workload], results: Results) -> str:
    rows = [["workload", "correct", "faster", "in graphs", "less memory", "peers"], ["---"] * 6]
    op_gains = collections.defaultdict(list)
    for work in workloads:
        sides = results[str(work)]
        speeds = [gain(sides, measure) for measure in ("ms", "graph ms")]
        cells = [_cell(speed, work.speed_target) for speed in speeds]
        memory = _cell(gain(sides, "peak MB"), work.memory_target)
        peers = ", ".join(peer for peer in PEERS if "ms" in sides.get(peer, {}))
        rows.append([str(work), "yes" if is_sound(sides) else "NO", *cells, memory, peers])
        if work.name in OPS:
            op_gains[work.name, work.speed_target].append(speeds)
    for (name, target), pairs in op_gains.items():
        columns = zip(*pairs, strict=True)
        means = [None if None in gains else statistics.geometric_mean(gains) for gains in columns]
        rows.append([f"{name}, geometric mean", "", *(_cell(m, target) for m in means), "", ""])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu_results.json"))
    parser.add_argument("--only", default="", help="run the workloads whose label holds this text")
    parser.add_argument("--seconds", type=float, default=460, help="stop after this long")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes on the interpreter")
    options = parser.parse_args()
    if options.rehearse:
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    elif not torch.cuda.is_available():
        parser.error("there is no GPU; --rehearse runs on the interpreter")
    workloads = [
        w for w in (REHEARSAL if options.rehearse else WORKLOADS) if options.only in str(w)
    ]
    if not workloads:
        parser.error(f"no workload's label holds {options.only!r}")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    # There is already a process for each core.
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="2")

    report = run(workloads, options.seconds, options.rehearse)
    options.out.write_text(json.dumps(report, indent=1) + "\n")
    print(table(workloads, report["results"]))
    print(f"\n{report['machine']}: tests {report['tests']}; details are in {options.out}")
    sound = report["tests"] == "passed" and all(map(is_sound, report["results"].values()))
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
