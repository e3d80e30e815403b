"""`torch.compile` keeps the kernels; exporters and tracers get standard ops."""

import chains
import onnx
import onnxruntime
import pytest
import torch
from comparison import assert_close
from harness import LAYOUTS, random_operands
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from twins import (
    assert_step_matches,
    plain_convs,
    plain_twin,
    randomise,
    small_network,
    with_forward,
)

import sdc_kernels as sk
from sdc_kernels.runtime import custom_ops

pytestmark = pytest.mark.usefixtures("never_loses")


@pytest.fixture(autouse=True)
def _forget_compilations():
    torch._dynamo.reset()


def image(batch=3):
    return torch.randn(batch, 3, 6, 5)


class Functions(nn.Module):
    def __init__(self):
        super().__init__()
        self.filters = nn.Parameter(torch.randn(3, 1, 3, 3))
        self.weight, self.norm = nn.Parameter(torch.randn(4, 3, 1, 1)), nn.BatchNorm2d(3)

    def forward(self, x):
        taps = sk.functional.successive_depthwise_conv2d(
            x, self.filters, self.filters, norm1=self.norm, activation="silu"
        )
        return sk.functional.reorder_group_conv1x1(taps, self.weight, [0, 3, 1, 4, 2, 5], 2)


def blocks():
    return randomise(nn.Sequential(sk.SdcBlock(3, 6, 2, 2), nn.Tanh(), sk.SdcBlock(6, 6, 1, 1)))


@pytest.mark.parametrize("make", [small_network, Functions])
def test_one_graph_serves_every_batch_size(make):
    model = sk.fuse(make())
    run = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_step_matches(model, image(7), run=run)
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch in 2, 15:  # From 16 on, PyTorch itself may guard on its choice of conv.
            assert_step_matches(model, image(batch), run=run)
    assert plain_convs(run, image().requires_grad_()) == 0


def test_changes_to_a_compiled_model_are_noticed():
    model = sk.fuse(nn.Sequential(sk.DepthwiseConv2d(3, norm=True, activation="silu")))
    run = torch.compile(model, fullgraph=True, backend="aot_eager")
    changes = [
        lambda: None,
        lambda: model[0].norm.eval(),
        lambda: setattr(model[0].norm, "eps", 0.5),
        lambda: setattr(model[0].conv, "stride", (2, 2)),
        lambda: setattr(model[0], "activation", nn.Tanh()),
        lambda: setattr(model[0].conv, "bias", nn.Parameter(torch.randn(3))),
        lambda: model[0].conv.register_forward_hook(lambda module, args, y: -y),
    ]
    for change in changes:
        change()
        assert_step_matches(model, image(), run=run)


GAIN = 1


class Scaled(sk.DepthwiseConv2d):
    gain = 1

    def forward(self, x):
        return super().forward(x) * (GAIN * self.gain * self.gains[0])


def test_settings_outside_the_instance_are_guarded(monkeypatch):
    model, x = Scaled(3), image()
    model.gains = [1]
    run = torch.compile(model, fullgraph=True, backend="eager")
    y = run(x)
    model.gains[0] = 2
    assert_close(run(x), 2 * y)
    monkeypatch.setattr(Scaled, "gain", 2)
    assert_close(run(x), 4 * y)
    monkeypatch.setitem(globals(), "GAIN", 2)
    assert_close(run(x), 8 * y)


def test_models_of_one_shape_do_not_share_compiled_state():
    for _ in range(2):
        model = sk.DepthwiseConv2d(3, norm=True)
        model.compile(fullgraph=True, backend="aot_eager")
        assert_step_matches(model, image())


def test_compiled_autocast_and_float64():
    model = sk.DepthwiseConv2d(3, norm=True, activation="silu")
    run = torch.compile(model, fullgraph=True, backend="aot_eager")
    (y,) = assert_step_matches(model, image(), run=torch.autocast("cpu")(run), tolerance=0.03)
    assert y.dtype == torch.bfloat16
    assert_step_matches(model.double(), image().double(), run=run, tolerance=1e-12)


