"""Checks and benchmarks everything on a GPU in under 10 minutes, the most important first.

Tests and compilations share all cores. Whenever a job is ready, the rest are paused while it is
timed. Each result is written as it comes, so a run that is cut short keeps what it has.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import json
import os
import platform
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gpu_worker
import torch
import triton
from checkout import ROOT
from gpu_schedule import Job, Lane, Schedule, signal_group
from gpu_workloads import OPS, REHEARSAL, WORKLOADS, Workload

PEERS = "eager", "compiled"
ON_GPU = "tests/gpu/test_triton_on_gpu.py"
TEST_PATHS = [
    ON_GPU,
    "tests/trial",
    "tests/gpu/test_triton_executor.py",
    "tests/gpu/test_triton_launch.py",
    "tests/gpu/test_triton_private.py",
    "tests/gpu/plan",
    "tests/gpu/kernels",
    "tests/ops/test_executors.py",
    "tests/ops/test_cases.py",
]
# The random blocks would compile for minutes, and the largest tensors need the GPU to themselves.
SHARED_TESTS = [*TEST_PATHS, "-n", "4", "-k", "triton and not random_blocks and not past_32_bit"]
LONE_TESTS = [ON_GPU, "-k", "past_32_bit"]
REHEARSED_TESTS = [*TEST_PATHS, "-k", "triton and frozen_chain"]
JOBS_SHARE = 0.9
"""Of the time. The rest is for the last turn and the lone tests."""

Results = dict[str, dict[str, dict[str, Any]]]
"""Findings by workload and side."""


def lanes(workloads: Sequence[Workload], done: Results, rehearse: bool) -> list[Lane]:
    """torch.compile takes minutes over a training step, and must not hold up the other sides."""

    def missing(works: Sequence[Workload], *sides: str) -> list[Job]:
        jobs = (Job(work, side) for work in works for side in sides)
        return [job for job in jobs if not is_complete(done[str(job.work)].get(job.side, {}))]

    quick, compiled = missing(workloads, "ours", "eager"), missing(workloads, "compiled")
    if rehearse:
        return [Lane(quick, 1), Lane(compiled, 0)]
    quick += missing([work for work in workloads if work.kind == "op"], "ours channels-last")
    return [Lane(quick, 6), Lane(compiled, 6)]


def is_complete(findings: dict[str, Any]) -> bool:
    return "ms" in findings and "error" not in findings and findings.get("correct", True)


class Report:
    """The results file, which is whole at every moment, and the tests' log beside it."""

    def __init__(self, path: Path, machine: str, results: Results) -> None:
        self.path, self.results, self.start = path, results, time.monotonic()
        self.log = path.with_suffix(".log")
        versions = {"python": platform.python_version(), "torch": torch.__version__}
        self.facts = {"machine": machine, **versions, "triton": triton.__version__}
        self.tests = "unfinished"

    def write(self) -> None:
        seconds = round(time.monotonic() - self.start)
        whole = self.facts | {"seconds": seconds, "tests": self.tests, "results": self.results}
        draft = self.path.with_suffix(".draft")
        draft.write_text(json.dumps(whole, indent=1) + "\n")
        draft.replace(self.path)

    def add(self, job: Job, findings: dict[str, Any]) -> None:
        self.results[str(job.work)].setdefault(job.side, {}).update(findings)
        self.write()
        for name in findings.keys() & {"correct", "ms", "error"}:
            value = f"{findings[name]:.3f}" if name == "ms" else str(findings[name])
            print(f"{job.work}, {job.side}: {name} {value.splitlines()[-1][:200]}", flush=True)


def start_tests(chosen: Sequence[str], log: Path) -> subprocess.Popen[bytes]:
    """The log names each test as it ends, since the run may be stopped before pytest's summary."""
    command = [sys.executable, "-u", "-m", "pytest", "-v", "--tb=short", *chosen]
    with log.open("a") as file:
        return subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=file, process_group=0)


def finish_tests(tests: subprocess.Popen[bytes], deadline: float) -> str:
    try:
        return "failed" if tests.wait(max(deadline - time.monotonic(), 0)) else "passed"
    except subprocess.TimeoutExpired:
        tests.send_signal(signal.SIGINT)  # It then prints its failures so far.
        with contextlib.suppress(subprocess.TimeoutExpired):
            tests.wait(5)
        return "unfinished"
    finally:
        signal_group(tests.pid, signal.SIGKILL)


