"""What `explain` reports."""

import copy
import inspect
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from twins import image, small_network, unit, with_forward

import sdc_kernels as sk

pytestmark = pytest.mark.usefixtures("never_loses")


def test_it_names_each_part_and_changes_nothing():
    model, x = small_network().insert(2, nn.RReLU()), image(3)
    assert "call sdc_kernels.fuse" in sk.explain(model, x)
    state, generators = (
        copy.deepcopy(model.state_dict()),
        (torch.get_rng_state(), random.getstate()),
    )
    heading, *lines = sk.explain(sk.fuse(model), x).splitlines()
    assert heading == (
        "Sequential: 7 of 7 convs run fused, in 2 chains, with 99.9% of the multiply-adds"
    )
    assert lines[0].startswith("fused  99.9%  0.0 to 1 and 1 more: cpu (")
    assert "plain   0.0%  rrelu in 2: chains have no rrelu, or none of this form" in lines
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]
    assert all(map(torch.equal, model.state_dict().values(), state.values()))


def mixed(self, x, *, gain):
    y = F.mish(self.a(F.mish(x)))
    return self.transposed(y) * gain


def test_reasons_are_grouped_largest_first_with_a_line_each():
    model = with_forward(mixed)
    model.transposed = nn.ConvTranspose2d(4, 12, 3, groups=4)
    report = sk.explain(model, image(), gain=2)
    first = inspect.getsourcelines(mixed)[1]
    assert "with 25.0% of the multiply-adds" in report
    assert [line.strip() for line in report.splitlines()[2:6]] == [
        "plain  75.0%  conv_transpose2d in transposed: chains have no conv_transpose2d, "
        "or none of this form",
        f"at {__file__}:{first + 2}",
        "plain   0.0%  mish in Written and 1 more: chains have no mish, or none of this form",
        f"at {__file__}:{first + 1}",
    ]
    assert sum(part.macs for part in report.parts) == 3 * 6 * 5 * 16 * 9


def test_a_forward_that_is_not_captured_gets_its_own_convs_and_the_line_to_blame():
    def forward(self, x):
        y = self.a(x)
        return self.direct(y) if y.sum() > -1e9 else y

    model = with_forward(forward)
    model.direct = nn.Conv2d(4, 4, 3, padding=1, groups=4)
    fused, plain = sk.explain(model, x=image()).parts
    assert (fused.convs, plain.where, plain.macs) == (("a.0",), "Written", fused.macs)
    assert "depends on a tensor's values" in plain.reason
    assert plain.location == f"{__file__}:{inspect.getsourcelines(forward)[1] + 2}"


def test_it_fits_on_a_screen():
    kinds = [nn.Softshrink, nn.Tanh, nn.RReLU, nn.Mish, nn.SELU, nn.CELU, nn.Softplus, nn.Softsign]
    kinds += [nn.Hardtanh, nn.PReLU, nn.Hardshrink, nn.Tanhshrink, nn.LogSigmoid]
    model = sk.fuse(nn.Sequential(*(unit(4, 4, 3, 1, 4, kind) for kind in kinds * 3)))
    report = sk.explain(model, image())
    assert len(report.splitlines()) <= 24 and report.endswith("4 more reasons in .parts")
    assert len(report.parts) == 2 * 3 * len(kinds)


def test_it_looks_through_torch_compile():
    model, x = sk.fuse(small_network(captured=False)), image(3)
    reports = [sk.explain(m, x) for m in (torch.compile(model, backend="eager"), model)]
    assert reports[0] == reports[1]
