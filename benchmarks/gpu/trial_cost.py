"""What a trial adds to a network's first step, as far as that can be told with no GPU.

The trial runs on CPU tensors. Triton's programs are planned for a GPU, but neither compiled nor
launched, and the time inside PyTorch's ops is left out. What remains is the host's own work.
"""

from __future__ import annotations

import dataclasses
import os
import tempfile
import time
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from gpu_workloads import DTYPES, WORKLOADS, Workload
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import sdc_kernels as sk
from sdc_kernels.chain.call import Call
from sdc_kernels.gpu import executor
from sdc_kernels.gpu.program import Program
from sdc_kernels.runtime import backends
from sdc_kernels.runtime.trial import device, examination

BATCH = 8
"""The host's work is the same for any batch."""
_CONVS = torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default


class Meter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seconds, self.ops, self.launches = 0.0, 0, 0
        self.convs: set[str] = set()
        self.variants: dict[Program, set[Any]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = time.thread_time()
        result = op(*args, **(kwargs or {}))
        self.ops += not op.is_view
        if op in _CONVS:
            self.convs.add(str((op, tree_map_only(Tensor, lambda t: (t.shape, t.dtype), args))))
        self.seconds -= time.thread_time() - start
        return result

    def time(self, place: torch.device, work: Any) -> Any:
        start = time.thread_time()
        with self, torch.autocast("cpu", enabled=False):
            result = work()
        self.seconds += time.thread_time() - start
        return result


def _on_meta(run: Any) -> Any:
    def run_on_meta(call: Call, *arguments: Any) -> Any:
        twin = dataclasses.replace(call, device=torch.device("meta"), plans={})
        twin = call.plans.setdefault("on meta", twin)
        results = run(twin, *tree_map_only(Tensor, lambda t: t.to("meta"), arguments))
        return tree_map_only(Tensor, lambda t: torch.zeros_like(t, device="cpu"), results)

    return run_on_meta


def cost_of(work: Workload) -> str:
    meter, run = Meter(), Program.run

    def planned_run(program: Program, given: Sequence[Tensor]) -> list[Tensor]:
        if program not in meter.variants:
            meter.variants[program] = {launch.variant() for launch in program.launches}
        meter.launches += len(program.launches)
        return run(program, given)

    model, (x,) = work.model(fused=True), work.with_batch(BATCH).inputs("cpu")
    with (
        mock.patch.dict(backends.BY_DEVICE, cpu="triton"),
        mock.patch.object(executor, "cannot_serve", lambda call: None),
        mock.patch.object(executor, "forward", _on_meta(executor.forward)),
        mock.patch.object(executor, "backward", _on_meta(executor.backward)),
        mock.patch.object(Program, "run", planned_run),
        mock.patch.object(examination, "_fault", lambda errors, bounds: ""),
        mock.patch.object(device, "run_apart", meter.time),
        torch.autocast("cpu", DTYPES["bf16"], enabled=work.dtype != "fp32"),
    ):
        model(x)
        launches, tried, meter.variants = meter.launches, meter.variants, {}
        with sk.use_backend("triton"):
            model(work.inputs("cpu")[0]).sum().backward()
    extra = set().union(*tried.values()) - set().union(*meter.variants.values())
    counts = f"{meter.ops:,} | {launches:,} | {len(meter.convs)} | {len(extra)}"
    return f"| `{work.name}`, {work.dtype} | {meter.seconds:.2f} | {counts} |"


def main() -> None:
    print("| training | host seconds | ops | launches | distinct convs | added compilations |")
    print("|---|--:|--:|--:|--:|--:|")
    with Meter():
        torch.zeros(1, device="meta").sin()  # A mode's first op imports Dynamo.
    with tempfile.TemporaryDirectory() as no_records:
        os.environ["SDC_KERNELS_CACHE"] = no_records
        for work in WORKLOADS[:3]:
            print(cost_of(work), flush=True)


if __name__ == "__main__":
    main()
