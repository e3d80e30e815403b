"""The chains that are found in hand-written forwards."""

import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from comparison import assert_close
from torch import nn
from twins import (
    assert_same_state,
    assert_step_matches,
    chains_of,
    chains_run_by,
    image,
    plain_convs,
    plain_twin,
    randomise,
    small_network,
    unit,
    with_forward,
)

import sdc_kernels as sk

pytestmark = pytest.mark.usefixtures("never_loses")


def shuffled(x):
    n, c, h, w = x.shape
    return x.reshape(n, 2, c // 2, h, w).permute(0, 2, 1, 3, 4).reshape(n, -1, h, w)


def in_place_sum(self, x):
    y = F.silu(self.a(x), inplace=True)
    y += x
    return self.b(y)


def aliased_in_place(self, x):
    y = self.a(x)
    F.silu(y, inplace=True)
    return y + self.b(y)


def split_and_joined(self, x):
    left, right = self.a(x).split([2, 2], dim=1)
    return self.b(shuffled(torch.cat([self.half_a(right), left], 1)))


ONE_CHAIN = {
    "intermediate read later": lambda self, x: (self.b(y := self.a(x)), y.tanh()),
    "conv read twice": lambda self, x: self.b(self.a[1](y := self.a[0](x)) + y),
    "functional activations": lambda self, x: self.b(F.hardswish(self.a(x)).sigmoid()),
    "activation first": lambda self, x: self.b(self.a(F.silu(x))),
    "gate": lambda self, x: self.b((y := self.a(x)) * y.mean((-1, -2), keepdim=True).sigmoid()),
    "pool and upsample": lambda self, x: F.interpolate(F.avg_pool2d(self.a(x), 2), scale_factor=2),
    "index list": lambda self, x: self.b(self.a(x)[:, [2, 0, 3, 1]]),
    "channel_shuffle": lambda self, x: self.b(F.channel_shuffle(self.a(x), 2)),
    "slice returned": lambda self, x: self.b(self.a(x))[:, 1::2],
    "mean": lambda self, x: self.a(x).mean([2, 3]).sigmoid(),
    "sliced Sequential": lambda self, x: self.b(self.a[:1](x)),
    "unused branch": lambda self, x: (self.a(x), self.b(x))[1],
    "shared conv": lambda self, x: self.a[0](self.a[0](x)),
    "asks for channels": lambda self, x: self.b(self.a(x)) if x.size(1) == 4 else None,
    "asks for a type": lambda self, x: self.a(x) if isinstance(x, torch.Tensor) else None,
    "sum of branches": lambda self, x: sum(branch(x) for branch in (self.a, self.b)),
    "residual around a plain op": lambda self, x: self.b(self.a(y := x.tanh()) + y),
    "cast to its own dtype": lambda self, x: self.b(self.a(x).to(x.dtype)),
    "computed weight": lambda self, x: self.b(F.conv2d(x, self.a[0].weight.tanh(), groups=4)),
    "padded all round": lambda self, x: self.b[1](
        F.conv2d(F.pad(self.a(x), [2] * 4), self.b[0].weight, groups=4)
    ),
    "padded as TensorFlow does": lambda self, x: F.conv2d(
        F.pad(self.a(x), (1, 1, 0, 1)), self.b[0].weight, stride=2, groups=4
    ),
    "in-place sum": in_place_sum,
    "aliased in place": aliased_in_place,
    "split and joined": split_and_joined,
}


@pytest.mark.parametrize("name", ONE_CHAIN)
def test_forwards_that_make_one_chain(name):
    model = with_forward(ONE_CHAIN[name])
    assert_step_matches(model, image())
    assert len(chains_run_by(model)) == 1
    assert plain_convs(model, image().requires_grad_()) == 0


def changed_through_a_view(self, x):
    y = self.a(x)
    y[:, :2].mul_(3)
    return self.b(y)


def view_taken_before_a_change(self, x):
    y = self.a(x)
    half = y[:, 2:]
    y += x
    return self.half_a(half)


def assigned_into(self, x):
    y = self.a(x)
    y[:, 0] = 1.0
    return self.b(y)


def added_to_its_own_input(self, x):
    x = 2 * x
    x += self.a(x.sigmoid())
    return x


def without_grad(self, x):
    with torch.no_grad():
        y = self.a(x)
    return self.b(x) + y


SPLIT = {
    "intermediate returned": lambda self, x: (y := self.a(x), self.b(y)),
    "other activation": lambda self, x: self.b(F.gelu(self.a(x))),
    "scaled": lambda self, x: self.b(x + 0.5 * self.a(x)),
    "broadcast sum": lambda self, x: self.b((y := self.a(x)) + y.mean((2, 3), keepdim=True)),
    "repeated index": lambda self, x: self.b(self.a(x)[:, [0, 0, 1, -1]]),
    "padded unevenly": lambda self, x: F.conv2d(
        F.pad(self.a(x), (0, 2, 1, 0)), self.b[0].weight, groups=4
    ),
    "cropped": lambda self, x: self.b(self.a(x)[:, :, :5]),
    "transposed map": lambda self, x: self.b(self.a(x).transpose(2, 3)),
    "map reshaped": lambda self, x: self.b(self.a(x).reshape(-1, 4, x.size(3), x.size(2))),
    "joined along the batch": lambda self, x: self.b(torch.cat([self.a(x), x])),
    "shared norm": lambda self, x: self.a(self.a(x)),
    "random noise": lambda self, x: self.b(self.a(x) * torch.rand(4, 1, 1)),
    "data-dependent": lambda self, x: self.a(x) if x.sum() > 0 else self.b(x),
    "size-dependent": lambda self, x: self.a(x) if x.size(2) > 5 else self.b(x),
    "device-dependent": lambda self, x: self.a(x) if x.device.type == "cpu" else self.b(x),
    "dtype-dependent": lambda self, x: self.a(x) if x.dtype.is_complex else self.b(x),
    "changed through a view": changed_through_a_view,
    "view taken before a change": view_taken_before_a_change,
    "assigned into": assigned_into,
    "added to its own input": added_to_its_own_input,
    "without grad": without_grad,
}


@pytest.mark.parametrize("name", SPLIT)
def test_forwards_that_are_fused_in_parts(name):
    model = with_forward(SPLIT[name])
    for x in image(), -image()[:, :, :5]:
        assert_step_matches(model, x)
    assert plain_convs(model, image().requires_grad_()) == 0


ON_STORED_TENSORS = {
    "learned gate": lambda self, x: self.a(x) * self.shares.sigmoid()[1],
    "weighted sum": lambda self, x: self.b((w := F.relu(self.shares))[0] * self.a(x) + w[1] * x),
    "learned input": lambda self, x: self.a(self.maps) + self.b(x),
    "normed": lambda self, x: self.a[1](self.maps) + self.b(x),
    "joined": lambda self, x: torch.cat([self.maps, self.a(x)], 1),
    "asks for a buffer's type": lambda self, x: (
        self.a(x) if isinstance(self.a[1].running_mean, nn.Parameter) else self.b(x)
    ),
}


@pytest.mark.parametrize("name", ON_STORED_TENSORS)
def test_calls_on_parameters_and_buffers(name):
    model = with_forward(ON_STORED_TENSORS[name])
    model.shares, model.maps = nn.Parameter(torch.rand(2)), nn.Parameter(image())
    assert_step_matches(model, image())
    assert chains_run_by(model)


def returns_features(self, x):
    y = self.a(x)
    z = self.b(y) + y
    return z, y


def returns_an_alias(self, x):
    y = self.a(x)
    return self.b(y) + y, y.contiguous().to(x.dtype)


def returns_a_view_that_it_goes_on_from(self, x):
    y = self.a(x).tanh().view(x.shape)
    return self.b(y) + y, y


def shows_features_to_a_hook(self, x):
    y = self.a(x)
    return self.probe(self.b(y) + y, y)


def retains_a_gradient(self, x):
    y = self.a(x)
    z = self.b(y) + y
    y.retain_grad()
    return z, y


def differentiates_itself(self, x):
    y = self.a(x)
    z = self.b(y) + y
    (slope,) = torch.autograd.grad((z * y).sum(), y, create_graph=True)
    return z * slope, z


class Pair(nn.Module):
    def forward(self, z, y):
        return z, y


@pytest.mark.parametrize(
    "forward",
    [
        returns_features,
        returns_an_alias,
        returns_a_view_that_it_goes_on_from,
        shows_features_to_a_hook,
        retains_a_gradient,
        differentiates_itself,
    ],
)
def test_features_that_other_code_sees_get_their_whole_gradient(forward):
    def slope(model, x):
        z, y = model(x)
        return torch.autograd.grad((z * y).sum(), y)[0]

    model, x = with_forward(forward), image()
    model.probe = Pair()
    model.probe.register_forward_hook(lambda *_: None)
    assert_close(slope(model, x), slope(plain_twin(model), x.double()))
    assert chains_of(model, x) == [("a.0",), ("b.0",)]


def test_an_in_place_activation_still_changes_the_callers_input():
    model, x = with_forward(lambda self, x: self.a(F.relu(x, inplace=True))), image()
    model(x)
    assert x.min() == 0


def test_output_of_a_transposed_map_is_viewable():
    model = with_forward(lambda self, x: self.a(x).view(x.size(0), -1))
    assert_step_matches(model, image().contiguous(memory_format=torch.channels_last).mT)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x, y: [self.b(self.a(x).contiguous())],
        lambda self, x, y: [self.b(shuffled(self.a(x)))],
        lambda self, x, y: [self.a(x), self.b(y)],
        lambda self, x, y: [torch.cat([self.a(x), y], 1), self.b(x[:, :4]) + y],
    ],
)
def test_outputs_have_the_plain_models_strides(forward):
    model, inputs = with_forward(forward), (image().to(memory_format=torch.channels_last), image())
    expected = plain_twin(model, torch.float32)(*inputs)
    assert [y.stride() for y in model(*inputs)] == [y.stride() for y in expected]


