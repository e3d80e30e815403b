"""Whatever reaches the bindings, they run it in bounds or raise. `.ci/sanitize` checks bounds."""

import copy
import dataclasses
import mmap
import random

import chains
import pytest
import torch
from harness import random_operands
from torch.utils.dlpack import to_dlpack

from sdc_kernels.chain.call import describe_call
from sdc_kernels.chain.ops import Activation
from sdc_kernels.cpu import executor, isa
from sdc_kernels.cpu.graph import Graph, Kind
from sdc_kernels.runtime.autograd import run_chain

REFUSALS = ValueError, TypeError, OverflowError, RuntimeError, MemoryError, BufferError
HOSTILE = [-(2**31), -1, 0, 1, 2, 3, 5, 7, 16, 31, 32, 2**20, 2**31 - 1, 2**40, None, "3", 1.5]


def planned(block, size, stride=2, norm=chains.BATCH, layout=torch.contiguous_format):
    chain = block(size[1], stride, norm)
    operands = random_operands(chain, [size], layout)
    for operand, role in zip(
        operands, ["input", *(slot.role for slot in chain.slots)], strict=True
    ):
        operand.requires_grad_(role not in ("mean", "variance"))
    return executor.Plan(describe_call(chain, operands), isa.current(), 2)


def spoilt(value, rng):
    """A copy with one number, somewhere inside, changed."""
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        name = rng.choice(names + ["nodes"] * 12 * isinstance(value, Graph))
        return dataclasses.replace(value, **{name: spoilt(getattr(value, name), rng)})
    if isinstance(value, list | tuple):
        items = list(value)
        if not items or rng.random() < 0.1:
            return items[1:] + items[:1] * rng.choice([0, 1, 2])
        index = rng.randrange(len(items))
        items[index] = spoilt(items[index], rng)
        return items
    if isinstance(value, bool):
        return not value
    return (
        value + rng.choice([-1, 1, 2])
        if isinstance(value, int) and rng.random() < 0.6
        else rng.choice(HOSTILE)
    )


def arguments_for(graph, module, plan):
    """Right arguments for backward, whose first five are forward's. Each has no byte to spare."""
    nodes = graph.nodes

    def images(runs):
        x = torch.randn(graph.batch, sum(run[2] for run in runs), *nodes[runs[0][0]].grid[:2])
        return x.contiguous(memory_format=torch.channels_last) if graph.direct_rows else x

    tensors = [torch.ones(1) for _ in graph.tensor_needs_grad]
    for node in nodes:
        for role in ("weight", "bias", "scale", "shift", "mean", "variance"):
            if getattr(node, role) >= 0:
                inputs = sum(run[2] for run in node.sources)
                depth = inputs // node.groups * node.kernel**2 if role == "weight" else 1
                tensors[getattr(node, role)] = torch.rand(node.channels * depth)
    inputs = [images([(i, 0, nodes[i].channels)]) for i in range(graph.inputs)]
    statistics = torch.empty(2 * sum(node.channels for node in nodes if node.norm == 2))
    space = torch.empty(
        max(plan.workspace_bytes(False), plan.workspace_bytes(True)), dtype=torch.uint8
    )
    buffers = [statistics, torch.empty(plan.saved_bytes(), dtype=torch.uint8)]
    outputs = [images(runs) for runs in graph.outputs]
    return [
        inputs,
        tensors,
        outputs,
        buffers,
        space.numpy(),
        copy.deepcopy(inputs),
        copy.deepcopy(tensors),
    ]


def run_both_ways(module, plan, arguments):
    def capsule(item):
        return to_dlpack(item) if isinstance(item, torch.Tensor) else item

    given = [list(map(capsule, part)) if isinstance(part, list) else part for part in arguments]
    given[1] = module.Tensors(given[1])
    plan.forward(*given[:5])
    plan.backward(*given)


def planned_directly(stride):
    plan = planned(chains.successive, (3, 19, 9, 5), stride, None, torch.channels_last)
    assert plan.graph.direct_rows
    return plan


