"""Counts launches, bytes moved and peak memory, ours and eager PyTorch's, with no GPU.

Both sides run forward and backward on the meta device. An eager op counts as one launch. A launch
counts as moving each tensor that it is given once, and so do ours. The depthwise kernels are also
compiled for an H100, to count their instructions.
"""

from __future__ import annotations

import re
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
from sdc_kernels.gpu import triton_private
from sdc_kernels.gpu.launch import WARPS, Launch
from sdc_kernels.gpu.program import Program

_FREE = {"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view"}


class Counts(NamedTuple):
    launches: int
    moved: int
    peak: int
    ours: list[Launch]
    """Those of the launches that run our kernels."""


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
    ours: list[Launch] = []

    def counted_run(program: Program, given: Sequence[Tensor]) -> list[Tensor]:
        ours.extend(program.launches)
        return run(program, given)

    # A fused model would run plain under the counter, so its graph is called directly.
    spy = mock.patch.object(FusedGraph, "__call__", autospec=True, side_effect=FusedGraph.__call__)
    with sk.use_backend("triton"):
        with spy as calls:
            grad = torch.empty_like(tree_leaves(model(x))[-1])
        forward, *values = calls.call_args.args if calls.called else (model, x)
        with Counter() as counter, mock.patch.object(Program, "run", counted_run):
            tree_leaves(forward(*values))[-1].backward(grad)
    moved = sum(buffer.nbytes for launch in ours for buffer in launch.buffers())
    return Counts(counter.launches + len(ours), counter.moved + moved, counter.peak, ours)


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
    for theirs, mine in zip(eager[1:3], ours[1:3], strict=True):
        cells.append(f"{theirs / 1e6:,.0f} / {mine / 1e6:,.0f} ({theirs / mine:.2f}x)")
    cells.append(str(len({launch.variant() for launch in ours.ours})))
    return f"| {' | '.join(cells)} |"


def instructions(launch: Launch) -> str:
    """For each output of a depthwise launch: those of its loop over tiles, and then all."""
    code = triton_private.machine_code(launch.variant().compile(triton_private.nvidia_target(90)))
    branches = ((at, re.search(r"BRA.*0x(\w+)", text)) for at, text in code.items())
    loops = [range(int(found[1], 16), at + 1) for at, found in branches if found]
    tile_loop = max(loops, key=len)
    inside = sum(at in tile_loop for at in code)
    given = dict(zip(triton_private.parameter_names(launch.kernel), launch.arguments, strict=True))
    blocks, parts, _ = launch.grid
    tiles = -(-given["sweep"].cells // given["sweep"].step)
    share = blocks * 32 * WARPS / (given["count"] * given["shape"].batch * given["shape"].out_area)
    looped = inside * tiles * share
    return f"{looped:.0f} ({looped + (len(code) - inside) * parts * share:.0f})"


def print_instructions() -> None:
    print("| bf16 3x3 depthwise, with norm and ReLU | forward | backward |\n|---|---|---|")

    def print_row(label: str, model: nn.Module, x: Tensor, which: int) -> None:
        ours = count(model.bfloat16(), x.requires_grad_()).ours
        forward, backward = (
            [launch for launch in ours if launch.kernel.__name__ == f"depthwise_{name}"]
            for name in ("forward", "backward")
        )
        cells = instructions(forward[which]), instructions(backward[1 - which])
        print(f"| {label} | {' | '.join(cells)} |", flush=True)

    planes = [(128, 144, 32), (128, 216, 16), (128, 432, 8), (128, 900, 4), (32, 960, 7)]
    for sizes, layout in (planes, "NCHW"), ([planes[0], planes[-1]], "channels-last"):
        for batch, channels, side in sizes:
            x = torch.empty(batch, side, side, channels, dtype=torch.bfloat16, device="meta")
            x = x.permute(0, 3, 1, 2).contiguous() if layout == "NCHW" else x.permute(0, 3, 1, 2)
            pair = sk.SuccessiveDepthwiseConv2d(channels, norm=True, activation="relu")
            print_row(f"{batch}x{channels}x{side}x{side}, {layout}", pair, x, 1)
    x = torch.empty(128, 24, 32, 32, dtype=torch.bfloat16, device="meta")
    print_row("128x144x32x32, making its input from 24 channels", sk.SdcBlock(24, 24), x, 0)


def print_traffic() -> None:
    print("| fp32, eager / ours | launches | MB moved | peak MB | kernels to compile |")
    print("|---|---|---|---|---|")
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
    print_traffic()
    print()
    print_instructions()
