"""The GPU command's scheduler, with workers that hang, fail or die on purpose."""

import os
import sys
import threading
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2] / "benchmarks" / "gpu"))

import gpu_schedule
from gpu_schedule import DONE, READY, Job, Lane, Schedule


def serve(parent):
    os.setpgid(0, 0)
    while True:
        fate, _ = parent.recv()
        parent.send({"pid": os.getpid()})
        if fate == "dies":
            os._exit(1)
        if fate != "never compiles":
            parent.send(READY)
            parent.recv()
        if fate in ("never compiles", "hangs"):
            threading.Event().wait()
        parent.send({"error": "on purpose"} if fate == "fails" else {"ms": 1})
        parent.send(DONE)


def jobs(*fates):
    return [Job(fate, "ours") for fate in fates]


class Enough(Exception):
    pass


def test_results_come_in_order_whatever_other_jobs_do():
    heard, pids = [], {}

    def report(job, findings):
        if "pid" in findings:
            pids[job.work] = findings["pid"]
        else:
            heard.append((job.work, *findings.values()))
        if len(pids) == 5 and len(heard) == 4:
            raise Enough

    lanes = [Lane(jobs("never compiles"), 1), Lane(jobs("first", "dies", "fails", "last"), 1)]
    with pytest.raises(Enough):
        Schedule(serve, report).run(lanes, seconds=3600)
    failures = ("dies", "its process died"), ("fails", "on purpose")
    assert heard == [("first", 1), *failures, ("last", 1)]
    with pytest.raises(ProcessLookupError):
        os.kill(pids["never compiles"], 0)


def test_others_are_paused_for_a_turn_and_a_hanging_turn_is_ended(monkeypatch):
    heard, other = [], -1
    signal_group = gpu_schedule.signal_group

    def noting(leader, number):
        return heard.append(number.name) if leader == other else signal_group(leader, number)

    monkeypatch.setattr(gpu_schedule, "signal_group", noting)
    monkeypatch.setattr(gpu_schedule, "LONGEST_TURN", 0)
    schedule = Schedule(serve, lambda job, findings: heard.append(findings.get("error")), [other])
    schedule.run([Lane(jobs("hangs"), 1)], seconds=3600)
    assert heard == [None, "SIGSTOP", "its turn took too long", "SIGCONT"]