@pytest.mark.parametrize("block", [*chains.BLOCKS, None])
def test_spoilt_schedules(cpu_backend, block):
    rng, outcomes = random.Random(0), []
    if block:
        sound = [planned(block, (3, 6, 6, 4)), planned(block, (19, 6, 4, 6), 1, chains.FIXED)]
    else:
        sound = [planned_directly(1), planned_directly(2)]
    for _ in range(500):
        original = rng.choice(sound)
        graph = spoilt(original.graph, rng)
        try:
            plan = original.module.Plan(graph)
        except REFUSALS:
            outcomes.append("refused")
            continue
        small = graph.batch < 100 and graph.teams * graph.members <= 8
        if small and plan.workspace_bytes(True) + plan.saved_bytes() < 1 << 24:
            run_both_ways(original.module, plan, arguments_for(graph, original.module, plan))
            outcomes.append("ran")
    assert min(outcomes.count("ran"), outcomes.count("refused")) > 20


SPOILERS = {
    "missing": lambda t: None,
    "not a capsule": lambda t: 7,
    "short": lambda t: t[: len(t) // 2].clone(),
    "float64": lambda t: t.double(),
    "strided": lambda t: torch.stack([t, t], -1)[..., 0],
    "expanded": lambda t: t.flatten()[:1].expand(t.shape),
    "freed": lambda t: (t := t.clone(), t.untyped_storage().resize_(0))[0],
}


@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize("position", [0, 1, 2, 3, 5, 6])
def test_spoilt_tensors_are_refused(cpu_backend, position, spoiler):
    plan = planned(chains.sdc, (3, 6, 6, 4))
    arguments = arguments_for(plan.graph, plan.module, plan.native)
    arguments[position][-1] = SPOILERS[spoiler](arguments[position][-1])
    with pytest.raises(REFUSALS):
        run_both_ways(plan.module, plan.native, arguments)


@pytest.mark.parametrize("spoil", [torch.Tensor.contiguous, torch.Tensor.bfloat16])
@pytest.mark.parametrize("position", [0, 2, 5])
def test_a_direct_plan_refuses_other_layouts_and_mixed_dtypes(cpu_backend, position, spoil):
    plan = planned_directly(2)
    arguments = arguments_for(plan.graph, plan.module, plan.native)
    arguments[position][-1] = spoil(arguments[position][-1])
    with pytest.raises(ValueError, match=r"channels-last|same dtype"):
        run_both_ways(plan.module, plan.native, arguments)


@pytest.mark.parametrize(
    "workspace",
    [b"", bytearray(8), mmap.mmap(-1, 64), memoryview(mmap.mmap(-1, 1 << 22))[1:], None],
)
def test_a_bad_workspace_is_refused(cpu_backend, workspace):
    plan = planned(chains.sdc, (3, 6, 6, 4))
    arguments = arguments_for(plan.graph, plan.module, plan.native)
    arguments[4] = workspace
    with pytest.raises(REFUSALS):
        run_both_ways(plan.module, plan.native, arguments)


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("offset", [0, 1])
def test_an_operand_whose_storage_was_freed_is_refused(cpu_backend, index, offset):
    """FSDP leaves parameters so between uses."""
    chain = chains.single(chains.depthwise(4))
    operands = [torch.stack([t, t])[offset] for t in random_operands(chain, [(2, 4, 5, 5)])]
    operands[index].untyped_storage().resize_(0)
    with pytest.raises(REFUSALS):
        run_chain(chain, operands)


def test_size_limits_are_named(cpu_backend):
    chain = chains.single(chains.depthwise(1, kernel=33))
    with pytest.raises(RuntimeError, match="kernel size is over the limit of 31"):
        run_chain(chain, random_operands(chain, [(1, 1, 4, 4)]))


@pytest.mark.parametrize(("field", "known"), [("op", Kind), ("activation", Activation)])
def test_both_sides_know_the_same_ops_and_activations(field, known):
    plan = planned(chains.sdc, (3, 6, 6, 4))
    setattr(plan.graph.nodes[1], field, len(known))
    with pytest.raises(ValueError, match=f"unknown {field}"):
        plan.module.Plan(plan.graph)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_lazily_negated_operands_keep_their_sign(cpu_backend, dtype):
    chain = chains.single(chains.depthwise(8))
    x, weight = (t.to(dtype) for t in random_operands(chain, [(2, 8, 4, 4)]))
    (expected,) = run_chain(chain, [-x, weight])
    assert torch.equal(run_chain(chain, [x._neg_view(), weight])[0], expected)
    assert torch.equal(run_chain(chain, [x, weight._neg_view()])[0], expected)
