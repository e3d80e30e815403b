"""The side-by-side comparison behind every CPU benchmark, and the table that keeps its results."""

from __future__ import annotations

import contextlib
import csv
import functools
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import machine
import pytest
import workers
from workers import AVX2_ONLY, TUNED_ALLOCATOR, WorkerProcess
from workloads import CpuWorkload

RESULTS = Path(__file__).parent / "results.csv"
COLUMNS = (
    "suite",
    "case",
    "ours_ms",
    "peer_ms",
    "peer",
    "speedup",
    "floor_ms",
    "native",
    "fused_macs",
    "fmas",
    "ours_mb",
    "peer_mb",
    "processor",
)
ROUNDS = 5
LONG_ROUNDS, LONG_SECONDS = 3, 0.4
"""Long steps vary less, and take fewer rounds."""
_rows: dict[tuple[str, str], dict[str, Any]] = {}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--keep", action="store_true", help=f"merge the results into {RESULTS.name}")
    parser.addoption("--compiled", action="store_true", help="also race torch.compile (slow)")
    parser.addoption("--seed", type=int, default=6, help="of the random chains")


@functools.cache
def _worker(ours: bool, avx2: bool) -> WorkerProcess:
    return WorkerProcess(({} if ours else TUNED_ALLOCATOR) | (AVX2_ONLY if avx2 else {}))


def _is_ours(contender: str) -> bool:
    return contender.startswith(("fused", "frozen"))


class Race:
    """Times all contenders in turn, round after round, so that they meet the same noise."""

    def __init__(self, benchmark: Any, request: pytest.FixtureRequest) -> None:
        self.benchmark, self.compiled = benchmark, request.config.getoption("--compiled")
        suite, _, case = request.node.name.removeprefix("test_").rstrip("]").partition("[")
        self.row: dict[str, Any] = {"suite": suite, "case": case}

    def __call__(
        self,
        workload: CpuWorkload,
        contenders: Sequence[str] = ("fused", "eager-nhwc", "eager-nchw"),
        threads: int = 2,
        avx2: bool = False,
        memory: bool = False,
        turn_seconds: float = 0.1,
    ) -> None:
        if self.compiled and "eager-nhwc" in contenders:
            contenders = [*contenders, "compiled-nhwc"]
        hosts = {name: _worker(_is_ours(name), avx2) for name in contenders}
        chains = {name: host(workers.load, workload, name, threads) for name, host in hosts.items()}
        # This second step also lets the peers' heap finish growing.
        first = {name: host(workers.seconds_per_step, name, 1) for name, host in hosts.items()}
        best_peer = min(seconds for name, seconds in first.items() if not _is_ours(name))
        times: dict[str, list[float]] = {name: [] for name in hosts}

        def one_round() -> None:
            for name, seconds in times.items():
                time.sleep(0.01)  # Lets the last contender's threads stop spinning.
                steps = math.ceil(turn_seconds / min([first[name], *seconds]))
                seconds.append(hosts[name](workers.seconds_per_step, name, steps))
            _Clock.now += min(seconds[-1] for name, seconds in times.items() if _is_ours(name))

        self.benchmark.pedantic(
            one_round, rounds=LONG_ROUNDS if best_peer > LONG_SECONDS else ROUNDS
        )
        for host in set(hosts.values()):
            host(workers.forget)
        medians = {name: statistics.median(seconds) for name, seconds in times.items()}
        ours = min(filter(_is_ours, medians), key=medians.__getitem__)
        peer = min((name for name in medians if not _is_ours(name)), key=medians.__getitem__)
        fmas = workload.fmas()
        self.row |= {
            "ours_ms": f"{medians[ours] * 1e3:.4g}",
            "peer_ms": f"{medians[peer] * 1e3:.4g}",
            "peer": peer,
            "speedup": f"{medians[peer] / medians[ours]:.2f}",
            "floor_ms": f"{fmas / threads / hosts[ours](machine.fma_rate) * 1e3:.4g}",
            "processor": machine.processor(),
            "native": len(chains[ours]),
            "fused_macs": sum(chains[ours]),
            "fmas": fmas,
        }
        for column, name in (("ours_mb", ours), ("peer_mb", peer)) if memory else ():
            with contextlib.closing(WorkerProcess({})) as fresh:
                self.row[column] = round(fresh(workers.peak_growth, workload, name, threads) / 1e6)
        self.benchmark.extra_info.update(self.row, seconds=times)
        _rows[self.row["suite"], self.row["case"]] = self.row


class _Clock:
    """pytest-benchmark's timer. It advances by the time that our side takes for one step."""

    now = 0.0


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        item.add_marker(
            pytest.mark.benchmark(group=item.name.partition("[")[0], timer=lambda: _Clock.now)
        )


@pytest.fixture
def race(benchmark: Any, request: pytest.FixtureRequest) -> Race:
    return Race(benchmark, request)


def _lines(rows: Sequence[dict[str, Any]]) -> Iterator[str]:
    for row in rows:
        memory = f", {row['ours_mb']} against {row['peer_mb']} MB" if "ours_mb" in row else ""
        yield (
            f"{row['speedup']:>6}x  {row['suite']} {row['case']}: {row['ours_ms']} against "
            f"{row['peer_ms']} ms ({row['peer']}){memory}{'' if row['native'] else ', not native'}"
        )


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    for line in _lines(list(_rows.values())):
        terminalreporter.write_line(line)
    if config.getoption("--keep"):
        with RESULTS.open(newline="") as file:
            kept = {(row["suite"], row["case"]): row for row in csv.DictReader(file)}
        with RESULTS.open("w", newline="") as file:
            writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
            writer.writeheader()
            writer.writerows((kept | _rows).values())
