"""The networks: their counts against the papers, and fused against plain."""

import pytest
import torch
import torch.nn.functional as F
from sdc_models import (
    DPDNetConfig,
    SdcNetConfig,
    count_macs,
    count_weights,
    create_model,
    get_config,
    list_models,
)
from torch import nn
from twins import convs_left_in_a_checked_step

import sdc_kernels as sk
from sdc_kernels.cpu import executor


def millions(name, **options):
    model = create_model(name, fused=False, **options)
    return count_weights(model) / 1e6, count_macs(model, get_config(name).input_shape) / 1e6


@pytest.mark.parametrize(
    ("name", "successive", "weights", "macs", "macs_within"),
    [
        ("sdcnet_s", True, 1.04, 55.12, 0.05),
        ("sdcnet_m", True, 1.11, 73.41, 1.11),  # Its first widths are only the nearest fit.
        ("sdcnet_l", True, 2.53, 103.3, 0.25),
        ("sdcnet_s", False, 0.96, 49.05, 0.005),
        ("sdcnet_m", False, 1.02, 64.08, 0.05),
        ("sdcnet_l", False, 2.39, 94.31, 0.005),
        ("sdcnet_s_g1", True, 1.01, 47.92, 0.005),
        ("sdcnet_s_g2", True, 1.38, 62.53, 0.005),
        ("sdcnet_s_g3", True, 1.04, 50.77, 0.005),
        ("sdcnet_is", True, 2.06, 128.69, 0.33),
        ("sdcnet_is_e6", True, 2.87, 231.60, 0.33),
        ("sdcnet_im", True, 2.71, 202.05, 0.33),
        ("sdcnet_im_e6", True, 4.10, 374.65, 0.33),
    ],
)
def test_sdcnet_counts(name, successive, weights, macs, macs_within):
    found = millions(name, successive=successive)
    assert found == (pytest.approx(weights, abs=0.006), pytest.approx(macs, abs=macs_within))


@pytest.mark.parametrize(
    ("multiplier", "width", "dpdnet", "mobilenet"),
    [
        (1, 1, (0.04, 5.3), (0.05, 8.3)),
        (2, 1, (0.06, 8.9), (0.09, 15.8)),
        (3, 1, (0.09, 12.6), (0.14, 23.3)),
        (4, 1, (0.12, 16.3), (0.18, 30.8)),
        (5, 1, (0.15, 20.0), (0.23, 38.2)),
        (6, 1, (0.17, 23.7), (0.27, 45.7)),
        (5, 1.25, (0.22, 28.3), (0.34, 54.1)),
        (5, 1.5, (0.31, 38.1), (0.49, 73.2)),
        (5, 1.75, (0.42, 49.5), (0.65, 95.6)),
        (5, 2, (0.54, 62.5), (0.85, 121)),
        (5, 2.5, (0.83, 93.1), (1.30, 182)),
        (5, 3, (1.18, 130), (1.86, 257)),
        (5, 4, (2.07, 222), (3.28, 444)),
    ],
)
def test_dpdnet_and_mobilenet_counts(multiplier, width, dpdnet, mobilenet):
    found = millions("dpdnet", multiplier=multiplier, width=width)
    assert found == (pytest.approx(dpdnet[0], abs=0.01), pytest.approx(dpdnet[1], abs=0.5))
    found = millions("mobilenetv2_cifar", expansion=multiplier, width=width)
    assert found == (pytest.approx(mobilenet[0], abs=0.01), pytest.approx(mobilenet[1], abs=1))


@pytest.mark.parametrize(
    ("name", "width", "weights", "macs"),
    [
        ("psdnet50", 32, 1.640, 256),  # The paper prints 1.6 and 208, which no reading gives.
        ("resnet50_cifar", 32, 2.043, 312),  # The paper prints 2.0 and 316.
        ("psdnet50", 16, 0.426, 67),
        ("resnet50_cifar", 16, 0.516, 78),
    ],
)
def test_psdnet_and_resnet_counts(name, width, weights, macs):
    found = millions(name, width=width)
    assert found == (pytest.approx(weights, abs=0.0005), pytest.approx(macs, abs=0.5))


def test_the_tumour_network_is_near_the_papers_count_for_a_case():
    assert 155 * millions("sdcnet_btd")[1] == pytest.approx(1562.39, rel=0.005)


def test_counting_a_fused_network_gives_the_same_and_leaves_it_alone():
    model = create_model("dpdnet")
    assert count_macs(model, (3, 32, 32)) == 23_692_864
    assert model.training and model.features[0].norm.num_batches_tracked == 0


