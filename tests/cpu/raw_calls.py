"""Plans and arguments for calling the bindings without the executor."""

import copy

import chains
import torch
from harness import random_operands
from torch.utils.dlpack import to_dlpack

from sdc_kernels.chain.call import describe_call
from sdc_kernels.cpu import executor, isa
from sdc_kernels.cpu.graph import NormKind


def planned(block, size, stride=2, norm=chains.BATCH, layout=torch.contiguous_format):
    chain = block(size[1], stride, norm)
    operands = random_operands(chain, [size], layout)
    for operand, role in zip(
        operands, ["input", *(slot.role for slot in chain.slots)], strict=True
    ):
        operand.requires_grad_(role not in ("mean", "variance"))
    return executor.PlannedCall(describe_call(chain, operands), isa.current(), 2)


def arguments_for(graph, plan):
    """Right arguments for backward, whose first six are forward's. Each has no byte to spare."""
    nodes = graph.nodes

    def images(value, channels):
        x = torch.randn(graph.batch, channels, *nodes[value].grid[:2])
        return x.contiguous(memory_format=torch.channels_last) if graph.direct_rows else x

    tensors = [torch.ones(1) for _ in graph.tensor_needs_grad]
    for node in nodes:
        for role in ("weight", "bias", "scale", "shift", "mean", "variance"):
            if getattr(node, role) >= 0:
                row = node.source_channels // node.groups * node.down.kernel * node.across.kernel
                depth = row if role == "weight" else 1
                tensors[getattr(node, role)] = torch.rand(node.channels * depth)
    inputs = [images(i, nodes[i].channels) for i in range(graph.inputs)]
    normed = sum(node.channels for node in nodes if node.norm == NormKind.BATCH)
    return {
        "inputs": inputs,
        "tensors": tensors,
        "outputs": [images(runs[0].value, sum(r.size for r in runs)) for runs in graph.outputs],
        "statistics": torch.empty(2 * normed),
        "saved": torch.empty(plan.saved_bytes(), dtype=torch.uint8),
        "workspace": torch.empty(
            max(plan.workspace_bytes(back, False) for back in (False, True)), dtype=torch.uint8
        ),
        "input_grads": copy.deepcopy(inputs),
        "tensor_grads": copy.deepcopy(tensors),
    }


def as_capsules(module, arguments):
    def convert(item):
        if isinstance(item, list):
            return list(map(convert, item))
        return to_dlpack(item) if isinstance(item, torch.Tensor) else item

    inputs, tensors, *others = map(convert, arguments.values())
    return [inputs, module.Capsules(tensors), *others]
