"""Writes small forwards at random, changes them between calls, and compares with eager PyTorch.

`SDC_FUZZ_SEEDS=500` runs more of them.
"""

import os
import random
import types

import pytest
import torch
import torch.nn.functional as F
from comparison import assert_results_match, numbered, take_step
from timm.layers import drop_path
from torch import nn
from twins import chains_run_by, floors_of, randomise, state_of, unit

import sdc_kernels as sk

pytestmark = [
    pytest.mark.usefixtures("never_loses"),
    pytest.mark.filterwarnings("ignore:nothing in this"),
]
SEEDS = range(int(os.environ.get("SDC_FUZZ_SEEDS", 12)))
LAYOUTS = torch.contiguous_format, torch.channels_last

# Each makes `{y}` from earlier maps `{a}` and `{b}`. All maps have one shape.
STATEMENTS = [
    *["{y} = self.blocks[{i}]({a})"] * 4,
    "{y} = self.blocks[{i}][0]({a})",
    "{y} = self.narrow({a})",
    "{y} = {a} + {b}",
    "{y} = self.blocks[{i}][0]({a}); {y} += {b}",
    "{y} = {a} + {b}; F.silu({y}, inplace=True)",
    "{y} = {a} * {b}.mean((2, 3), keepdim=True).sigmoid()",
    "{y} = F.adaptive_avg_pool2d({b}, 1).sigmoid() * {a}",
    "{y} = torch.cat([{a}[:, 2:], {b}.chunk(2, 1)[0]], 1)",
    "{y} = {a}.unflatten(1, (2, 2)).transpose(1, 2).reshape({a}.shape)",
    "{y} = F.channel_shuffle({a}, 2)",
    "{y} = {a}[:, [1, 3, 0, 2]]",
    "{y} = F.avg_pool2d({a}, 3, 1, 1)",
    "{y} = F.interpolate(F.max_pool2d({a}, 2), scale_factor=2)",
    "{y} = F.conv2d(F.pad({a}, [1] * 4), self.blocks[{i}][0].weight, groups=4)",
    "{y} = F.conv2d(F.pad({a}, (0, 2, 3, 1)), self.blocks[{i}][0].weight, None, 1, 0, (2, 1), 4)",
    "{y} = F.conv2d({a}, self.blocks[{i}][0].weight, None, 1, 2, 1, 4)[..., :-2, :-2].relu()",
    "{y} = F.conv1d({a}.flatten(2), self.blocks[{i}][0].weight[:, 0, :1], None, 1, 1, 1, 4)"
    ".view_as({a})",
    "{y} = F.interpolate(F.avg_pool2d({a}, 4, ceil_mode=True), {b}.shape[2:], mode='bilinear')",
    "{y} = {a} * {b}[:, 1:2].sigmoid()",
    "{y} = F.gelu({a}) - {b}",
    "{y} = F.leaky_relu(1 - {a} / 2, 0.2, inplace=True)",
    "{y} = F.elu({a}) * {b}.sigmoid()",
    "{y} = F.glu(torch.cat([{a}, {b}], 1), 1)",
    "{y} = 0; {y} += {a}; {y} += {b}; {y} *= self.scale.view(4, 1, 1)",
    "{y} = {a} * self.scale.exp()[:, None, None] + self.linear.bias.view(1, 4, 1, 1)",
    "{y} = {a} + self.blocks[{i}]._modules['1'].running_mean.view(4, 1, 1)",
    "{y} = {a} + drop_path({b}, 0.3, self.training)",
    "{y} = F.dropout2d({a} + {b}, 0.3, self.training, inplace=True)",
    "{y} = F.layer_norm({a}.permute(0, 2, 3, 1), (4,), self.scale, eps=0.1).permute(0, 3, 1, 2)",
    "{y} = self.linear({a}.movedim(1, -1)).movedim(-1, 1); {y} += {b}",
    "{y} = F.dropout(self.linear({a}.flatten(2).transpose(1, 2)), 0.3).transpose(1, 2)"
    ".reshape({a}.shape)",
    "{y} = {a} * self.linear({b}.mean((2, 3))).sigmoid()[..., None, None].expand_as({a})",
    "{y} = {a}.transpose(2, 3) + {b}",
    "{y} = {a}.contiguous()",
    "{y} = {a}.float()",
    "{y} = {a}.view({a}.shape)",
    "{y} = {a}.mT",
    "{y} = F.dropout({a}, 0.3, self.training)",
    "{y} = {a} * self.config.gain * scale",
    "{y} = self.function({a})",
    "{y} = {a} if self.config.flag else {b}",
    "{y} = {a} if {b}.size(0) > 2 else -{a}",
    "{y} = {a} if {b}.sum() > -1e9 else {b}",
    "self.kept = {y} = {a}",
]