def smooth(model):
    """Swaps ReLU for SiLU, since in a whole network some input to a ReLU rounds across zero."""
    for module in list(model.modules()):
        if isinstance(getattr(module, "relu", None), nn.ReLU):
            module.relu = nn.SiLU()
    return sk.fuse(model)


@pytest.mark.parametrize("name", list_models())
def test_each_network_matches_plain(name):
    config = get_config(name)
    size = 16 if config.input_size == 32 else 40
    model = smooth(create_model(name, num_classes=5, fused=False))
    with sk.use_backend("cpu"):
        x = torch.randn(3, config.in_channels, size, size)
        left = convs_left_in_a_checked_step(model, x, deep=True)
    assert not [shape for shape in left if shape[1] == 1], "depthwise convs ran in PyTorch"


SMALL = SdcNetConfig(widths=(6, 12, 12), repeats=(1, 1, 1), strides=(1, 2, 1), stem_width=6)
SMALL_DPD = DPDNetConfig(
    widths=(8, 8, 12), repeats=(1, 1, 1), strides=(1, 1, 2), stem_width=8, multiplier=2
)


@pytest.mark.parametrize("config", [SMALL, SMALL_DPD], ids=["sdcnet", "dpdnet"])
def test_fused_and_plain_give_the_same_loss_curve(config):
    fused, plain = (create_model(config, 4, fused) for fused in (True, False))
    plain.load_state_dict(fused.state_dict())
    labels = torch.randint(4, (36, 8))
    batches = torch.randn(4, 3, 8, 8)[labels] + 0.5 * torch.randn(36, 8, 3, 8, 8)

    def losses(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, nesterov=True)
        for x, y in zip(batches, labels, strict=True):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            yield loss.item()

    with sk.use_backend("cpu"):
        curve = list(losses(fused))
    assert curve == pytest.approx(list(losses(plain)), rel=1e-3)
    assert sum(curve[-6:]) < 0.8 * sum(curve[:6])


@pytest.mark.parametrize("name", [SMALL, "sdcnet_btd", "dpdnet", "psdnet50"])
def test_classes_and_input_channels_can_be_set(name):
    model = create_model(name, num_classes=7, in_channels=1)
    assert model(torch.randn(2, 1, 16, 16)).shape[:2] == (2, 7)


def test_the_tumour_network_takes_any_slice_size():
    model, x = create_model("sdcnet_btd").eval(), torch.randn(2, 4, 13, 18)
    torch.testing.assert_close(model(x), model(F.pad(x, (0, 6, 0, 3)))[..., :13, :18])


def test_no_reordering_also_turns_off_scr():
    first = [
        create_model("sdcnet_m", fused=False, reorder=r).features[1] for r in ("shuffle", "none")
    ]
    assert first[0].reorder.order[:6] == (0, 1, 2, 36, 37, 38)
    assert first[1].reorder is None and first[1].shortcut is None


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("dpdnet_imgnet", {}, "nearest are dpdnet_imagenet"),
        ("dpdnet", {"multiplyer": 2}, "nearest are multiplier"),
        ("dpdnet", {"width": 0}, "width"),
        ("sdcnet_s", {"num_classes": 0}, "num_classes"),
        ("sdcnet_s", {"widths": (24, 36)}, "2 stage widths, but 7 repeats"),
        ("sdcnet_s", {"groups": (3, 3)}, "2 groups"),
        ("sdcnet_s", {"stem_width": -3}, "stem_width"),
        ("sdcnet_s", {"stem_stride": 0}, "stem_stride"),
        ("sdcnet_s", {"head_width": -1}, "head_width"),
        ("sdcnet_s", {"first_expansion": 0}, "first_expansion"),
        ("sdcnet_is", {"widths": (36, 0, 108, 216)}, "widths"),
        ("dpdnet", {"stem_width": 0}, "stem_width"),
        ("dpdnet", {"stem_stride": -1}, "stem_stride"),
    ],
)
def test_a_bad_name_or_option_is_explained(name, options, message):
    with pytest.raises(ValueError, match=message):
        create_model(name, **options)


@pytest.mark.parametrize("name", list_models())
def test_each_network_is_one_chain(name, never_loses, monkeypatch):
    """Every further chain costs two changes of layout."""
    calls, forward = [], executor.forward
    monkeypatch.setattr(executor, "forward", lambda *args: calls.append(args) or forward(*args))
    model = create_model(name)
    with torch.no_grad():
        model(torch.randn(2, get_config(name).in_channels, 32, 32))
    assert len(calls) == 1
