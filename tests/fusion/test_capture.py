"""When Dynamo is used, how often, and what it leaves behind."""

import gc
import subprocess
import sys
import warnings
import weakref

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from comparison import assert_close
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode
from twins import (
    assert_step_matches,
    captures_of,
    chains_of,
    chains_run_by,
    image,
    plain_twin,
    small_network,
    unit,
    with_forward,
)

import sdc_kernels as sk
from sdc_kernels.fusion.capture.common import location_in
from sdc_kernels.fusion.forward import CALLS_PER_CREDIT

pytestmark = pytest.mark.usefixtures("never_loses")


def test_known_modules_never_import_dynamo_and_others_leave_distributions_checked():
    program = """
import sys, torch, sdc_models, sdc_kernels as sk
from torch import nn
stock = nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.GELU(), sk.SdcBlock(4, 4, groups=2))
for model in sk.fuse(stock), sdc_models.create_model("sdcnet_btd"):
    x = torch.randn(2, 4, 16, 16)
    model(x).sum().backward()
    sk.freeze(model, x)(x)
    assert "100.0%" in sk.explain(model, x)
assert not {"torch._dynamo", "sympy"} & set(sys.modules)
sk.fuse(type("Theirs", (nn.Sequential,), {})(*stock))(x)
assert "torch._dynamo" in sys.modules and torch.distributions.Distribution._validate_args
"""
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", program], check=True)


class Small(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, groups=channels)

    def forward(self, x):
        return self.conv(x)


def test_thirty_models_stay_fused_and_leave_dynamos_settings_alone():
    settings = torch._dynamo.config.get_config_copy(), torch.backends.mkldnn.enabled
    models = [sk.fuse(Small(channels)) for channels in range(2, 32)]
    for model in models:
        model(image(model.conv.groups))
    models[0](image(2)[:2])
    assert all(map(chains_run_by, models))
    assert (torch._dynamo.config.get_config_copy(), torch.backends.mkldnn.enabled) == settings


def test_a_loop_with_ragged_batches_and_changing_sizes_takes_few_captures():
    model = with_forward(lambda self, x: self.b(self.a(x) + x))
    for size in 8, 12, 9, 100:
        for training, batches in (True, (16, 16, 5)), (False, (32, 7, 1)):
            with torch.set_grad_enabled(training):
                for batch in batches:
                    model.train(training)(torch.randn(batch, 4, size, size + 1))
    assert captures_of(model) <= 6
    assert not model._fused_forward.obstacle


def test_size_dependent_padding_is_captured_block_by_block_once_sizes_change():
    conv = timm.layers.Conv2dSame
    blocks = (nn.Sequential(conv(4, 4, 3, 2, groups=4), nn.SiLU()) for _ in range(5))
    model = sk.fuse(nn.Sequential(*blocks))
    for size in 128, 201:
        x = torch.randn(2, 4, size, size + 6)
        assert_close(model(x), plain_twin(model)(x.double()))
    assert "too slow to capture" in model._fused_forward.obstacle[0]
    assert len(chains_run_by(model)) == 1 + 5


@pytest.mark.parametrize("prepare", [sk.fuse, lambda model: sk.freeze(model, image())])
def test_dynamo_keeps_no_model_alive(prepare):
    model = prepare(Small(4))
    model(image())
    weight = weakref.ref(getattr(model, "_model", model).conv.weight)
    del model
    gc.collect(), gc.collect()
    assert weight() is None


def test_a_wrong_call_raises_pytorchs_error_and_is_forgotten():
    model = sk.fuse(Small(4))
    with pytest.raises(RuntimeError, match="to have 4 channels"):
        model(image(3))
    model(image())
    assert chains_run_by(model)


def test_an_error_in_the_graph_is_raised_once():
    model = with_forward(lambda self, x: torch.linalg.cholesky(-(self.a(x)[..., :5, :] ** 2)))
    with pytest.raises(torch.linalg.LinAlgError):
        model(image())
    assert model.a[1].num_batches_tracked == 1


def test_without_dynamo_blocks_of_known_layers_stay_fused():
    model, x = sk.fuse(small_network()), image(3)
    with torch.compiler.set_stance("force_eager"):
        assert_close(plain_twin(model)(x.double()), model(x))
        assert "Dynamo is switched off" in sk.explain(model, x)
    assert len(chains_run_by(model)) == 2


def test_a_lazy_layer_draws_its_weights_as_in_pytorch():
    outputs = []
    for prepare in sk.fuse, sk.unfuse:
        torch.manual_seed(0)
        model = prepare(nn.Sequential(unit(4, 4, 3, groups=4), nn.LazyConv2d(2, 1), nn.Dropout()))
        outputs.append(torch.stack([model(image()), model(image())]))
    assert_close(*outputs)


class Rounding(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result.round() if function is F.conv2d else result


@pytest.mark.parametrize("captured", [True, False])
def test_modes_see_every_op(captured):
    model, x = sk.fuse(small_network(captured)).eval(), image(3)
    plain, frozen, counts = plain_twin(model, torch.float32), sk.freeze(model, x), set()
    model(x)
    with Rounding():
        assert torch.equal(model(x), plain(x)) and torch.equal(frozen(x), plain(x))
    for network in model, plain:
        with FlopCounterMode(display=False) as counter:
            network(x)
        counts.add(counter.get_total_flops())
    assert len(counts) == 1


def test_a_default_device_is_no_mode():
    model = sk.fuse(Small(4))
    with torch.device("cpu"):
        model(image())
    assert chains_run_by(model)


def test_numpy_scalars_in_stock_layers():
    conv = nn.Conv2d(4, 4, np.int64(3), np.int64(2), np.int64(1), groups=np.int64(4))
    model = sk.fuse(nn.Sequential(conv, nn.BatchNorm2d(4, np.float64(1e-3))))
    assert_step_matches(model, image())
    assert chains_run_by(model)


class Printing(nn.Module):
    def forward(self, x):
        print(x.shape)
        return x


def test_one_awkward_layer_leaves_the_rest_of_a_sequential_fused():
    model = sk.fuse(nn.Sequential(*unit(4, 4, 3, groups=4), Printing(), *unit(4, 4, 3, groups=2)))
    assert_step_matches(model, image())
    assert chains_of(model, image()) == [("0",), ("4",)]
    model[1].register_forward_hook(lambda module, inputs, output: 2 * output)
    model[6] = nn.Tanh()
    assert_step_matches(model, image())


def test_a_refusal_does_not_outlive_its_cause():
    model, x = sk.fuse(Small(4)), image()
    with torch.compiler.set_stance("force_eager"), pytest.warns(match="nothing in this"):
        model(x)
    for _ in range(CALLS_PER_CREDIT):
        model(x)
    assert chains_run_by(model)


def test_a_lazy_layer_brings_no_false_warning():
    model = sk.fuse(nn.Sequential(nn.LazyConv2d(4, 3, groups=4), nn.ReLU()))
    with warnings.catch_warnings(action="error"):
        model(image()), model(image())
    assert chains_run_by(model)


def test_a_line_of_torchvision_can_be_blamed():
    file = torch.__file__.replace("torch/__init__", "torchvision/ops/misc")
    assert location_in([(file, 7), (torch.__file__, 1)]) == f"{file}:7"
