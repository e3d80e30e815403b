"""A fused model follows each change to the state that its forward reads."""

import collections
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparison import assert_close
from torch import nn
from torch.nn.utils import parametrizations, prune
from twins import (
    Inverted,
    assert_step_matches,
    captures_of,
    chains_of,
    image,
    plain_convs,
    plain_twin,
    randomise,
    small_network,
    with_forward,
)

import sdc_kernels as sk

pytestmark = pytest.mark.usefixtures("never_loses")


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
    model(x)
    assert plain_convs(model, x) == 0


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
@pytest.mark.parametrize("captured", [True, False])
def test_a_change_after_the_first_call_is_noticed(name, captured):
    model = sk.fuse(small_network(captured))
    model(image(3).requires_grad_())
    CHANGES[name](model)
    assert_step_matches(model, image(3))


def test_pruning_after_the_first_call():
    model, x = sk.fuse(small_network()).eval(), image(3)
    model(x)
    prune.l1_unstructured(model[1].filter[0], "weight", 0.5)
    assert_close(model(x), sk.unfuse(model)(x))


def test_a_setting_that_never_rests_stops_being_captured():
    model, x = with_forward(lambda self, x: self.a(x) * self.gain).eval(), image()
    for step in range(1, 20):
        model.gain = step / 2
        assert_close(model(x), model.a(x) * (step / 2))
    assert captures_of(model) == 3
    assert plain_convs(model, x) == 0


def negated(self, x):
    return -x


def other_code(self, x, gain=1):
    return x.tanh()


def reorder_children(model, _):
    model.a.add_module("1", model.a._modules.pop("1"))


CODE_CHANGES = {
    "children's order": reorder_children,
    "a child's code": lambda m, patch: patch(type(m.last).forward, "__code__", other_code.__code__),
    "a default": lambda m, patch: patch(type(m.last).forward, "__defaults__", (2,)),
    "a child's class": lambda m, patch: patch(type(m.last), "forward", negated),
    "a child's call": lambda m, patch: patch(type(m.last), "__call__", negated),
    "a stock class": lambda m, patch: patch(nn.SiLU, "forward", negated),
    "a stock function": lambda m, patch: patch(F, "silu", lambda x, inplace: -x),
    "a hidden child": lambda m, patch: vars(m).update(last=nn.Tanh()),
}


@pytest.mark.parametrize("name", CODE_CHANGES)
def test_a_change_of_code_or_order_is_noticed(name, monkeypatch):
    model, x = with_forward(lambda self, x: self.last(self.a(x))).eval(), image()
    model.a[2] = nn.SiLU()
    model.last = type("Last", (nn.Module,), {"forward": lambda self, x, gain=1: gain * x})()
    before = model(x), model.a(x)  # The second is read without Dynamo.
    CODE_CHANGES[name](model, monkeypatch.setattr)
    after = model(x), model.a(x)
    assert_close(torch.stack(after), torch.stack([sk.unfuse(model)(x), model.a(x)]))
    assert not torch.allclose(before[0], after[0])


@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks_fire_and_other_blocks_stay_fused(kind, early):
    model, x, calls = small_network(), image(3).requires_grad_(), []
    if not early:
        sk.fuse(model)(x)
    handle = getattr(model[1].filter[0], f"register_{kind}_hook")(lambda *_: calls.append(1))
    sk.fuse(model)(x).sum().backward()
    assert calls == [1]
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


class Keeper(nn.Module):
    penalty, calls = 0.0, 0

    def forward(self, x):
        self.penalty, self.calls = x.square().mean(), self.calls + 1
        return x


class AddsSkip(nn.Module):
    skip = None

    def forward(self, x):
        return x if self.skip is None else x + self.skip


class Scales(nn.Module):
    factor = 1.0

    def forward(self, x):
        return x * self.factor


def reads_an_alias(self, x):
    taps = self.taps
    return self.b(self.a(x)) + taps.get("a", 0)


def or_zero(value):
    return 0 if value is None else value