def write_forward(rng):
    maps, lines = ["x"], ["def forward(self, x, scale=1.0):"]
    for statement in [STATEMENTS[0], *rng.choices(STATEMENTS, k=rng.randint(3, 7))]:
        names = {"a": maps[-1], "b": rng.choice(maps), "i": rng.randrange(3)}
        maps.append(f"y{len(maps)}")
        lines.append("    " + statement.format(y=maps[-1], **names))
    return "\n".join([*lines, f"    return {maps[-1]}, {rng.choice(maps[1:])}"])


def compiled(source):
    exec(source, space := {"torch": torch, "F": F, "drop_path": drop_path})
    return space["forward"]


def build(source, seed):
    torch.manual_seed(seed)
    model = type("Random", (nn.Module,), {"forward": compiled(source)})()
    model.blocks = nn.ModuleList(unit(4, 4, 3, groups=4) for _ in range(3))
    model.narrow = nn.Sequential(unit(4, 1), nn.Conv2d(1, 4, 1))
    model.linear, model.scale = nn.Linear(4, 4), nn.Parameter(torch.rand(4))
    model.config, model.function = types.SimpleNamespace(gain=0.5, flag=True), F.silu
    return randomise(model)


def move_norm_last(block):
    block.add_module("1", block._modules.pop("1"))


CHANGES = [
    lambda model, block, source: model.train(not model.training),
    lambda model, block, source: block.eval(),
    lambda model, block, source: block[0].requires_grad_(False),
    lambda model, block, source: vars(model.config).update(gain=2.0, flag=False),
    lambda model, block, source: setattr(model, "function", torch.tanh),
    lambda model, block, source: setattr(block._modules["1"], "eps", 0.1),
    lambda model, block, source: move_norm_last(block),
    lambda model, block, source: block.add_module("last", nn.Tanh()),
    lambda model, block, source: block[0].register_forward_hook(lambda m, args, y: y.sin()),
    lambda model, block, source: block.register_forward_pre_hook(lambda m, args: -args[0]),
    lambda model, block, source: model.to(memory_format=torch.channels_last),
    lambda model, block, source: setattr(type(model).forward, "__defaults__", (3.0,)),
    lambda model, block, source: setattr(
        type(model).forward, "__code__", compiled(source).__code__
    ),
]


def step(model, x, seed):
    """With the whole gradient of each map that the caller can reach."""
    model.zero_grad()
    x, model.kept = x.clone().requires_grad_(), None

    def run(x):
        outputs = [*model(x), *([] if model.kept is None else [model.kept])]
        for y in outputs:
            y.retain_grad()
        return outputs

    outputs, _ = take_step(run, [x], seed)
    results = numbered("output", outputs) | numbered(
        "its gradient", [y.grad for y in [x, *outputs]]
    )
    return results | state_of(model), [y.stride() for y in outputs]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_forward_follows_random_changes(seed):
    rng = random.Random(seed)
    print(source := write_forward(rng))
    model, plain = sk.fuse(build(source, seed)), build(source, seed)
    for call in range(3):
        if call:
            change, index, other = rng.choice(CHANGES), rng.randrange(3), write_forward(rng)
            print("change", CHANGES.index(change), "in block", index, other, sep="\n")
            for network in model, plain:
                change(network, network.blocks[index], other)
        x = torch.randn(rng.choice([3, 3, 3, 2]), 4, 6, 6).to(memory_format=rng.choice(LAYOUTS))
        (found, strides), (expected, wanted) = step(model, x, seed), step(plain, x, seed)
        # Both sides round here, since strides and random draws need the same dtype.
        floors = {name: 10 * floor for name, floor in floors_of(plain).items()}
        assert_results_match(found, expected, 1e-4, floors)
        assert strides == wanted
    assert chains_run_by(model)
