"""`freeze` against plain eval in float64."""

import copy
import gc
import io
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import sdc_models
import torch
from comparison import assert_close
from families import FAMILIES, settled
from harness import LAYOUTS
from torch import nn
from twins import (
    Inverted,
    captures_of,
    chains_of,
    chains_run_by,
    image,
    plain_twin,
    randomise,
    recorded_ops,
    small_network,
    unit,
    with_forward,
)

import sdc_kernels as sk
from sdc_kernels.chain.call import CALLS_KEPT_PER_CHAIN, Call

pytestmark = pytest.mark.usefixtures("never_loses")


def assert_frozen_matches(model, example, *others):
    frozen, exact = sk.freeze(model, example), plain_twin(model).eval()
    for x in example, *others:
        with torch.no_grad():
            assert_close(frozen(x), exact(x.cpu().double()), str(tuple(x.shape)))
    return frozen


@pytest.mark.parametrize("name", sdc_models.list_models())
def test_every_network(name):
    model = sdc_models.create_model(name, num_classes=5)
    first = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    x = torch.randn(4, first.in_channels, 32, 32)
    assert_frozen_matches(settled(model, x), x[:1], x[:2, :, :19, :27])


@pytest.mark.parametrize("name", FAMILIES)
def test_drop_in_models_run_whole_in_one_chain(name):
    x = torch.randn(4, 3, 48, 48)
    frozen = assert_frozen_matches(settled(FAMILIES[name](), x), x)
    with recorded_ops() as names:
        frozen(x)
    assert not {"aten::convolution", "aten::linear", "aten::batch_norm"} & set(names)
    (chain,) = chains_run_by(frozen._model)
    assert chain.chain.links[-1].op.linear


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=() if n == "timm EfficientNet, drop path" else pytest.mark.slow)
        for n in FAMILIES
    ],
)
def test_drop_in_models_take_other_sizes(name):
    x = torch.randn(4, 3, 48, 48)
    assert_frozen_matches(settled(FAMILIES[name](), x), x[:1], x[:2, :, :33, :41])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_batch_and_image_sizes(backend, layout):
    blocks = sk.SdcBlock(3, 6, expansion=2), sk.SdcBlock(6, 12, 2, 1), nn.AdaptiveAvgPool2d(1)
    model = randomise(nn.Sequential(*blocks, nn.Flatten(), nn.Linear(12, 5))).to(backend.device)
    sizes = [(1, 8, 8), (2, 7, 9), (17, 5, 3), (100, 2, 3), (1, 31, 17), (2, 1, 1)]
    inputs = [torch.randn(n, 3, h, w, device=backend.device) for n, h, w in sizes]
    inputs = inputs[:2] if backend.interpreted else inputs
    assert_frozen_matches(model, *(x.contiguous(memory_format=layout) for x in inputs))


def test_it_is_a_snapshot_and_leaves_the_model_alone():
    model, x = small_network(), torch.randn(2, 3, 6, 5)
    model[1].filter[2] = nn.PReLU()
    model.features = model(x)
    state = copy.deepcopy(model.state_dict())
    frozen = sk.freeze(model, x)
    assert all(map(torch.equal, model.state_dict().values(), state.values()))
    assert all(m.training and "forward" not in vars(m) for m in model.modules())
    assert all(parameter.requires_grad for parameter in model.parameters())
    y = frozen(x)
    for tensor in model.state_dict().values():
        tensor.add_(1)
    model[2] = nn.Identity()
    assert torch.equal(frozen(x), y) and not y.requires_grad
    assert torch.equal(pickle.loads(pickle.dumps(frozen))(x), y)


class Recorder:
    def keep(self, module, args, y):
        self.seen = {"maps": [y]}


def test_a_hook_may_hold_results_of_a_training_step():
    model, x = small_network(), torch.randn(2, 3, 6, 5)
    model[1].register_forward_hook(Recorder().keep)
    model(x)
    assert_close(sk.freeze(model, x)(x), model.eval()(x))


class Silent(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)


def test_an_override_of_train_may_return_nothing():
    model, x = small_network(), torch.randn(2, 3, 6, 5)
    assert_close(sk.freeze(Silent(model), x)(x), model.eval()(x))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large = Inverted(), Inverted()
        self.tail = nn.Sequential(nn.GroupNorm(2, 4), nn.Dropout(), unit(4, 4, 3))

    def forward(self, x):
        return self.tail(self.large(x) if x.size(2) > 5 else self.small(x))


def test_parts_that_it_cannot_take_run_in_pytorch():
    x = torch.randn(2, 4, 6, 5)
    frozen = assert_frozen_matches(randomise(Branching()), x, x[:, :, :4])
    assert chains_of(frozen, x) == [
        ("large.expand.0", "large.filter.0", "large.project.0"),
        ("tail.2.0",),
    ]


def test_float64_and_several_inputs():
    layer = randomise(sk.ReorderGroupConv1x1(8, 4, 2, norm=True)).double().eval()
    inputs = tuple(torch.randn(2, 2, 4, 3, 3).double())
    assert_close(sk.freeze(layer, inputs)(*inputs), layer(*inputs), tolerance=1e-12)


def test_bad_inputs_get_clear_errors():
    x = torch.randn(2, 3, 6, 5)
    with torch.inference_mode():
        frozen = sk.freeze(small_network(), x)
    with pytest.raises(RuntimeError, match="inference only"):
        frozen(x.clone().requires_grad_())
    with torch.no_grad():
        assert torch.equal(frozen(x.clone().requires_grad_()), frozen(x))
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        frozen(x[:, :2])
    assert frozen(x[:0]).shape == (0, 3)