SET_MEANWHILE = [
    lambda self, x: self.b(self.keeper(x)) + self.keeper.penalty,
    lambda self, x: self.b(self.keeper(x)) * self.keeper.calls,
    lambda self, x: self.b(self.a(x)) + (0 if self.tap is None else self.tap),
    lambda self, x: self.b(self.a(x)) + getattr(self, "late", 0),
    lambda self, x: self.adds(self.b(self.a(x))),
    lambda self, x: self.scales(self.b(self.a(x))),
    reads_an_alias,
]


@pytest.mark.parametrize("forward", SET_MEANWHILE)
def test_what_a_child_or_a_hook_sets_during_the_forward_is_seen(forward):
    def history(prepare):
        torch.manual_seed(0)
        model = prepare(with_forward(forward))
        model.keeper, model.adds, model.tap, model.taps = Keeper(), AddsSkip(), None, {}
        model.scales = Scales()

        def keep(module, args, y):
            model.tap = model.late = model.adds.skip = model.taps["a"] = y
            model.scales.factor += 1

        model.a[0].register_forward_hook(keep)
        return torch.stack([model(image()) for _ in range(3)])

    assert_close(history(sk.fuse), history(sk.unfuse))


def test_none_is_told_from_a_missing_attribute():
    model = with_forward(lambda self, x: self.a(x) + or_zero(self.shift) + or_zero(self.offset))
    model.shift, type(model).offset = None, 1.0
    model(image())
    model.shift = nn.Parameter(torch.ones(4, 1, 1))
    assert_step_matches(model, image())
    model.offset = None
    assert_step_matches(model, image())


def test_a_new_class_for_the_model_itself_is_noticed():
    conv = sk.fuse(nn.Conv2d(4, 4, 3, groups=4))
    conv(image())
    conv.__class__ = Doubled
    assert_step_matches(conv, image())


@pytest.mark.parametrize(
    "test",
    [
        lambda self: self.function == F.relu,
        lambda self: self.helper in (or_zero, F.gelu),
        lambda self: self.a.forward == self.a.forward,
        lambda self: "Conv2d" in str(self.a[0]),
    ],
)
def test_functions_and_modules_compare_as_they_do_untraced(test):
    model = with_forward(lambda self, x: self.a(x) if test(self) else self.b(x))
    model.function, model.helper = F.relu, or_zero
    assert_step_matches(model, image())


def sets_a_childs_setting(self, x):
    self.inner.gain = x.size(0)
    return self.inner(x)


def clips_its_weights(self, x):
    self.a[0].weight.data.clamp_(-0.1, 0.1)
    return self.a(x)


@pytest.mark.parametrize("forward", [sets_a_childs_setting, clips_its_weights])
def test_a_frozen_model_follows_what_its_own_forward_changes(forward):
    model, x = with_forward(forward).eval(), image()
    model.inner = with_forward(lambda self, x: self.a(x) * self.gain).eval()
    assert_close(sk.freeze(model, x[:1])(x), sk.unfuse(model)(x))


def test_freeze_leaves_its_example_alone():
    x = image()
    sk.freeze(with_forward(lambda self, x: self.a(x.relu_())), x)
    assert x.min() < 0


@pytest.mark.parametrize("in_closure", [True, False])
def test_a_compiled_model_follows_functions_and_closures(in_closure):
    gain, x = 1, image()
    forwards = (lambda self, x: self.function(self.a(x)), lambda self, x: self.a(x) * gain)
    model = with_forward(forwards[in_closure]).eval()
    model.function = F.relu
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    compiled(x)
    gain, model.function = 2, torch.tanh
    assert_close(compiled(x), plain_twin(model, torch.float32)(x))
    torch.compiler.reset()


def test_a_compiled_norm_without_momentum_averages_all_batches():
    model = with_forward(lambda self, x: self.a(x))
    model.a[1].momentum = None
    twin, compiled = plain_twin(model), torch.compile(model, backend="aot_eager")
    for _ in range(3):
        assert_step_matches(model, image(), twin=twin, run=compiled)
    torch.compiler.reset()
