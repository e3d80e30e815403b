"""Which faults a check finds, and that it takes no rounding for one."""

import math
from unittest import mock

import chains
import pytest
import torch
from chains import BATCH, FIXED, RELU
from harness import random_operands

from sdc_kernels.chain.call import describe_call
from sdc_kernels.chain.ops import (
    Activation,
    Affine,
    Chain,
    Conv,
    Link,
    Mean,
    Pool,
    Product,
    Resize,
    Standardise,
    Sum,
)
from sdc_kernels.chain.shapes import value_shapes
from sdc_kernels.runtime.backends import CheckedKernels, load
from sdc_kernels.runtime.trial import samples
from sdc_kernels.runtime.trial.examination import Broken, Examination, Wrong
from sdc_kernels.runtime.trial.samples import Situation, few_images, kinds_of_maps

PRECISIONS = {"fp32": None, "tf32": None, "fp16": torch.float16, "bf16": torch.bfloat16}


def situation(chain, size=(6, 8, 8, 8), precision="fp32", trained=True):
    torch.backends.cudnn.allow_tf32 = precision == "tf32"
    operands, dtype = random_operands(chain, [size]), PRECISIONS[precision]
    for index, operand in enumerate(operands):
        operand.requires_grad_(trained and index not in chain.fixed_statistics)
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        return Situation.of(describe_call(chain, operands), operands)


def deep(blocks, norm):
    links = []
    for _ in range(blocks):
        for op in Conv(16, bias=not norm), chains.depthwise(16, bias=not norm):
            links.append(Link(op, (len(links),), norm, RELU))
    return Chain(1, tuple(links), (len(links),))


def _one_element(tensor):
    tensor[-1, -1, -1, -1] += 3
    return tensor


FAULTS = {
    "one pixel": ("output", _one_element),
    "unwritten": ("output", lambda y: y.index_fill(1, torch.tensor(2), math.nan)),
    "cropped": ("output", lambda y: y[..., 1:]),
    "swapped statistics": ("statistics", lambda both: both.flip(0)),
    "mirrored": ("gradient 0", lambda grad: grad.flip(3)),
    "flipped taps": ("gradient 4", lambda grad: grad.flip(2)),
    "halved": ("gradient 1", lambda grad: grad / 2),
    "missing": ("gradient 1", lambda grad: None),
}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("fault", FAULTS)
def test_faults_are_found(rigged, fault, precision):
    which, spoil = FAULTS[fault]
    rigged.spoil = lambda call, name, tensor: spoil(tensor) if name == which else tensor
    with pytest.raises((Wrong, Broken) if fault == "cropped" else Wrong):
        Examination(situation(chains.sdc(8, groups=2), precision=precision), rigged).check()


def test_a_thousandth_is_found_in_float32(rigged):
    rigged.spoil = lambda call, name, tensor: tensor * 1.001 if name == "gradient 1" else tensor
    with pytest.raises(Wrong, match="link 0's parameters"):
        Examination(situation(deep(10, BATCH)), rigged).check()


@pytest.mark.parametrize("norm", [BATCH, FIXED, None], ids=["batch", "fixed", "folded"])
def test_the_first_link_of_a_deep_bfloat16_chain_still_matters(rigged, norm):
    forward = rigged.forward
    rigged.forward = lambda call, given: forward(call, [given[0].flip(3), *given[1:]])
    with pytest.raises(Wrong):
        Examination(situation(deep(12, norm), precision="bf16", trained=False), rigged).check()


def test_a_relu_that_clips_at_the_wrong_place_is_found(rigged):
    rigged.spoil = lambda call, name, y: y * (y > 0.3) if name == "output" else y
    with pytest.raises(Wrong):
        Examination(
            situation(chains.single(Conv(8), BATCH, RELU), precision="bf16"), rigged
        ).check()


@pytest.mark.parametrize(("bad_draws", "passes"), [({1}, True), ({1, 3}, False)])
def test_a_fault_is_forgiven_only_if_it_does_not_return(rigged, bad_draws, passes):
    rigged.spoil = lambda call, name, tensor: tensor * (1 + (len(rigged.batches) in bad_draws))
    exam = Examination(situation(chains.single(Conv(8))), rigged)
    if passes:
        assert exam.check()["output 0"] < 2e-4
    else:
        with pytest.raises(Wrong):
            exam.check()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("build", chains.BLOCKS)