@pytest.mark.filterwarnings("ignore:nothing in this")
def test_an_in_place_sum_keeps_its_dtype_under_autocast():
    model = with_forward(lambda self, x: self.a(x).add_(x))
    with torch.autocast("cpu"):
        assert model(image()).dtype == torch.bfloat16


def test_a_child_that_may_return_none():
    class Maybe(nn.Module):
        def forward(self, x):
            return None if x.sum() < 1e9 else x

    def forward(self, x):
        extra = self.maybe(x)
        return self.a(x) if extra is None else extra

    model = with_forward(forward)
    model.maybe = Maybe()
    assert_step_matches(model, image())


def test_keyword_and_constant_arguments():
    def forward(self, x, deep=False, skip=None):
        y = self.b(self.a(x)) if deep else self.a(x)
        return {"y": y if skip is None else y + skip}

    model, x = with_forward(forward).eval(), image()
    twin = plain_twin(model, torch.float32)
    for options in {}, {"deep": True}, {"skip": -x}, {"skip": x[:1]}, {"deep": object()}:
        assert_close(model(x=x, **options)["y"], twin(x, **options)["y"])
    assert list(inspect.signature(model.forward).parameters) == ["x", "deep", "skip"]


def test_a_lone_conv():
    conv = sk.fuse(nn.Conv2d(4, 8, 3, groups=4))
    assert_step_matches(conv, image())
    assert plain_convs(conv, image()) == 0


