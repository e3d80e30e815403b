"""One small model of each timm family that has a depthwise conv, fused, against float64."""

import pytest
import timm
import torch
from comparison import TOLERANCE, relative_error
from twins import chains_run_by, plain_twin, randomise

import sdc_kernels as sk

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("never_loses")]

ANY_SIZE = """
    mobileone_s1 convmixer_768_32 test_convnext cpubone_nano csatv2 cspnext_tiny davit_tiny
    edgenext_xx_small test_efficientnet efficientvim_m1 efficientvit_b0 emo_1m fastvit_t8
    focalnet_tiny_srf ghostnetv2_100 hardcorenas_b hgnetv2_b0 iformer_t inception_next_atto
    lcnetv2_small lowformer_b0 test_mambaout caformer_s18 mobilenetv3_small_050 mobilenetv5_base
    mobilevit_xxs nasnetalarge pnasnet5large pvt_v2_b0 rdnet_tiny repghostnet_050 repvit_m0_9
    rexnet_100 shvit_s1 starnet_s050 tiny_vit_5m_224 tinynext_t legacy_xception xception41p
"""
ONE_SIZE = """
    coat_tiny efficientformerv2_s0 efficientvit_m0 gcvit_xxtiny test_coatnet mvitv2_tiny pit_ti_224
    swiftformer_xs twins_svt_small vitamin_small_224 xcit_nano_12_p8_224
"""
SIDES = {"csatv2": 128, "efficientvim_m1": 128, "shvit_s1": 128, "efficientvit_m0": 128}


def awake(model):
    """Layer scales and last norms start at about zero, which would hide their whole branch."""
    with torch.no_grad():
        for parameter in randomise(model).parameters():
            if parameter.abs().max() < 1e-3:
                parameter.normal_(std=0.1)
    return model


def training_step(model, x):
    model.zero_grad()
    torch.manual_seed(0)
    y = model(x)
    y.square().sum().backward()
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    buffers = [buffer for buffer in model.buffers() if buffer.is_floating_point()]
    return [torch.cat([t.flatten() for t in group]) for group in ([y], [y, *buffers], gradients)]


def errors_and_bounds(model, x):
    """Of the output, the buffers and the gradients. Deep networks magnify eager's rounding too."""
    exact = training_step(plain_twin(model), x.double())
    eager = map(relative_error, training_step(plain_twin(model, torch.float32), x), exact)
    floors = 10 * TOLERANCE, TOLERANCE, 2e-2
    bounds = [max(floor, 4 * error) for floor, error in zip(floors, eager, strict=True)]
    return zip(map(relative_error, training_step(model, x), exact), bounds, strict=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*ANY_SIZE.split(), *ONE_SIZE.split()])
def test_a_training_step(name):
    side = SIDES.get(name, 64)
    options = {"img_size": side} if name in ONE_SIZE.split() else {}
    model = sk.fuse(awake(timm.create_model(name, num_classes=5, **options)))
    # One ReLU that rounds across zero can move all gradients, so they get a second batch.
    for x in torch.randn(2, 4, 3, side, side):
        output, buffers, (error, bound) = errors_and_bounds(model, x)
        assert output[0] <= output[1] and buffers[0] <= buffers[1]
        if error <= bound:
            break
    assert error <= bound
    assert chains_run_by(model)
