"""Less usual ways to write a forward, in which a trace could part from the plain model."""

import functools
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from comparison import assert_close
from torch import nn
from twins import (
    assert_step_matches,
    chains_of,
    chains_run_by,
    image,
    plain_convs,
    plain_twin,
    with_forward,
)

import sdc_kernels as sk

pytestmark = pytest.mark.usefixtures("never_loses")


def compiled(function):
    torch._dynamo.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.a(x).add_(x),
        lambda self, x: self.a(x).mul_(x.mean((2, 3), keepdim=True)),
    ],
)
def test_a_compiled_in_place_operation_keeps_its_dtype_under_autocast(forward):
    model = with_forward(forward)
    run = compiled(model)
    assert plain_convs(run, image()) == 0
    (y,) = assert_step_matches(model, image(), run=torch.autocast("cpu")(run), tolerance=0.05)
    assert y.dtype == torch.bfloat16


def test_compiled_norms_need_not_know_their_width():
    model = with_forward(lambda self, x: self.b(self.a(self.bare(torch.cat([x, x.relu()], 1)))))
    model.bare = nn.BatchNorm2d(9, affine=False, track_running_stats=False)
    model.a[1].num_features = 7
    assert_step_matches(model, image(2), run=compiled(model))


BESIDE_A_CHAIN = {
    "before": lambda self, x, t: F.silu(t).sum() * self.b(self.a(x)),
    "just before": lambda self, x, t: (F.silu(t), self.b(self.a(x))),
    "after": lambda self, x, t: self.b(self.a(x)) + F.silu(t)[:, :, None, None],
    "computed": lambda self, x, t: ((2 * t).sigmoid().relu(), self.b(self.a(x))),
    "joined": lambda self, x, t: (self.b(self.a(x)), torch.cat([t, t.relu()], 1)),
}


@pytest.mark.parametrize("name", BESIDE_A_CHAIN)
def test_calls_on_vectors_leave_a_neighbouring_chain_fused(name):
    model, inputs = with_forward(BESIDE_A_CHAIN[name]), (image(), torch.randn(3, 4))
    assert_step_matches(model, *inputs)
    assert chains_of(model, inputs) == [("a.0", "b.0")]


def test_activations_of_unknown_maps_stay_in_their_chain():
    model = with_forward(lambda self, x: self.a(F.max_pool2d(x.tanh().relu(), 2)).sigmoid())
    plain = [part.where for part in sk.explain(model, image()).parts if not part.fused]
    assert plain == ["tanh in Written"]


CHANGES = {
    "module": lambda self, skip: self.leaky(skip),
    "out": lambda self, skip: torch.zeros(skip.shape, out=skip.detach()),
    "row": lambda self, skip: skip[:, :, 0].zero_(),
    "view": lambda self, skip: skip.flatten(2).transpose(1, 2).mul_(2),
}


@pytest.mark.parametrize("name", CHANGES)
def test_an_added_input_may_be_changed_afterwards(name):
    change = CHANGES[name]

    def forward(self, x):
        skip = 2 * x
        y = torch.cat([self.a(x), skip], 1)
        change(self, skip)
        return y, skip

    model = with_forward(forward)
    model.leaky = nn.LeakyReLU(0.1, inplace=True)
    assert_step_matches(model, image())


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Negated(nn.BatchNorm2d):
    @functools.wraps(nn.BatchNorm2d.forward)
    def forward(self, x):
        return -super().forward(x)


def edits_data(self, x):
    y = self.a(x)
    z = self.b(y)
    y.data.mul_(2)
    return z


