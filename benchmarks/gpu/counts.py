"""Counts launches, bytes moved and peak memory, ours and eager PyTorch's, with no GPU.

Both sides run forward and backward on the meta device. An eager op counts as one launch. A launch
counts as moving each tensor that it is given once, and so do ours.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from gpu_workloads import WORKLOADS
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sdc_kernels as sk
from sdc_kernels.fusion.running import FusedGraph
from sdc_kernels.gpu.program import Program

_FREE = {"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view"}


class Counts(NamedTuple):
    launches: int
    moved: int
    peak: int


class Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches = self.moved = self.held = self.peak = 0

    def _release(self, nbytes: int) -> None:
        self.held -= nbytes

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        given = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        made = [t for t in tree_leaves(result) if isinstance(t, Tensor)]
        known = {id(t.untyped_storage()) for t in given}
        for storage in (t.untyped_storage() for t in made):
            if id(storage) not in known:
                self.held += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self.held)
        if not op.is_view and op.overloadpacket.__name__ not in _FREE:
            self.launches += 1
            self.moved += sum(t.nbytes for t in (*given, *made))
        return result


def count(model: nn.Module, x: Tensor) -> Counts:
    """One forward and backward pass. The peak is of what the pass allocates."""
    model, run = model.to("meta"), Program.run

    def counted_run(program: Program, given: Sequence[Tensor]) -> list[Tensor]:
        counter.launches += len(program.launches)
        counter.moved += sum(b.nbytes for launch in program.launches for b in launch.buffers())
        return run(program, given)

    # A fused model would run plain under the counter, so its graph is called directly.
    spy = mock.patch.object(FusedGraph, "__call__", autospec=True, side_effect=FusedGraph.__call__)
    with sk.use_backend("triton"):
        with spy as calls:
            grad = torch.empty_like(model(x))
        forward, *values = calls.call_args.args if calls.called else (model, x)
        with Counter() as counter, mock.patch.object(Program, "run", counted_run):
            tree_leaves(forward(*values))[0].backward(grad)
    return Counts(counter.launches, counter.moved, counter.peak)


def compare(model: nn.Module, size: Sequence[int], input_grad: bool) -> tuple[Counts, Counts]:
    """Eager's counts, then ours."""
    found = []
    for change in sk.unfuse, sk.fuse:
        model.zero_grad()
        found.append(
            count(change(model), torch.empty(size, device="meta", requires_grad=input_grad))
        )
    return found[0], found[1]


def row(label: str, eager: Counts, ours: Counts) -> str:
    cells = [label, f"{eager.launches} / {ours.launches}"]
    for theirs, mine in zip(eager[1:], ours[1:], strict=True):
        cells.append(f"{theirs / 1e6:,.0f} / {mine / 1e6:,.0f} ({theirs / mine:.2f}x)")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    print("| fp32, eager / ours | launches | MB moved | peak MB |\n|---|---|---|---|")
    blocks = [
        ("SdcBlock(24, 24)", sk.SdcBlock(24, 24), (128, 24, 32, 32)),
        ("SdcBlock(36, 72, stride=2)", sk.SdcBlock(36, 72, stride=2), (128, 36, 16, 16)),
        ("SdcBlock(150, 150)", sk.SdcBlock(150, 150), (128, 150, 4, 4)),
        ("DPDBlock(24, 24)", sk.DPDBlock(24, 24), (128, 24, 32, 32)),
    ]
    for name, block, size in blocks:
        print(row(f"`{name}`, {'x'.join(map(str, size))}", *compare(block, size, input_grad=True)))
    networks = {(work.name, work.size): work for work in WORKLOADS if work.kind == "train"}
    for (name, size), work in networks.items():
        counts = compare(work.model(fused=False), size, input_grad=False)
        print(row(f"`{name}`, {'x'.join(map(str, size))}", *counts))


if __name__ == "__main__":
    main()