class Tagged(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore:nothing in this")
def test_inputs_that_suit_no_chain_behave_as_before():
    model = sk.fuse(nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.ReLU()))
    twin, x = plain_twin(model, torch.float32), image()
    assert torch.equal(model(x[0]), twin(x[0]))
    assert type(model(x.as_subclass(Tagged))) is Tagged
    assert model.to("meta")(x.to("meta")).shape == twin(x).shape
    model = sk.fuse(copy.deepcopy(twin))
    for bad in image(3), x.double(), x.long(), x[:, :, :2], None:
        with pytest.raises((RuntimeError, TypeError)) as theirs:
            twin(bad)
        with pytest.raises(theirs.type) as ours:
            model(bad)
        assert str(ours.value) == str(theirs.value)


def test_a_forced_back_end_raises_where_it_cannot_serve():
    model = sk.fuse(nn.Sequential(nn.Conv2d(4, 4, 3, groups=4)))
    with sk.use_backend("cpu"):
        with pytest.raises(ValueError, match=r"\(N, C, H, W\)"):
            model(image()[0])
        with pytest.raises(RuntimeError, match="float64"):
            model.double()(image().double())


def test_a_chain_that_would_lose_runs_as_written(monkeypatch):
    monkeypatch.setattr("sdc_kernels.cpu.executor.would_lose", lambda call: "it is slow here")
    model, x = sk.fuse(small_network()), image(3)
    with pytest.warns(UserWarning, match="nothing in this Sequential runs fused"):
        assert torch.equal(plain_twin(model, torch.float32)(x), model(x))
    assert "it is slow here" in sk.explain(model, x)


