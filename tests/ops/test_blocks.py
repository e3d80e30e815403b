"""The papers' blocks: their definitions, their options, and that they run fused."""

import pytest
import torch
import torch.nn.functional as F
from comparison import assert_close
from harness import LAYOUTS
from twins import convs_left_in_a_checked_step

import sdc_kernels as sk
from sdc_kernels.reorder import Reorder, shuffle_order

SDC_OPTIONS = {
    "stride 1": {"out_channels": 6},
    "projected shortcut": {},
    "stride 2": {"stride": 2},
    "add at stride 2": {"stride": 2, "merge": "add"},
    "concat at stride 1": {"merge": "concat"},
    "no shortcut": {"stride": 2, "merge": "none"},
    "max pool": {"stride": 2, "pool": "max"},
    "stride in expand": {"stride": 2, "stride_in": "expand"},
    "kernel 5": {"kernel_size": 5},
    "kernel 7": {"stride": 2, "kernel_size": 7},
    "two group counts": {"groups": (2, 3)},
    "no reorder": {"reorder": "none"},
    "random order": {"reorder": "random"},
    "given order": {"reorder": list(range(23, -1, -1))},
    "scr": {"in_channels": 18, "out_channels": 18, "expansion": 1, "groups": 6, "reorder": "scr"},
    "dc": {"successive": False},
    "dc at stride 2": {"stride": 2, "successive": False},
}


def sdc_block(**options):
    return sk.SdcBlock(**{"in_channels": 6, "out_channels": 9, "expansion": 2, **options})


@pytest.mark.parametrize("options", SDC_OPTIONS.values(), ids=SDC_OPTIONS)
def test_every_sdc_option_runs_fused(backend, options):
    x = torch.randn(3, options.get("in_channels", 6), 5, 6)
    assert convs_left_in_a_checked_step(sdc_block(**options), x.to(backend.device)) == []


@pytest.mark.parametrize(("out_channels", "stride"), [(4, 1), (6, 2)])
def test_dpd_runs_fused(backend, out_channels, stride):
    block = sk.DPDBlock(4, out_channels, stride, multiplier=3)
    assert convs_left_in_a_checked_step(block, torch.randn(3, 4, 5, 6).to(backend.device)) == []


@pytest.mark.parametrize("stride", [1, 2])
def test_psd_runs_fused_but_for_dense_convs(backend, stride):
    block = sk.PSDBlock(8, 2, stride)
    left = convs_left_in_a_checked_step(block, torch.randn(3, 8, 5, 6).to(backend.device))
    assert block.expand.conv.weight.shape not in left


def unit(x, layers, stride=1, groups=1, relu=True):
    weight = layers.conv.weight
    x = F.conv2d(x, weight, None, stride, weight.size(3) // 2, groups=groups)
    x = F.batch_norm(x, None, None, training=True)
    return x.relu() if relu else x


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("stride_in", ["depthwise", "expand"])
def test_sdc_block_is_as_defined(stride, stride_in):
    block, x = sdc_block(stride=stride, stride_in=stride_in), torch.randn(3, 6, 5, 6)
    early, late = (stride, 1) if stride_in == "expand" else (1, stride)
    once = unit(unit(x, block.expand, early, 3), block.first, late, 12)
    taps = F.channel_shuffle(torch.cat([once, unit(once, block.second, 1, 12)], 1), 3)
    y = unit(taps, block.project, 1, 3, relu=False)
    if stride == 1:
        expected = y + unit(x, block.shortcut, relu=False)
    else:
        expected = torch.cat([F.avg_pool2d(x, 3, 2, 1), y], 1)
    torch.testing.assert_close(block(x), expected)


def test_dpd_and_psd_blocks_are_as_defined():
    x, dpd, psd = torch.randn(3, 8, 5, 6), sk.DPDBlock(8, 8), sk.PSDBlock(8, 2)
    expected = x + unit(unit(unit(x, dpd.expand, 1, 8), dpd.project), dpd.filter, 1, 8)
    torch.testing.assert_close(dpd(x), expected)
    expected = x + unit(unit(unit(x, psd.reduce), psd.dense), psd.expand, 1, 2, relu=False)
    torch.testing.assert_close(psd(x), expected.relu())


def test_scr_groups_hold_the_papers_colours_and_orders():
    block = sk.SdcBlock(36, 36, expansion=1, groups=12, reorder="scr")
    groups = torch.tensor(block.reorder.order).view(12, 6)
    once, twice = groups[:, :3], groups[:, 3:]
    assert torch.equal(twice, once + 36)
    pure = [[colour] * 3 for colour in (0, 0, 1, 1, 2, 2)]
    assert (once // 12).tolist() == pure + [[0, 1, 2]] * 6
    # With the projection silenced, the output is the input in the same order.
    torch.nn.init.zeros_(block.project.norm.weight)
    x = torch.randn(2, 36, 3, 3)
    torch.testing.assert_close(block(x), x[:, once.flatten()])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("order", [shuffle_order(6, 3), (4, 0, 5, 1, 3, 2)])
def test_reorder_indexes_channels_and_keeps_the_layout(order, layout):
    x = torch.randn(2, 6, 3, 4).contiguous(memory_format=layout)
    y = Reorder(order)(x)
    assert torch.equal(y, x[:, order]) and y.stride() == x.stride()


def test_a_given_permutation_is_saved_with_the_block():
    source, target = (sdc_block(reorder=torch.randperm(24)) for _ in range(2))
    x = torch.randn(3, 6, 5, 6)
    target(x)
    target.load_state_dict(source.state_dict())
    assert target.reorder.order == source.reorder.order
    assert torch.equal(target(x), source(x))
    torch.testing.assert_close(sk.unfuse(target)(x), source(x))


@pytest.mark.parametrize(
    "options",
    [
        {"groups": 0},
        {"groups": 5},
        {"groups": (3, 2)},
        {"stride": 0},
        {"expansion": 1.5},
        {"kernel_size": 4},
        {"merge": "multiply"},
        {"pool": "min"},
        {"stride_in": "project"},
        {"reorder": "sideways"},
        {"reorder": "scr"},
        {"reorder": [0, 1]},
        {"reorder": [0] * 24},
        {"reorder": range(1, 25)},
        {"out_channels": 6, "stride": 2},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options)).replace("reorder", "order")):
        sdc_block(**options)


def permuting_block(reorder):
    return sk.SdcBlock(18, 18, 1, 1, (3, 6), reorder=reorder).eval()


@pytest.mark.parametrize("assign", [True, False])
@pytest.mark.parametrize("reorder", ["scr", "random"])
def test_a_block_built_on_the_meta_device_keeps_its_permutation(reorder, assign):
    block, x = permuting_block(reorder), torch.randn(2, 18, 4, 4)
    with torch.device("meta"):
        other = permuting_block(reorder)
    other = other if assign else other.to_empty(device="cpu")
    other.load_state_dict(block.state_dict(), assign=assign)
    assert_close(other.to("cpu")(x), block(x))
    assert_close(sk.unfuse(other)(x), block(x))


@pytest.mark.parametrize("reorder", ["scr", "random"])
def test_weight_averaging_keeps_the_permutation(reorder):
    block, x = sk.unfuse(permuting_block(reorder)), torch.randn(2, 18, 4, 4)
    ema = torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
    averaged = torch.optim.swa_utils.AveragedModel(block, multi_avg_fn=ema, use_buffers=True)
    for _ in range(3):
        averaged.update_parameters(block)
    assert_close(averaged(x), block(x))
