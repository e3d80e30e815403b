"""Shares the machine among jobs: many prepare at once, and all are paused while one is timed."""

from __future__ import annotations

import collections
import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

READY, DONE = "ready", "done"
"""What a worker says besides its findings: that it waits for its turn, and that a job is over."""
LONGEST_TURN = 0.1
"""As a share of all the time. A kernel that hangs then costs no more."""


class Job(NamedTuple):
    work: Any
    side: str


class Lane(NamedTuple):
    """Jobs in order of importance, and how many processes take them before any others."""

    jobs: Sequence[Job]
    processes: int


def signal_group(leader: int, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, number)


class _Worker:
    def __init__(self, serve: Callable[[Connection], None], lane: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs,))
        self.process.start()
        theirs.close()
        self.lane, self.leader = lane, self.process.pid or 0
        self.job: Job

    def end(self) -> None:
        signal_group(self.leader, signal.SIGKILL)
        self.process.kill()  # It may not lead a group yet.
        self.process.join()


class Schedule:
    """``others`` lead the process groups that must be paused too."""

    def __init__(
        self,
        serve: Callable[[Connection], None],
        report: Callable[[Job, dict[str, Any]], None],
        others: Sequence[int] = (),
    ) -> None:
        self.serve, self.report, self.others = serve, report, others
        self.workers: list[_Worker] = []
        self.queues: list[collections.deque[Job]] = []

    def _assign(self, lane: int, worker: _Worker | None = None) -> None:
        if queues := [queue for queue in (self.queues[lane], *self.queues) if queue]:
            if worker is None:
                self.workers.append(worker := _Worker(self.serve, lane))
            worker.job = queues[0].popleft()
            self._send(worker, worker.job)
        elif worker:
            self._dismiss(worker)

    def _send(self, worker: _Worker, message: Any) -> None:
        with contextlib.suppress(OSError):  # If it has died, the next read says so.
            worker.pipe.send(message)

    def _dismiss(self, worker: _Worker) -> None:
        worker.end()
        self.workers.remove(worker)

    def _fail(self, worker: _Worker, findings: dict[str, Any]) -> None:
        self.report(worker.job, findings)
        self._dismiss(worker)
        self._assign(worker.lane)

    def _hear(self, worker: _Worker) -> str:
        """Deals with one message. Returns READY, DONE if the job is over, or nothing."""
        try:
            message = worker.pipe.recv()
        except (EOFError, OSError):
            message = {"error": "its process died"}
        if message == DONE:
            self._assign(worker.lane, worker)
        elif message != READY:
            if "error" in message:
                self._fail(worker, message)
                return DONE
            self.report(worker.job, message)
            return ""
        return message

    @contextlib.contextmanager
    def _pausing_all_but(self, worker: _Worker) -> Iterator[None]:
        leaders = [*self.others, *(other.leader for other in self.workers if other is not worker)]
        try:
            for leader in leaders:
                signal_group(leader, signal.SIGSTOP)
            yield
        finally:
            for leader in leaders:
                signal_group(leader, signal.SIGCONT)

    def _give_turn(self, worker: _Worker, deadline: float) -> None:
        with self._pausing_all_but(worker):
            self._send(worker, "your turn")
            while worker.pipe.poll(max(deadline - time.monotonic(), 0)):
                if self._hear(worker) == DONE:
                    return
            self._fail(worker, {"error": "its turn took too long"})

    def run(self, lanes: Sequence[Lane], seconds: float) -> None:
        """Starts no turn after this long."""
        deadline = time.monotonic() + seconds
        self.queues = [collections.deque(lane.jobs) for lane in lanes]
        try:
            for index, lane in enumerate(lanes):
                for _ in range(lane.processes):
                    self._assign(index)
            while self.workers and (left := deadline - time.monotonic()) > 0:
                ready = wait([worker.pipe for worker in self.workers], left)
                for worker in [worker for worker in self.workers if worker.pipe in ready]:
                    if self._hear(worker) == READY and time.monotonic() < deadline:
                        self._give_turn(worker, time.monotonic() + LONGEST_TURN * seconds)
        finally:
            for worker in self.workers:
                worker.end()
