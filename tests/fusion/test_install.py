"""What `fuse` leaves as it was, and what becomes of copies and saved models."""

import copy
import io
import pickle
import types
import warnings
from pathlib import Path

import pytest
import torch
from comparison import assert_close
from torch import nn
from twins import (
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


@pytest.mark.parametrize("function", [sk.fuse, sk.unfuse, sk.freeze, sk.explain])
def test_only_modules_are_taken(function):
    example = [] if function in (sk.fuse, sk.unfuse) else [image()]
    with pytest.raises(TypeError, match="model must be"):
        function(torch.relu, *example)


def test_a_dense_network_is_left_alone_with_a_warning():
    with pytest.warns(UserWarning, match="nothing in this Sequential runs fused"):
        model = sk.fuse(nn.Sequential(unit(4, 4, 3), unit(4, 4)))
    assert all("forward" not in vars(module) for module in model.modules())
    assert "no depthwise or grouped" in sk.explain(model, image())


def test_a_model_that_turns_out_to_fuse_nothing_says_so_once():
    doubled, fused = (
        sk.fuse(nn.Sequential(nn.Conv2d(4, 4, 2, groups=4, dtype=dtype)))
        for dtype in (torch.float64, torch.float32)
    )
    with warnings.catch_warnings(record=True, action="always") as said:
        for model in doubled, fused, sk.fuse(doubled), doubled:
            sk.fuse(model)(image().to(model[0].weight.dtype))
    assert [str(warning.message).partition(";")[0] for warning in said] == [
        "nothing in this Sequential runs fused"
    ]


def test_a_copy_under_a_trainers_wrapper_runs_its_own_weights():
    model, x = sk.fuse(nn.Sequential(randomise(unit(4, 4, 3, groups=4)))).eval(), image()
    model.forward = types.MethodType(torch.no_grad()(model.forward.__func__), model)
    y, average = model(x), copy.deepcopy(model)
    average[0][0].weight.data.mul_(0.5)
    assert_close(average(x), plain_twin(average)(x.double()))
    assert torch.equal(model(x), y) and not torch.allclose(average(x), y)
    assert chains_run_by(average) and not average(x).requires_grad


def test_a_copy_of_a_graph_module_is_fused():
    model = sk.fuse(torch.fx.symbolic_trace(unit(4, 4, 3, groups=4)))
    assert chains_of(copy.deepcopy(model), image()) == [("0",)]


def test_models_saved_whole_by_release_0_1_1():
    x, saved = torch.load(Path(__file__).with_name("models_saved_by_0.1.1.pt"), weights_only=False)
    assert len(saved) == 6
    for name, (model, y) in saved.items():
        assert isinstance(model, nn.Module)
        assert_close(model(x), y, name)
        assert chains_of(model, x), name