def run(lanes: Sequence[Lane], report: Report, seconds: float, rehearse: bool) -> None:
    deadline, outcomes = report.start + seconds, []
    if report.tests == "passed":
        return Schedule(gpu_worker.serve, report.add).run(lanes, JOBS_SHARE * seconds)
    tests = start_tests(REHEARSED_TESTS if rehearse else SHARED_TESTS, report.log)
    try:
        Schedule(gpu_worker.serve, report.add, [tests.pid]).run(lanes, JOBS_SHARE * seconds)
    except BaseException:
        signal_group(tests.pid, signal.SIGKILL)
        raise
    outcomes.append(finish_tests(tests, deadline))
    if not rehearse:
        outcomes.append(finish_tests(start_tests(LONE_TESTS, report.log), deadline))
    report.tests = min(outcomes, key=["failed", "unfinished", "passed"].index)


def gain(sides: dict[str, dict[str, Any]], measure: str) -> float | None:
    """The best peer's figure over ours."""
    peers = [sides[peer][measure] for peer in PEERS if measure in sides.get(peer, {})]
    ours = sides.get("ours", {}).get(measure)
    return min(peers) / ours if peers and ours else None


def verdict(sides: dict[str, dict[str, Any]]) -> str:
    """Whether our side is correct, and "-" if that is not known yet."""
    ours = [found for side, found in sides.items() if side.startswith("ours")]
    if any("error" in found or found.get("correct") is False for found in ours):
        return "NO"
    return "yes" if any(found.get("correct") for found in ours) else "-"


def _trial_cell(ours: dict[str, Any]) -> str:
    if "trial s" not in ours:
        return "-"
    return f"{ours['trial s']:.1f} s, {'plain' if ours['left to plain'] else 'fused'}"


def _cell(ratio: float | None, target: float | None) -> str:
    if ratio is None:
        return "-"
    return f"{ratio:.2f}x" + (f" (< {target})" if target and ratio < target else "")


def table(workloads: Sequence[Workload], results: Results) -> str:
    rows = [["workload", "correct", "faster", "in graphs", "less memory", "peers", "trial"]]
    rows.append(["---"] * len(rows[0]))
    op_gains = collections.defaultdict(list)
    for work in workloads:
        sides = results[str(work)]
        speeds = [gain(sides, measure) for measure in ("ms", "graph ms")]
        cells = [_cell(speed, work.speed_target) for speed in speeds]
        memory = _cell(gain(sides, "peak MB"), work.memory_target)
        peers = ", ".join(peer for peer in PEERS if "ms" in sides.get(peer, {}))
        trial = _trial_cell(sides.get("ours", {}))
        rows.append([str(work), verdict(sides), *cells, memory, peers, trial])
        if work.name in OPS:
            op_gains[work.name, work.speed_target].append(speeds)
    for (name, target), pairs in op_gains.items():
        columns = zip(*pairs, strict=True)
        means = [None if None in gains else statistics.geometric_mean(gains) for gains in columns]
        rows.append([f"{name}, geometric mean", "", *(_cell(m, target) for m in means), *[""] * 3])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu_results.json"))
    parser.add_argument("--only", default="", help="run the workloads whose label holds this text")
    parser.add_argument("--seconds", type=float, default=560, help="stop after about this long")
    parser.add_argument("--resume", type=Path, help="an earlier results file, to go on from")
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
    machine = "interpreter (rehearsal)" if options.rehearse else torch.cuda.get_device_name()
    report = Report(options.out, machine, {str(work): {} for work in workloads})
    if options.resume:
        earlier = json.loads(options.resume.read_text())
        if changed := [name for name, fact in report.facts.items() if earlier[name] != fact]:
            parser.error(f"{options.resume} is from another {changed[0]}: {earlier[changed[0]]}")
        report.tests = "passed" if earlier["tests"] == "passed" else report.tests
        report.results |= earlier["results"]
    planned = lanes(workloads, report.results, options.rehearse)
    for job in (job for lane in planned for job in lane.jobs):
        report.results[str(job.work)].pop(job.side, None)
    report.write()
    report.log.write_text("")
    # There is already a process for each core.
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="2")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that no process stays paused.

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SDC_KERNELS_CACHE"] = scratch  # No earlier run's trials count.
        run(planned, report, options.seconds, options.rehearse)
    report.write()
    print(f"\n{table(workloads, report.results)}")
    print(f"\n{machine}: tests {report.tests}; details are in {options.out} and {report.log}")
    timed = [report.results[str(work)] for work in workloads]
    sound = all(verdict(sides) == "yes" and is_complete(sides.get("ours", {})) for sides in timed)
    return 0 if sound and report.tests == "passed" else 1


if __name__ == "__main__":
    sys.exit(main())
