"""The sums that epilogues leave, and the kernels that total them."""

import pytest
from chains import BATCH, SILU, depthwise, single
from comparison import assert_close
from harness import assert_chain_matches, random_operands
from torch import nn
from triton_plans import on_triton

from sdc_kernels.chain import reference
from sdc_kernels.chain.ops import Chain, Conv, Link, Sum
from sdc_kernels.gpu.plan.interpreter_tiling import InterpreterTiling
from sdc_kernels.gpu.plan.tiling import Tiling
from sdc_kernels.gpu.records import PartStep
from sdc_kernels.runtime.autograd import run_chain
from sdc_kernels.runtime.statistics import running_of


@on_triton
@pytest.mark.parametrize("op", [depthwise(2), Conv(2), Sum()], ids=["depthwise", "1x1", "sum"])
def test_programs_that_take_several_tiles(backend, op):
    assert_chain_matches(backend, single(op, BATCH, SILU), [(5, 2, 17, 19)])


@on_triton
def test_totals_over_more_parts_than_one_tile_holds(backend, monkeypatch):
    sizes = {"ROWS": 2, "WEIGHTS": 8, "SHARES": 1}
    for tiling in Tiling, InterpreterTiling:
        monkeypatch.setattr(tiling, "totals", lambda self: sizes)
        monkeypatch.setattr(tiling, "part_step", PartStep(1))
    assert_chain_matches(backend, single(depthwise(3), BATCH, SILU), [(5, 3, 12, 11)])


@on_triton
@pytest.mark.parametrize("op", [depthwise(2, 1), Conv(2), Sum()], ids=["depthwise", "1x1", "sum"])
def test_variance_survives_a_large_mean(backend, op):
    chain = single(op, BATCH)
    operands = random_operands(chain, [(8, 2, 16, 16)])
    operands[0] = 100 + 0.1 * operands[0]
    norm = nn.BatchNorm2d(2, momentum=1.0, device=backend.device)
    run_chain(chain, [t.to(backend.device) for t in operands], [running_of(norm)])
    _, statistics = reference.run(chain, [t.double() for t in operands])
    assert_close(norm.running_var, statistics[1], "variance", 1e-4)


@on_triton
def test_variance_of_an_unstored_expansion_survives_a_large_mean(backend):
    chain = Chain(1, (Link(Conv(12), (0,), BATCH, SILU), Link(depthwise(12), (1,))), (2,))
    operands = random_operands(chain, [(8, 2, 8, 8)])
    operands[0] = 100 + 0.1 * operands[0]
    norm = nn.BatchNorm2d(12, momentum=1.0, device=backend.device)
    run_chain(chain, [t.to(backend.device) for t in operands], [running_of(norm)])
    _, statistics = reference.run(chain, [t.double() for t in operands])
    assert_close(norm.running_var, statistics[1], "variance", 1e-4)