def test_a_compiled_model_takes_an_image_without_a_batch():
    model = with_forward(lambda self, x: self.a[0](x).mean((-2, -1)))
    run = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_step_matches(model, torch.randn(4, 6, 5), run=run)


def test_inductor():
    model = sk.fuse(blocks())
    run = torch.compile(model, fullgraph=True, dynamic=True)
    for batch in 4, 7:
        x = image(batch).contiguous(memory_format=torch.channels_last)
        assert_step_matches(model, x, run=run)
    assert plain_convs(run, x.requires_grad_()) == 0


@pytest.mark.parametrize("layout", LAYOUTS)
def test_opcheck(layout, monkeypatch):
    # It compares every saved byte between runs, even the padding that no kernel writes.
    monkeypatch.setattr("sdc_kernels.cpu.pool.POISON", True)
    chain = chains.successive(4, 2, chains.BATCH, chains.SILU)
    operands = random_operands(chain, [(2, 4, 5, 6)], layout)
    settings = custom_ops.encode(chain), "cpu", None, [True] * len(operands)
    torch.library.opcheck(custom_ops.chain_forward, (*settings, operands))
    outputs, *kept = custom_ops.chain_forward(*settings, operands)
    torch.library.opcheck(custom_ops.chain_backward, (*settings, operands, *kept, outputs))


@pytest.mark.parametrize("block", chains.BLOCKS)
def test_a_chain_survives_encoding(block):
    chain = block(6, 2)
    assert repr(custom_ops.decode(custom_ops.encode(chain))) == repr(chain)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("make", [blocks, Functions])
def test_export_gives_standard_ops(make, strict):
    model = sk.fuse(make()).eval()
    model(image())
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(model, (image(),), dynamic_shapes=shapes, strict=strict)
    calls = [node.target for node in program.graph.nodes if hasattr(node.target, "namespace")]
    assert {call.namespace for call in calls} == {"aten"}
    x = image(5)
    assert_close(program.module()(x), plain_twin(model)(x.double()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_runs_in_onnx_runtime(tmp_path, dynamo):
    model, x = sk.fuse(nn.Sequential(Functions(), nn.Conv2d(4, 3, 1), *blocks())).eval(), image()
    path = tmp_path / "model.onnx"
    torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=dynamo, verbose=False)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(y), plain_twin(model)(x.double()))


TRACERS = {
    "jit.trace": lambda model: torch.jit.trace(model, image()),
    "jit.script": torch.jit.script,
    "fx": torch.fx.symbolic_trace,
    "make_fx": lambda model: make_fx(model)(image()),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TRACERS)
def test_tracers_see_the_original_forward(name):
    model, x = sk.fuse(small_network()).eval(), image()
    model(x)
    assert_close(TRACERS[name](model)(x), plain_twin(model)(x.double()))


def test_the_back_end_is_found_by_name_and_fuses_a_plain_model():
    model = small_network()
    run = torch.compile(model, backend="sdc", fullgraph=True)
    assert_step_matches(model, image(), run=run)
    assert plain_convs(run, image().requires_grad_()) == 0
    assert "forward" not in vars(model)


def test_an_operand_that_no_gradient_reaches_gets_none_when_compiled():
    model = with_forward(lambda self, x: (self.b(x), self.a(x))[1])
    run = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_step_matches(model, torch.randn(3, 4, 6, 5), run=run)
    assert model.b[0].weight.grad is None


def test_two_compiled_passes_over_one_batch():
    model = sk.fuse(randomise(nn.Sequential(*(sk.SdcBlock(6, 6) for _ in range(2)))))
    twin = plain_twin(model)
    both = torch.compile(lambda x: (model(x).square(), model(x).sin()), backend="aot_eager")
    plain = lambda x: (twin(x).square(), twin(x).sin())  # noqa: E731
    assert_step_matches(model, torch.randn(16, 6, 4, 4), twin=twin, run=both, twin_run=plain)


def test_compiled_autograd_after_an_eager_forward():
    model, x = sk.fuse(small_network(captured=False)), image().requires_grad_()
    (expected,) = torch.autograd.grad(model(x).square().sum(), x)
    loss = model(x).square().sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="eager")()
    assert_close(x.grad, expected)
