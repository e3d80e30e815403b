"""What `fuse` finds in hand-written models, and what it must leave as it was."""

import collections
import copy
import inspect
import io
import pickle
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import assert_close
from torch import nn
from torch.nn.utils import parametrizations, prune
from twins import (
    Inverted,
    assert_step_matches,
    chains_of,
    plain_convs,
    plain_twin,
    randomise,
    small_network,
    unit,
)

import sdc_kernels as sk
from sdc_kernels.fusion.install import FREE_PLANS

pytestmark = pytest.mark.usefixtures("never_loses")


def image(channels=4):
    return torch.randn(3, channels, 6, 5)


def with_forward(forward):
    """A fused module with two depthwise units, `a` and `b`, and this forward."""
    model = type("Written", (nn.Module,), {"forward": forward})()
    model.a, model.b = (unit(4, 4, 3, groups=4, activation=nn.Identity) for _ in range(2))
    model.half_a = unit(2, 2, 3, groups=2)
    return sk.fuse(randomise(model))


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
    "intermediate returned": lambda self, x: (y := self.a(x), self.b(y)),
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
    "in-place sum": in_place_sum,
    "aliased in place": aliased_in_place,
    "split and joined": split_and_joined,
}


@pytest.mark.parametrize("name", ONE_CHAIN)
def test_forwards_that_make_one_chain(name):
    model = with_forward(ONE_CHAIN[name])
    assert_step_matches(model, image())
    assert len(chains_of(model, image())) == 1
    assert plain_convs(model, image()) == 0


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


def without_grad(self, x):
    with torch.no_grad():
        y = self.a(x)
    return self.b(x) + y


SPLIT = {
    "other activation": lambda self, x: self.b(F.gelu(self.a(x))),
    "scaled": lambda self, x: self.b(x + 0.5 * self.a(x)),
    "broadcast sum": lambda self, x: self.b((y := self.a(x)) + y.mean((2, 3), keepdim=True)),
    "repeated index": lambda self, x: self.b(self.a(x)[:, [0, 0, 1, -1]]),
    "cropped": lambda self, x: self.b(self.a(x)[:, :, :5]),
    "transposed map": lambda self, x: self.b(self.a(x).transpose(2, 3)),
    "map reshaped": lambda self, x: self.b(self.a(x).reshape(-1, 4, x.size(3), x.size(2))),
    "joined along the batch": lambda self, x: self.b(torch.cat([self.a(x), x])),
    "shared norm": lambda self, x: self.a(self.a(x)),
    "random noise": lambda self, x: self.b(self.a(x) * torch.rand(4, 1, 1)),
    "data-dependent": lambda self, x: self.a(x) if x.sum() > 0 else self.b(x),
    "size-dependent": lambda self, x: self.a(x) if x.size(2) > 5 else self.b(x),
    "changed through a view": changed_through_a_view,
    "view taken before a change": view_taken_before_a_change,
    "assigned into": assigned_into,
    "without grad": without_grad,
}


@pytest.mark.parametrize("name", SPLIT)
def test_forwards_that_are_fused_in_parts(name):
    model = with_forward(SPLIT[name])
    for x in image(), -image()[:, :, :5]:
        assert_step_matches(model, x)
    assert plain_convs(model, image()) == 0


def test_an_in_place_activation_still_changes_the_callers_input():
    model, x = with_forward(lambda self, x: self.a(F.relu(x, inplace=True))), image()
    model(x)
    assert x.min() == 0


def test_output_is_viewable_after_contiguous():
    model = with_forward(lambda self, x: F.silu(self.a(x).contiguous()).view(x.size(0), -1))
    assert_step_matches(model, image().contiguous(memory_format=torch.channels_last))


def test_an_in_place_sum_keeps_its_dtype_under_autocast():
    model = with_forward(lambda self, x: self.a(x).add_(x))
    with torch.autocast("cpu"):
        assert model(image()).dtype == torch.bfloat16


SEEN, SETTINGS, GAIN = [], types.SimpleNamespace(gain=1.0), 1.0


def counts(self, x):
    self.calls += 1
    return self.a(x) * self.calls


def counts_in_a_buffer(self, x):
    self.steps.add_(1)
    return self.a(x) * self.steps


def keeps_features(self, x):
    self.kept.append(y := self.a(x))
    return y * len(self.kept)


def logs_globally(self, x):
    SEEN.append(0)
    return self.a(x) * len(SEEN)


def fills_a_list(self, x):
    features = []
    self.filler(self.a(x), features)
    return features[0] if features else x


class Filler(nn.Module):
    def forward(self, x, features):
        features.append(x * float(x.sum() != 0))


