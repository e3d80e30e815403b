"""Whatever reaches the bindings, they run it in bounds or raise. `.ci/sanitize` checks bounds."""

import copy
import dataclasses
import random

import chains
import pytest
import torch
from harness import random_operands
from raw_calls import arguments_for, as_capsules, planned

from sdc_kernels.chain.ops import Activation
from sdc_kernels.cpu.graph import Graph, Node, NormKind, OpKind, Stage
from sdc_kernels.runtime.autograd import run_chain

REFUSALS = ValueError, TypeError, OverflowError, RuntimeError, MemoryError, BufferError
HOSTILE = [-(2**31), -1, 0, 1, 2, 3, 5, 7, 16, 31, 32, 2**20, 2**31 - 1, 2**40, None, "3", 1.5]


def spoilt(value, rng):
    """A copy with one number, somewhere inside, changed."""
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        name = rng.choice(names + ["nodes"] * 12 * isinstance(value, Graph))
        return dataclasses.replace(value, **{name: spoilt(getattr(value, name), rng)})
    if isinstance(value, tuple):
        name = rng.choice(value._fields)
        return value._replace(**{name: spoilt(getattr(value, name), rng)})
    if isinstance(value, list):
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


def run_both_ways(module, plan, arguments):
    given = as_capsules(module, arguments)
    plan.forward(*given[:6])
    plan.backward(*given, False)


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
            original.module.can_run_direct(graph)
            plan = original.module.Plan(graph)
        except REFUSALS:
            outcomes.append("refused")
            continue
        small = graph.batch < 100 and graph.teams * graph.team_size <= 8
        if small and plan.workspace_bytes(True, False) + plan.saved_bytes() < 1 << 24:
            run_both_ways(original.module, plan, arguments_for(graph, plan))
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


def spoil_last(arguments, name, spoil):
    given = arguments[name]
    arguments[name] = [*given[:-1], spoil(given[-1])] if isinstance(given, list) else spoil(given)


@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize(
    "name",
    [
        "inputs",
        "tensors",
        "outputs",
        "statistics",
        "saved",
        "workspace",
        "input_grads",
        "tensor_grads",
    ],
)
def test_spoilt_tensors_are_refused(cpu_backend, name, spoiler):
    plan = planned(chains.sdc, (3, 6, 6, 4))
    arguments = arguments_for(plan.graph, plan.native)
    spoil_last(arguments, name, SPOILERS[spoiler])
    with pytest.raises(REFUSALS):
        run_both_ways(plan.module, plan.native, arguments)


@pytest.mark.parametrize("spoil", [torch.Tensor.contiguous, torch.Tensor.bfloat16])
@pytest.mark.parametrize("name", ["inputs", "outputs", "input_grads"])
def test_a_direct_plan_refuses_other_layouts_and_mixed_dtypes(cpu_backend, name, spoil):
    plan = planned_directly(2)
    arguments = arguments_for(plan.graph, plan.native)
    spoil_last(arguments, name, spoil)
    with pytest.raises(ValueError, match=r"channels-last|same dtype"):
        run_both_ways(plan.module, plan.native, arguments)


@pytest.mark.parametrize("name", ["saved", "workspace"])
def test_unaligned_bytes_are_refused(cpu_backend, name):
    plan = planned(chains.sdc, (3, 6, 6, 4))
    arguments = arguments_for(plan.graph, plan.native)
    arguments[name] = arguments[name].repeat(2)[16:]
    with pytest.raises(ValueError, match=f"{name} is not aligned"):
        run_both_ways(plan.module, plan.native, arguments)


@pytest.mark.parametrize("kind", [Graph, Node, Stage])
def test_the_bindings_read_every_field_of_a_schedule(cpu_backend, kind):
    plan = planned(chains.sdc, (3, 6, 6, 4))
    for name in {field.name for field in dataclasses.fields(kind)} - {"macs", "divided"}:
        graph = copy.deepcopy(plan.graph)
        setattr({Graph: graph, Node: graph.nodes[1], Stage: graph.stages[0]}[kind], name, object())
        with pytest.raises((TypeError, RuntimeError, AttributeError)):
            plan.module.Plan(graph)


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
    chain = chains.single(chains.depthwise(1, kernel=65))
    with pytest.raises(RuntimeError, match="kernel's area is over the limit of 4096"):
        run_chain(chain, random_operands(chain, [(1, 1, 4, 4)]))


@pytest.mark.parametrize(
    ("field", "known"), [("op", OpKind), ("norm", NormKind), ("activation", Activation)]
)
def test_a_number_past_an_enum_is_refused(field, known):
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