def test_the_cpu_kernels_pass(rigged, build, precision):
    exam = Examination(situation(build(6, 2), (6, 6, 8, 8), precision), CheckedKernels(load("cpu")))
    assert len(exam.race(exam.check(), None)) == 2


def modern(blocks):
    """ConvNeXt's and StarNet's blocks in turn, with scales that could make values grow or fade."""
    links, both = [], Affine(scale=True, shift=True)
    for start in range(0, 8 * blocks, 8):
        links += [
            Link(Conv(8, (1, 7), 1, "same", 8, True, dilation=2), (start,)),
            Link(Standardise(), (start + 1,), both),
            Link(Conv(8, bias=True), (start + 2,), None, Activation.GELU),
            Link(Conv(8), (start + 2,), both, Activation.LEAKY_RELU, 0.1),
            Link(Product(), (start + 3, start + 4), Affine(factor=0.5), Activation.ELU, 1.0),
            Link(Pool("avg", (1, 3), (1, 2), (0, 1), True, False), (start + 5,), both),
            Link(Resize(size=8, mode="bilinear"), (start + 6,), Affine(scale=True)),
            Link(Sum(), (start, start + 7)),
        ]
    return Chain(1, tuple(links), (len(links),))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_deep_chain_of_affines_and_products_is_judged_closely(rigged, precision):
    given = situation(modern(6), precision=precision)
    bounds = Examination(given, CheckedKernels(load("cpu"))).check()
    assert max(bounds.values()) < (2e-4 if precision == "fp32" else 0.05)


POOLED = Chain(1, (*deep(1, BATCH).links, Link(Mean(), (2,)), Link(Conv(8), (3,), BATCH)), (4,))


@pytest.mark.parametrize("batch", [2, 6])
@pytest.mark.parametrize("chain", [deep(6, BATCH), POOLED], ids=["deep", "pooled"])
def test_tf32_passes_only_where_it_is_allowed(rigged, chain, batch):
    """Even if plain PyTorch makes no use of it, as on a CPU."""

    def rounding_conv(x, weight, *rest, **options):
        x, weight = (t + (t.half().float() - t).detach() for t in (x, weight))
        return torch.conv2d(x, weight, *rest, **options)

    for name in "forward", "backward":
        rounding = mock.patch("torch.nn.functional.conv2d", rounding_conv)
        setattr(rigged, name, rounding(getattr(rigged, name)))
    exam = Examination(situation(chain, (batch, 8, 8, 8), "tf32"), rigged)
    assert exam.race(exam.check(), None)
    with pytest.raises(Wrong):
        Examination(situation(chain, (batch, 8, 8, 8)), rigged).check()


def test_long_signals_are_cropped_to_hold_the_longest_window():
    chain = chains.single(Conv(64, (1, 87), 1, "same", 64, dilation=2), BATCH)
    with torch.device("meta"):
        operands = random_operands(chain, [(8, 64, 1, 1_000_004)])
    small = few_images(Situation.of(describe_call(chain, operands), operands))
    assert small.call.shapes[0] == (4, 64, 1, 180)


@pytest.mark.parametrize("size", [(64, 6, 1080, 1920), (1, 6, 4002, 1000)])
@pytest.mark.parametrize("by_size", [False, True])
def test_large_images_are_cropped_to_the_same_alignment(size, by_size):
    first, scaled, *rest = chains.unet(6, 2).links
    chain = Chain(1, (first, Link(Resize(size=size[2:]), (1,)) if by_size else scaled, *rest), (4,))
    with torch.device("meta"):
        operands = random_operands(chain, [size])
    real = Situation.of(describe_call(chain, operands), operands)
    call = few_images(real).call
    assert (small := call.shapes) == value_shapes(call.chain, call.shapes[:1])
    assert sum(map(math.prod, small)) <= samples.MOST_ELEMENTS
    assert kinds_of_maps(chain, small) == kinds_of_maps(chain, real.call.shapes)