STATEFUL = [
    counts,
    counts_in_a_buffer,
    keeps_features,
    logs_globally,
    fills_a_list,
    lambda self, x: (self.filler(x, self.kept), self.a(x) * len(self.kept))[1],
    lambda self, x: self.a(x) * random.random(),
    lambda self, x: self.a(x) * np.random.rand(),
    lambda self, x: self.a(x) * self.generator.random(),
    lambda self, x: self.a(x) if torch.rand(1) < 0.5 else self.b(x),
    lambda self, x: self.a(x) * SETTINGS.gain,
    lambda self, x: self.a(x) * GAIN,
    lambda self, x: self.a(x) * self.gains[0],
    lambda self, x: self.a(x) * self.class_gain,
    lambda self, x: self.a(x) * getattr(self, "late", 1),
    lambda self, x: self.a(x) * torch.is_grad_enabled(),
]


@pytest.mark.parametrize("forward", STATEFUL)
def test_state_and_randomness_outside_the_graph_are_followed(forward, monkeypatch):
    model, x = with_forward(forward).eval(), image()
    model.calls, model.kept, model.generator, model.filler = 0, [], random.Random(0), Filler()
    model.register_buffer("steps", torch.zeros(()))

    def history(model):
        random.seed(0), np.random.seed(0), torch.manual_seed(0), SEEN.clear()
        model.gains = [1.0]
        for step in range(4):
            model.gains[0] = SETTINGS.gain = type(model).class_gain = step + 1.0
            monkeypatch.setitem(globals(), "GAIN", step + 1.0)
            if step == 2:
                model.late = 2
            with torch.set_grad_enabled(step != 1):
                yield model(x)

    expected = list(history(plain_twin(model, torch.float32)))
    assert_close(torch.stack(list(history(model))), torch.stack(expected))
    assert plain_convs(model, x) == 0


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


class Doubled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


class Standardised(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight - self.weight.mean(), self.bias)


CONVS = {
    "reflected": lambda: nn.Conv2d(8, 8, 3, padding=1, groups=8, padding_mode="reflect"),
    "dilated": lambda: nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8),
    "oblong": lambda: nn.Conv2d(8, 8, (1, 3), padding=(0, 1), groups=8),
    "same": lambda: nn.Conv2d(8, 8, 5, padding="same", groups=8),
    "same and even": lambda: nn.Conv2d(8, 8, 2, padding="same", groups=8),
    "subclass": lambda: Doubled(8, 8, 3, padding=1, groups=8),
    "standardised": lambda: Standardised(8, 8, 3, padding=1, groups=8),
    "parametrised": lambda: parametrizations.weight_norm(nn.Conv2d(8, 8, 3, padding=1, groups=8)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CONVS)
def test_a_conv_swapped_in_after_the_first_call(name):
    model = sk.fuse(randomise(Inverted()))
    model(image())
    model.filter[0] = CONVS[name]()
    assert_step_matches(model, image())


def replace_parameters(model):
    model[0][0]._parameters = {"weight": nn.Parameter(torch.randn(4, 3, 3, 3)), "bias": None}


def replace_hooks(model):
    model[0][0]._forward_hooks = collections.OrderedDict()
    model[0][0].register_forward_hook(lambda module, args, y: -y)