LOOKALIKES = {
    "slice of a subclass": lambda self, x: self.residual[:1](self.b(x)),
    "wrapped forward": lambda self, x: self.negated(self.a(x)),
    "typed tensor class": lambda self, x: (
        self.a(x) if isinstance(x, (torch.FloatTensor, torch.DoubleTensor)) else self.b(x)
    ),
    "Variable": lambda self, x: self.a(x) if isinstance(x, torch.autograd.Variable) else self.b(x),
    "tracing state": lambda self, x: (
        self.a(x) if torch._C._get_tracing_state() is None else self.b(x)
    ),
    "class of a slice": lambda self, x: (
        self.a(x) if isinstance(self.b[:1], nn.Sequential) else self.b(x)
    ),
    "class of a dict": lambda self, x: (
        self.a(x) if isinstance(self.table, OrderedDict) else self.b(x)
    ),
    "statistics as a bias": lambda self, x: F.conv2d(
        self.a(x), self.b[0].weight, self.a[1].running_mean, groups=4
    ),
    "data edited after use": edits_data,
    "child hidden by the class": lambda self, x: self.a(x) if self.hidden is None else self.b(x),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_python_finds_what_it_does_untraced(name):
    model = with_forward(LOOKALIKES[name])
    model.residual, model.negated, model.hidden = Residual(*model.a), Negated(4), nn.Tanh()
    type(model).hidden, model.table = None, OrderedDict(a=1)
    assert_step_matches(model, image())
    assert chains_run_by(model)


def test_a_frozen_model_follows_buffers_that_its_forward_changes():
    def forward(self, x):
        self.a[1].running_var.clamp_(min=2)
        return self.a(x)

    model, x = with_forward(forward).eval(), image()
    model.register_buffer("graph", torch.eye(2).to_sparse())
    assert_close(sk.freeze(model, x)(x), plain_twin(model)(x.double()))


class Both(nn.Module):
    @torch.enable_grad()
    def forward(self, x):
        return x, -x


QUESTIONS = {
    "grad mode": lambda self, x: torch.is_grad_enabled() is True,
    "flag in a local": lambda self, x: (dense := x.is_contiguous()) is not False and dense is True,
    "device index": lambda self, x: x.device.index is None,
    "result's attribute": lambda self, x: not hasattr(self.both(x), "size"),
    "function's name": lambda self, x: getattr(self.function, "__name__", "") == "relu",
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_questions_that_a_trace_cannot_answer(name):
    question = QUESTIONS[name]
    model = with_forward(lambda self, x: self.a(x) if question(self, x) else self.b(x))
    model.both, model.function = Both(), F.relu
    assert_step_matches(model, image())
    assert chains_of(model, image()) == [("a.0",)]


def test_the_shape_of_an_array():
    model = with_forward(lambda self, x: self.a(x) * x.detach().numpy().shape[1])
    assert_step_matches(model, image())


@pytest.mark.parametrize("wrap", [lambda model: model, compiled])
@pytest.mark.parametrize("shape", [(2, 4, 6, 5), (3, 4, 2, 9)])
def test_branches_on_inputs_of_different_sizes(shape, wrap):
    model = with_forward(lambda self, x, y: (self.a(x), self.b(y)))
    assert_step_matches(model, image(), torch.randn(shape), run=wrap(model))


def test_an_index_list_gives_nchw():
    model = with_forward(lambda self, x: self.a(x)[:, [1, 0, 3, 2]].tanh().view(3, -1))
    assert_step_matches(model, image().contiguous(memory_format=torch.channels_last))


def test_a_number_may_become_an_equal_tensor():
    model = with_forward(lambda self, x: self.a(x) * self.factor)
    model.factor = 2.0
    model(image())
    model.factor = torch.tensor(2.0, requires_grad=True)
    y = model(image())
    y.square().sum().backward()
    assert_close(model.factor.grad, y.square().sum())


def recovers(self, x):
    try:
        gain = torch.linalg.cholesky(0 * x.sum() - torch.eye(2)).sum()
    except RuntimeError:
        gain = 3
    return self.a(x) * gain


@functools.cache
def drawn_once():
    return torch.rand(1)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, model):
        ctx.model = model
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.model.gain, None


def encodes(self, x):
    self.size = x.size(2), x.size(3)
    return F.avg_pool2d(self.a(x), 2)


UNFAITHFUL = {
    "except clause": recovers,
    "cached function": lambda self, x: self.a(x) * drawn_once(),
    "size, not data": lambda self, x: self.a(x) + x.new(x.size()).fill_(2),
    "size set by a child": lambda self, x: F.interpolate(self.encoder(x), self.encoder.size),
}


@pytest.mark.parametrize("name", UNFAITHFUL)
def test_what_a_graph_alone_would_get_wrong(name):
    model = with_forward(UNFAITHFUL[name])
    model.encoder = with_forward(encodes)
    drawn_once()
    for x in image(), image()[:, :, :4]:
        assert_step_matches(model, x)
    assert chains_run_by(model)


def test_a_custom_backward_reads_its_settings_when_it_runs():
    model, x = with_forward(lambda self, x: self.a(Reversal.apply(x, self))), image()
    slopes = []
    for gain in 1, -2:
        model.gain = 1
        y = model(x.requires_grad_())
        model.gain = gain
        slopes += torch.autograd.grad(y.sin().sum(), x)
    assert_close(slopes[1], -2 * slopes[0])