def test_concurrent_calls():
    inputs = [torch.randn(1 + size % 3, 3, size, 40) for size in range(20, 44)]
    model = small_network()
    expected = list(map(sk.freeze(model, inputs[0]), inputs))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(sk.freeze(model, inputs[0]), inputs * 3))
    assert all(map(torch.equal, found, expected * 3))


def test_memory_is_bounded_across_sizes():
    def calls_alive():
        gc.collect()
        return sum(type(item) is Call for item in gc.get_objects())

    frozen = sk.freeze(small_network(), torch.randn(1, 3, 4, 4))
    before = calls_alive()
    for size in range(1, 6 * CALLS_KEPT_PER_CHAIN):
        frozen(torch.randn(1, 3, size, 3))
    assert calls_alive() - before <= 2 * CALLS_KEPT_PER_CHAIN


def taps_through_a_hook(model):
    model.taps = {}
    model.a.register_forward_hook(lambda module, args, y: model.taps.update(last=y))
    return lambda self, x: (self.a(x), self.taps["last"])[1]


def branches_through_a_lambda(model):
    lock = threading.Lock()
    model.branch = lambda x: model.a(x) + x * (lock is not None)
    return lambda self, x: self.branch(x)


def branches_through_a_global(model):
    model.branch = eval("lambda x: model.a(x) + x", {"model": model})
    return lambda self, x: self.branch(x)


def branches_through_a_weak_reference(model):
    model.parent = weakref.ref(model)
    return lambda self, x: self.parent().a(x)


def counts_its_calls(model):
    model.calls = []
    return lambda self, x: (self.calls.append(0), self.a(x) * len(self.calls))[1]


TIES = [
    taps_through_a_hook,
    branches_through_a_lambda,
    branches_through_a_global,
    branches_through_a_weak_reference,
    counts_its_calls,
]


@pytest.mark.parametrize("tie", TIES)
def test_neither_the_model_nor_the_example_reaches_the_snapshot(tie):
    model, x = with_forward(nn.Module.forward), image()
    type(model).forward = tie(model)
    state = copy.deepcopy(model.state_dict())
    frozen = sk.freeze(model, image())
    sk.explain(model, image())
    assert all(map(torch.equal, model.state_dict().values(), state.values()))
    expected = [model.eval()(x), model(-x)]
    model.a[0].weight.data.zero_()
    assert_close(torch.stack([frozen(x), frozen(-x)]), torch.stack(expected))


@pytest.mark.parametrize("function", [sk.freeze, sk.explain])
def test_a_model_that_no_copy_can_leave_behind_is_refused_untouched(function):
    model = with_forward(lambda self, x: model.a(x))
    with pytest.raises(ValueError, match=r"still uses the original's a\.0\.weight"):
        function(model, image())
    assert model.a[1].num_batches_tracked == 0
    model.lock = threading.Lock()
    with pytest.raises(ValueError, match=r"cannot be copied.*lock"):
        function(model, image())


def test_weights_that_only_some_inputs_change_are_folded_again():
    def forward(self, x):
        if x.size(0) == 1:
            self.a[0].weight.mul_(2)
        return self.a(x)

    model, x = with_forward(forward).eval().requires_grad_(False), image()
    frozen = sk.freeze(model, x)
    for batch in x, x[:1], x:
        assert_close(frozen(batch), sk.unfuse(model)(batch))


def test_keyword_examples_and_nested_results():
    model = with_forward(lambda self, x, skip: {"y": [self.a(x) + skip, None], "rank": x.dim()})
    frozen = sk.freeze(model, x=image(), skip=image())
    for x, skip in (image(), image()), [image()] * 2, (image(), image()):
        found = frozen(x=x, skip=skip)
        assert_close(found["y"][0], model.eval().a(x) + skip)
        assert (found["y"][1], found["rank"]) == (None, 4)


def test_the_example_prepares_the_first_call_in_any_grad_mode():
    frozen = sk.freeze(small_network(), image(3))
    frozen(image(3))
    with torch.inference_mode():
        frozen(image(3))
    assert captures_of(frozen._model) == 1


def test_it_is_a_module_that_stays_frozen():
    model, x, file = small_network(captured=False).eval(), image(3), io.BytesIO()
    parent = nn.Sequential(sk.freeze(model, x), nn.Identity()).train()
    assert_close(parent(x), model(x))
    assert not parent.state_dict() and not list(parent.parameters())
    assert_close(parent.double()(x.double()), model.double()(x.double()), tolerance=1e-12)
    torch.save(parent, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(loaded(x.double()), parent(x.double()))


def test_a_number_in_the_result_follows_the_input():
    model = with_forward(lambda self, x: (y := self.a(x), y.sum().item()))
    frozen, x = sk.freeze(model, image()), image()
    assert frozen(x)[1] == pytest.approx(model.eval()(x)[1], rel=1e-4, abs=1e-4)


def test_the_example_leaves_no_trace_in_a_tensor_attribute():
    model = with_forward(lambda self, x: self.a(x) + self.calls.add_(1))
    model.calls = torch.zeros(())
    assert_frozen_matches(model, image(), image(), image())


OFFSET = torch.zeros(())


def test_a_global_tensor_is_read_on_every_call(monkeypatch):
    model, x = with_forward(lambda self, x: self.a(x) + OFFSET), image()
    frozen = sk.freeze(model, x)
    before = frozen(x)
    monkeypatch.setitem(globals(), "OFFSET", torch.ones(()))
    assert_close(frozen(x), before + 1)


def test_a_frozen_model_can_be_converted_and_loaded_in_inference_mode():
    frozen, x = sk.freeze(small_network(captured=False), image(3)), image(3)
    expected = frozen(x)
    with torch.inference_mode():
        assert_close(pickle.loads(pickle.dumps(frozen))(x), expected)
        assert_close(frozen.double().float()(x), expected)