CHANGES = {
    "eval": lambda model: model.eval(),
    "one norm in eval": lambda model: model[1].filter[1].eval(),
    "eps": lambda model: setattr(model[1].filter[1], "eps", 0.5),
    "momentum": lambda model: setattr(model[1].filter[1], "momentum", 0.7),
    "stride": lambda model: setattr(model[0][0], "stride", (2, 2)),
    "bias": lambda model: setattr(model[1].filter[0], "bias", nn.Parameter(torch.randn(8))),
    "kernel": lambda model: setattr(model[0][0].weight, "data", torch.randn(4, 3, 2, 2)),
    "new head": lambda model: model.__setitem__(5, nn.Linear(4, 7)),
    "new activation": lambda model: model[1].filter.__setitem__(2, nn.Tanh()),
    "appended": lambda model: model.append(nn.Softmax(1)),
    "deleted": lambda model: model.__delitem__(1),
    "patched forward": lambda model: setattr(model[1].filter[2], "forward", torch.tanh),
    "new class": lambda model: setattr(model[1].filter[0], "__class__", Doubled),
    "new parameter dict": replace_parameters,
    "new hook dict": replace_hooks,
    "parametrised": lambda model: parametrizations.orthogonal(model[1].expand[0]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_first_call_is_noticed(name):
    model = sk.fuse(small_network())
    model(image(3))
    CHANGES[name](model)
    assert_step_matches(model, image(3))


def test_pruning_after_the_first_call():
    model, x = sk.fuse(small_network()).eval(), image(3)
    model(x)
    prune.l1_unstructured(model[1].filter[0], "weight", 0.5)
    assert_close(model(x), sk.unfuse(model)(x))


def test_a_setting_that_never_rests_stops_being_planned_for():
    model, x = with_forward(lambda self, x: self.a(x) * self.gain).eval(), image()
    plans = set()
    for step in range(1, 2 * FREE_PLANS):
        model.gain = step
        assert_close(model(x), model.a(x) * step)
        plans.update(model.forward.plans)
    assert len(plans) == FREE_PLANS


@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks_fire_and_other_blocks_stay_fused(kind, early):
    model, x, calls = small_network(), image(3).requires_grad_(), []
    if not early:
        sk.fuse(model)(x)
    handle = getattr(model[1].filter[0], f"register_{kind}_hook")(lambda *_: calls.append(1))
    sk.fuse(model)(x).sum().backward()
    assert calls == [1]
    assert "1.filter.0: it has a hook" in sk.explain(model, x)
    assert {"2.expand.0", "2.filter.0", "2.project.0"} <= set(chains_of(model, x)[-1])
    handle.remove()
    assert plain_convs(model, x) == 0


def test_a_hook_can_replace_an_output():
    model = sk.fuse(small_network())
    model[1].filter[1].register_forward_hook(lambda module, args, y: -y)
    assert_step_matches(model, image(3))


def test_global_hooks_fire():
    model, x, seen = sk.fuse(small_network()), image(3), set()
    model(x)
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.add(module)):
        model(x)
        assert seen == set(model.modules())
        assert "all modules" in sk.explain(model, x)


def test_the_model_keeps_its_identity():
    model, x = small_network(), image(3)
    before = [(type(m), dict(vars(m))) for m in model.modules()]
    text, keys, parameters = repr(model), list(model.state_dict()), list(model.parameters())
    assert sk.fuse(sk.fuse(model)) is model
    assert len(chains_of(model, x)) == 1
    model(x)
    assert (repr(model), list(model.state_dict())) == (text, keys)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert sk.unfuse(model) is model
    assert [(type(m), vars(m)) for m in model.modules()] == before
    assert b"sdc_kernels" not in pickle.dumps(model)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_copies_are_fused_and_independent(duplicate):
    model, x = sk.fuse(small_network()).eval(), image(3)
    y, other = model(x), duplicate(model)
    assert torch.equal(other(x), y) and plain_convs(other, x) == 0
    other[1].filter[0].weight.data.zero_()
    assert torch.equal(model(x), y) and not torch.equal(other(x), y)


@pytest.mark.parametrize("duplicate", [copy.copy, lambda m: m._replicate_for_data_parallel()])
def test_shallow_copies_and_replicas_use_their_own_attributes(duplicate):
    model, x = with_forward(lambda self, x: self.a(x) * self.gain).eval(), image()
    model.gain = 1
    y, other = model(x), duplicate(model)
    other.gain = 2
    assert_close(other(x), 2 * y)


def test_an_unfused_block_stays_plain_in_a_fused_model():
    model, x = sk.fuse(small_network()), image(3)
    model(x)
    sk.unfuse(model[2])
    assert plain_convs(model, x) == 3
    assert plain_convs(sk.fuse(model), x) == 0


def test_dense_networks_are_left_alone():
    model = sk.fuse(nn.Sequential(unit(4, 4, 3), unit(4, 4)))
    assert all("forward" not in vars(module) for module in model.modules())
    assert "no depthwise or grouped" in sk.explain(model, image())


def test_a_lone_conv():
    conv = sk.fuse(nn.Conv2d(4, 8, 3, groups=4))
    assert_step_matches(conv, image())
    assert plain_convs(conv, image()) == 0


class Tagged(torch.Tensor):
    pass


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
    assert torch.equal(plain_twin(model, torch.float32)(x), model(x))
    assert "it is slow here" in sk.explain(model, x)


def test_explain_names_each_part_and_changes_nothing():
    model, x = small_network().insert(2, nn.Dropout()), image(3)
    assert "call sdc_kernels.fuse" in sk.explain(model, x)
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    heading, *lines = sk.explain(sk.fuse(model), x).splitlines()
    assert heading == "Sequential: 7 of 7 convs run fused, in 2 chains"
    assert lines[0].startswith("fused  0.0 to 1 (4 convs): cpu (")
    assert "plain  dropout in 2: chains have no such operation" in lines
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(map(torch.equal, model.state_dict().values(), state.values()))


@pytest.mark.parametrize("function", [sk.fuse, sk.unfuse, sk.freeze, sk.explain])
def test_only_modules_are_taken(function):
    example = [] if function in (sk.fuse, sk.unfuse) else [image()]
    with pytest.raises(TypeError, match="model must be"):
        function(torch.relu, *example)