def test_the_successive_layer_is_one_chain():
    assert chains_of(sk.SuccessiveDepthwiseConv2d(4), image()) == [("first.conv", "second.conv")]


@pytest.mark.parametrize("block", [sk.PSDBlock, sk.DPDBlock])
def test_our_own_blocks_fuse_even_with_one_group(block):
    model = sk.fuse(nn.Sequential(randomise(block(1, 1))))
    assert plain_convs(model, image(1)) == plain_convs(model[0], image(1)) == 0


def reuses_a_buffer(model, x):
    buffer = x.numpy().copy()
    y = model(torch.from_numpy(buffer))
    buffer[:] = 0
    return y


def adds_to_its_input(model, x):
    x = 2 * x.requires_grad_()
    x += model(x)
    return x


@pytest.mark.parametrize("call", [reuses_a_buffer, adds_to_its_input])
@pytest.mark.parametrize("captured", [True, False])
def test_an_input_that_pytorch_does_not_keep_may_change(call, captured):
    layers = nn.Sequential(nn.ReLU(), unit(4, 4, 3, groups=4))
    model = with_forward(lambda self, x: self.a(x.relu())) if captured else sk.fuse(layers)
    twin, x = plain_twin(model), image()
    for network, batch in (model, x.clone()), (twin, x.double()):
        call(network, batch).sin().sum().backward()
    assert_same_state(model, twin)
    assert chains_run_by(model)


def test_a_frozen_stem_does_not_need_its_input_again():
    model = sk.fuse(randomise(nn.Sequential(unit(4, 4, 3, groups=4), unit(4, 4))))
    model[0][0].requires_grad_(False)
    twin, x = plain_twin(model), image()
    for network, batch in (model, x), (twin, x.double()):
        reuses_a_buffer(network, batch).sin().sum().backward()
    assert_same_state(model, twin)


@pytest.mark.parametrize("captured", [True, False])
def test_a_norm_reads_the_statistics_that_an_earlier_one_has_just_updated(captured):
    model = with_forward(lambda self, x: self.b(self.a(x)))
    first, second = model.a[1], model.b[1].eval()
    model = model if captured else sk.fuse(nn.Sequential(model.a, model.b))
    model(image())
    second.running_mean, second.running_var = first.running_mean, first.running_var
    twin, x = plain_twin(model, torch.float32), 3 * image() + 1
    assert_close(model(x), twin(x))
