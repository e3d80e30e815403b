"""What the planners share about a chain."""

import chains
import pytest
from chains import FIXED, single
from harness import random_operands
from torch.utils.flop_counter import FlopCounterMode

from sdc_kernels.chain import analysis, reference
from sdc_kernels.chain.analysis import Lifetime
from sdc_kernels.chain.call import describe_call
from sdc_kernels.chain.ops import Conv, Pool, Sum
from sdc_kernels.chain.shapes import Shape, Slide, slides_of


def test_readers_and_lifetimes():
    steps = ["a", "bb", "", "ac", "b"]
    assert analysis.readers(steps) == {"a": [0, 3], "b": [1, 4], "c": [3]}
    assert analysis.lifetimes(steps) == {"a": (0, 3), "b": (1, 4), "c": (3, 3)}
    assert Lifetime(0, 3).overlaps(Lifetime(3, 4)) and not Lifetime(3, 4).overlaps(Lifetime(0, 2))


@pytest.mark.parametrize(
    ("op", "down", "across"),
    [
        (Conv(4, 3, 2, "same"), Slide(3, 2, 1, 0, 1), Slide(3, 2, 1, 1, 1)),
        (Conv(4, (1, 2), 1, "same", dilation=3), Slide(), Slide(2, 1, 3, 1, 2)),
        (Conv(4, 1, (1, 2), (0, 1, 2, 3)), Slide(after=1), Slide(1, 2, 1, 2, 3)),
        (Pool("max", 3, 2, (1, 0)), Slide(3, 2, 1, 1, 1), Slide(3, 2)),
        (Sum(), Slide(), Slide()),
    ],
)
def test_slides(op, down, across):
    assert slides_of(op, Shape(2, 4, 8, 7)) == (down, across)


@pytest.mark.parametrize("block", chains.BLOCKS)
def test_sizes_and_multiply_adds_agree_with_pytorch(block):
    chain = block(6, 2)
    operands = random_operands(chain, [(2, 6, 8, 6)])
    call = describe_call(chain, operands)
    with FlopCounterMode(display=False) as counter:
        reference.run(chain, operands)
    counted = zip(chain.links, analysis.link_macs(call), strict=True)
    conv_macs = sum(macs for link, macs in counted if isinstance(link.op, Conv))
    assert 2 * conv_macs == counter.get_total_flops()
    sizes = [analysis.slot_size(call, slot) for slot in chain.slots]
    assert sizes == [tensor.numel() for tensor in operands[1:]]


def test_only_a_mean_or_a_variance_counts_as_trained_statistics():
    chain = single(Conv(2), FIXED)
    for index, slot in enumerate(chain.slots, 1):
        operands = random_operands(chain, [(2, 2, 3, 3)])
        operands[index].requires_grad_()
        trains = analysis.trains_fixed_statistics(describe_call(chain, operands))
        assert trains == (slot.role in ("mean", "variance"))
