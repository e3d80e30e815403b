"""Each way to write an op that chains take: its numbers, draws, dtypes and strides."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
import torchvision
from comparison import assert_close
from timm.layers import FrozenBatchNormAct2d, LayerNorm2d, drop_path
from torch import nn
from torchvision.ops import stochastic_depth
from twins import (
    assert_step_matches,
    captures_of,
    chains_of,
    chains_run_by,
    image,
    plain_twin,
    randomise,
    recorded_ops,
    unit,
    with_forward,
)

import sdc_kernels as sk
from sdc_kernels.chain.ops import Activation, Affine

pytestmark = pytest.mark.usefixtures("never_loses")
WORK = "convolution", "linear", "batch_norm", "layer_norm", "gelu", "elu", "glu", "leaky_relu"
WORK += "avg_pool2d", "max_pool2d", "upsample_bilinear2d", "upsample_nearest2d", "sigmoid"


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def assert_like_eager(model, x):
    """The same seed must give the same masks, and leave the generator in the same state."""
    twin = plain_twin(model, torch.float32)
    assert_step_matches(model, x)
    outcomes = []
    for network in model, twin:
        torch.manual_seed(1)
        with recorded_ops() as names:
            y = network(x.detach().requires_grad_())
        outcomes.append((y.stride(), y.dtype, float(torch.rand(())), set(names)))
    assert outcomes[0][:3] == outcomes[1][:3]
    assert not outcomes[0][3] & {f"aten::{name}" for name in WORK}


def depthwise(*args, conv=nn.Conv2d, **options):
    return conv(4, 4, *args, groups=4, **options)


def sequence(*args, **options):
    return depthwise(*args, conv=nn.Conv1d, **options)


STOCK_LAYERS = {
    "dilated": lambda: [depthwise(3, padding=2, dilation=(2, 1))],
    "rectangular": lambda: [depthwise((1, 5), (2, 1), (0, 2)), nn.AvgPool2d((1, 2))],
    "same": lambda: [depthwise((2, 4), padding="same", dilation=(3, 1))],
    "ceil_mode": lambda: [depthwise(1), nn.MaxPool2d(3, 2, ceil_mode=True)],
    "uncounted padding": lambda: [depthwise(1), nn.AvgPool2d(3, 2, 1, True, False)],
    "padding layer": lambda: [nn.ZeroPad2d((0, 2, 1, 0)), depthwise(3, 2, 1)],
    "activations": lambda: [nn.ELU(0.5), depthwise(3), nn.GELU("tanh"), nn.LeakyReLU(0.2, True)],
    "GLU": lambda: [depthwise(3), nn.GLU(1), nn.GELU()],
    "bilinear": lambda: [depthwise(3), nn.UpsamplingBilinear2d((7, 5))],
    "fractional": lambda: [depthwise(3), nn.Upsample(scale_factor=(1.5, 2))],
    "dropout": lambda: [depthwise(3), nn.Dropout(0.3), nn.Dropout2d(0.4, True), depthwise(1)],
    "1-D": lambda: [sequence(3, 2, 1), nn.BatchNorm1d(4), nn.SiLU(), nn.Conv1d(4, 6, 1), nn.GLU(1)],
    "1-D causal": lambda: [nn.ConstantPad1d((4, 0), 0.0), sequence(3, dilation=2), nn.AvgPool1d(2)],
    "1-D pools": lambda: [nn.MaxPool1d(2), sequence(3, padding="same"), nn.AdaptiveAvgPool1d(1)],
    "1-D dropout": lambda: [sequence(3), nn.Dropout(0.3), nn.Dropout1d(0.4), sequence(1)],
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", STOCK_LAYERS)
def test_stock_layers_are_read_into_one_chain(name):
    model = sk.fuse(randomise(nn.Sequential(*STOCK_LAYERS[name]())))
    x = torch.randn(3, 4, 9) if "1-D" in name else image()
    for batch in x, channels_last(x):
        assert_like_eager(model, batch)
    assert (len(chains_run_by(model)), captures_of(model)) == (1, 0)
    assert_close(sk.freeze(model, x)(x), plain_twin(model).eval()(x.double()))


@pytest.mark.parametrize("name", ["leaky_relu", "elu", "gelu"])
def test_our_functions_and_layers_take_the_new_activations(name):
    layer, x = sk.DepthwiseConv2d(4, activation=name), image()
    expected = getattr(F, name)(layer.conv(x))
    assert_close(layer(x), expected)
    assert_close(sk.functional.depthwise_conv2d(x, layer.conv.weight, activation=name), expected)


@pytest.mark.filterwarnings("ignore:nothing in this")
def test_sequences_that_suit_no_chain_behave_as_before():
    layers = sequence(3), nn.Dropout(), nn.BatchNorm1d(4), nn.AvgPool1d(2)
    model = sk.fuse(nn.Sequential(*layers))
    twin, x = plain_twin(model, torch.float32), torch.randn(3, 4, 6)
    unbatched = ((torch.manual_seed(0), network(x[0]))[1] for network in (model, twin))
    assert torch.equal(*unbatched)
    for bad in x[:, :3], x[..., :3], x[..., None], x[0, 0], x.double():
        with pytest.raises((RuntimeError, ValueError)) as theirs:
            twin(bad)
        with pytest.raises(theirs.type) as ours:
            model(bad)
        assert str(ours.value) == str(theirs.value)


def branches(self, x):
    out = 0
    for branch in self.a, self.b:
        out += branch(x)
    out += 0
    out -= x
    out *= 0.5
    return out


def ghost(self, x):
    y = torch.cat([z := self.a(x)[:, :2], self.half_a(z)], 1)[:, :4, :, :]
    y += x
    return y * F.interpolate(F.avg_pool2d(self.b(x), 2).sigmoid(), size=y.shape[-2:])


def convnext(self, x):
    y = F.layer_norm(self.a(x).permute(0, 2, 3, 1), (4,), self.scale, self.shift)
    y = (self.scale * self.narrow(F.gelu(self.widen(y)))).permute(0, 3, 1, 2)
    y += x
    return y


def written_layer_norm(self, x):
    x = self.a(x)
    mean = x.mean(1, keepdim=True)
    variance = (x - mean).pow(2).mean(1, keepdim=True)
    x = (x - mean) / torch.sqrt(variance + 1e-2)
    return self.scale[:, None, None] * x + self.shift[:, None, None]


def excited(self, x):
    y = self.a(x)
    gate = self.narrow(F.silu(self.widen(F.adaptive_avg_pool2d(y, 1).view(len(x), 4)))).sigmoid()
    return y * gate.view(len(x), 4, 1, 1).expand_as(y) + gate[:, :, None, None] * x


def tokens(self, x):
    y = self.widen(self.a(x).flatten(2).transpose(1, 2))
    y = self.narrow(F.dropout(y, 0.2))
    return self.b(y.transpose(1, 2).reshape(x.shape))


def mix_ffn(self, x):
    """As in SegFormer, where the tokens come out of attention."""
    tokens = x.flatten(2).transpose(1, 2).flip(1)
    y = self.narrow(self.widen(F.layer_norm(tokens, (4,), self.scale)))
    y = self.a(y.transpose(1, 2).view(x.shape))
    return tokens + F.gelu(y.flatten(2).transpose(1, 2))


def floored_drop_path(x):
    mask = torch.floor(torch.rand((len(x), 1, 1, 1), device=x.device) + 0.6)
    return x.div(0.6) * mask


def dropped(self, x):
    x = x + drop_path(self.a(x), 0.4, True)
    x = x + stochastic_depth(x, 0.4, "row")
    x = x + stochastic_depth(floored_drop_path(x), 0.2, "batch")
    return self.b(F.dropout(x, 0.3))


def conformer(self, x):
    y = F.layer_norm(x, (4,), self.scale).transpose(1, 2)
    y = F.glu(F.conv1d(y, self.widen.weight[..., None]), 1)
    y = F.conv1d(y, self.a[0].weight[:, :, 0], padding=2, groups=4)[..., :-2]
    y = F.batch_norm(y, None, None, self.scale, self.shift, True)
    return x + F.dropout(F.silu(y), 0.2).transpose(1, 2)


FORWARDS = {
    "branches": branches,
    "numbers": lambda self, x: self.b(1 - 2 * (self.a(x) + 3) / 5 - x).neg(),
    "products": lambda self, x: self.b((y := self.a(x)) * x * (y * y) + y**2),
    "a map twice": lambda self, x: torch.cat([y := self.a(x), y, y + y], 1),
    "pixel gates": lambda self, x: (
        (y := self.a(x))[:, :1].sigmoid() * self.b(x) + y.mean((2, 3), keepdim=True) * y[:, 3:]
    ),
    "whole-map pools": lambda self, x: (
        F.avg_pool2d(y := self.a(x), y.shape[2:]) + F.avg_pool2d(x, 64, ceil_mode=True)
    ),
    "ghost": ghost,
    "frozen norms": lambda self, x: self.timm_norm(self.b[0](self.norm(self.a[0](x)))),
    "scales": lambda self, x: (
        self.gain
        * (self.a(x).mul(self.scale.reshape(1, -1, 1, 1)) - self.shift.view(4, 1, 1))
        / self.scale.exp()[:, None, None]
    ),
    "computed weight": lambda self, x: F.conv2d(
        F.pad(self.a(x), (1, 0)), F.normalize(self.b[0].weight, dim=2) * 2, groups=4
    ),
    "drop path": dropped,
    "ConvNeXt": convnext,
    "LayerNorm2d": lambda self, x: self.b(self.layer_norm(self.a(x))),
    "written LayerNorm": written_layer_norm,
    "linear gate": excited,
    "tokens": tokens,
    "cropped": lambda self, x: F.conv2d(x, self.a[0].weight, None, 1, 2, groups=4)[..., :-2, :-1],
    "Conformer": conformer,
}


def written(forward):
    model = with_forward(forward)
    model.scale, model.shift = nn.Parameter(torch.rand(4) + 0.5), nn.Parameter(torch.randn(4))
    model.gain = nn.Parameter(torch.tensor(0.7))
    model.widen, model.narrow = nn.Linear(4, 8), nn.Linear(8, 4)
    model.norm = torchvision.ops.FrozenBatchNorm2d(4)
    model.timm_norm = FrozenBatchNormAct2d(4, act_layer=nn.SiLU)
    model.layer_norm = LayerNorm2d(4, eps=1e-2)
    for buffer in *model.norm.buffers(), *model.timm_norm.buffers():
        buffer.uniform_(0.5, 1.5)
    return model


def input_for(name):
    return torch.randn(5, 7, 4) if name == "Conformer" else torch.randn(5, 4, 6, 5)


@pytest.mark.parametrize("name", FORWARDS)
def test_forwards_are_captured_into_one_chain(name):
    model = written(FORWARDS[name])
    assert_like_eager(model, input_for(name))
    assert len(chains_run_by(model)) == 1


def test_tokens_become_maps_ahead_of_the_conv_that_needs_them():
    model = written(mix_ffn)
    assert_like_eager(model, torch.randn(5, 4, 6, 5))
    assert len(chains_run_by(model)) == 1
    assert_step_matches(model, torch.randn(5, 4, 5, 6))


@pytest.mark.slow
@pytest.mark.parametrize("name", FORWARDS)
def test_forwards_in_other_layouts_sizes_and_modes(name):
    model, x = written(FORWARDS[name]), input_for(name)
    larger = torch.cat([x, -x], 1 if x.dim() == 3 else 2)
    for batch in (
        channels_last(x),
        x[:2],
        larger,
        larger[:, 1:] if x.dim() == 3 else larger[:, :, 1:],
    ):
        assert_like_eager(model, batch)
    assert len(chains_run_by(model)) == captures_of(model)
    twin = plain_twin(model, torch.float32)
    runs = [(torch.autocast("cpu")(model), torch.autocast("cpu")(twin), 0.05)]
    runs.append(
        (torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager"), twin, 1e-5)
    )
    runs.append((sk.freeze(model, x), copy.deepcopy(twin).eval(), 1e-5))
    torch._dynamo.reset()
    for ours, theirs, tolerance in runs:
        found, expected = ((torch.manual_seed(0), run(x))[1] for run in (ours, theirs))
        assert (found.dtype, found.stride()) == (expected.dtype, expected.stride())
        assert_close(found, expected, tolerance=tolerance)


def test_a_frozen_model_computes_its_scales_once_and_folds_them():
    model, x = written(FORWARDS["frozen norms"]), image()
    frozen = sk.freeze(model, x)
    with recorded_ops() as names:
        y = frozen(x)
    assert_close(y, plain_twin(model)(x.double()))
    assert not {"aten::rsqrt", "aten::mul", "aten::reshape"} & set(names)


def test_neighbouring_scales_and_shifts_take_one_link():
    model = written(lambda self, x: F.gelu(self.norm(2 * self.a[0](x)) + 1))
    assert_like_eager(model, image())
    ((link,),) = (segment.chain.links for segment in chains_run_by(model))
    assert (link.norm, link.activation) == (Affine(True, True, 2, 1), Activation.GELU)


def test_a_size_that_varies_takes_no_new_capture():
    model = written(
        lambda self, x: F.interpolate(
            self.a(x), self.b(F.avg_pool2d(x, 2)).shape[2:], mode="bilinear"
        )
    )
    for height, width in (6, 5), (7, 8), (9, 6), (5, 7):
        assert_like_eager(model, torch.randn(3, 4, height, width))
    assert captures_of(model) == 2


def test_masks_are_drawn_once_where_the_chain_runs_as_written(monkeypatch):
    monkeypatch.setattr("sdc_kernels.cpu.executor.would_lose", lambda call: "it is slow here")
    model, x = written(dropped), image()
    with pytest.warns(UserWarning, match="nothing in this"):
        found, expected = (
            (torch.manual_seed(0), m(x))[1] for m in (model, plain_twin(model, x.dtype))
        )
    assert torch.equal(found, expected)


def test_draws_keep_their_order():
    model = written(lambda self, x: self.b(drop_path(F.dropout(self.a(x), 0.3) + x, 0.4, True)))
    assert_like_eager(model, torch.randn(8, 4, 3, 3))


def test_a_buffer_that_served_as_a_scale_or_a_shift_may_move_on():
    def forward(self, x):
        y = self.a(x.detach() * self.centre + self.centre)
        self.centre.add_(1)
        return y

    model = with_forward(forward)
    model.register_buffer("centre", torch.randn(4, 1, 1))
    assert_step_matches(model, image())


def test_a_transformers_layers_stay_with_pytorch():
    def forward(self, x):
        x = x + self.narrow(F.gelu(self.widen(x)))
        x = x + self.filter(x.transpose(1, 2)).transpose(1, 2)
        return x + self.narrow(F.gelu(self.widen(F.layer_norm(x, (4,)))))

    model, x = written(forward), torch.randn(3, 7, 4)
    model.filter = sequence(3, padding=1)
    assert_step_matches(model, x)
    assert chains_of(model, x) == [("filter",)]


def test_a_chain_is_cut_where_its_back_end_lacks_an_op(monkeypatch):
    monkeypatch.setitem(sk.runtime.backends.BY_DEVICE, "cpu", "triton")
    lacks = lambda action: "no ELU here" if action is Activation.ELU else None  # noqa: E731
    monkeypatch.setattr("sdc_kernels.gpu.coverage.lacks", lacks)
    model = sk.fuse(nn.Sequential(unit(4, 4, 3, 1, 4, nn.ELU), unit(4, 4, 3, 1, 4)))
    with sk.use_backend("cpu"):
        report = sk.explain(model, image())
    assert "in 2 chains" in report and "elu in 0.2: no ELU here" in report


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("scale", [1.1, 2.1, 0.7])
def test_fractional_scales(mode, scale):
    model = nn.Sequential(depthwise(3, padding=1), nn.Upsample(scale_factor=scale, mode=mode))
    model.append(depthwise(1))
    with warnings.catch_warnings(action="ignore"):
        assert_step_matches(sk.fuse(model), torch.randn(2, 4, 9, 8))


def test_resizing_compiles():
    model, x = sk.fuse(nn.Sequential(depthwise(3), nn.Upsample(scale_factor=2))), image()
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))


def test_a_broadcast_operand_leaves_the_masks_as_they_are():
    def forward(self, x):
        return self.b(F.dropout(x.mean((2, 3), keepdim=True).expand_as(x) + self.a(x), 0.3))

    assert_like_eager(written(forward), channels_last(image()))


def test_a_frozen_sequence_can_be_changed_in_place():
    x, shift = torch.randn(3, 4, 9), torch.zeros(4, 1, requires_grad=True)
    y = sk.freeze(nn.Sequential(sequence(3), nn.ReLU()), x)(x)
    y += shift
    y.sum().backward()
    assert shift.grad.tolist() == [[21]] * 4


def test_turning_off_autocast_matters_only_while_it_is_on():
    def forward(self, x):
        y = self.a(x)
        with torch.autocast("cpu", enabled=False):
            return self.b(y.to(x.dtype))

    model = written(forward)
    assert_like_eager(model, image())
    assert len(chains_run_by(model)) == 1
    with torch.autocast("cpu"):
        assert model(image()).dtype == torch.float32
