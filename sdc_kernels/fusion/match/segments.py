"""Runs one region: as a chain where an executor takes the call, and otherwise as it was written."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from ...chain.call import Call
from ...chain.ops import Slot
from ...chain.order import Order, in_order, order_of
from ...runtime.autograd import choose_for, describe_operands
from ...runtime.backends import Choice, forced_backend
from ...runtime.folding import FrozenChain
from ...runtime.function import run_call
from ...runtime.operands import are_ordinary
from ...runtime.statistics import Running, reads_what_it_updates
from ...torch_private import is_traced
from .layouts import plain_orders
from .regions import Region
from .steps import Step


class Segment:
    """``changing`` are the inputs that other code may change before backward."""

    def __init__(self, region: Region, changing: Sequence[Step]) -> None:
        self.region, self.chain = region, region.chain
        self.arguments = region.arguments
        self.fused, self.outcome = False, ""
        """What the latest call did, for ``explain``."""
        chain = region.chain
        self._count = chain.inputs + len(chain.slots)
        self._momenta = [norm.momentum for norm in region.norms]
        links = [region.link_of[s] for s in region.acting if s.in_place and len(s.sources) > 1]
        self._overwrites = [(chain.inputs + link, chain.links[link].sources[0]) for link in links]
        """The values of ``a += b`` and ``a *= b``, each with that of its ``a``."""
        self._changing = {region.inputs.index(x): region.convs_reading(x) for x in changing}
        self._flat = [index for index, step in enumerate(region.outputs) if step.flat]

    @functools.cached_property
    def plain(self) -> Callable[..., Any]:
        """Makes the original calls."""
        graph = fx.Graph()
        given = enumerate(self.region.arguments)
        copies = {node: graph.placeholder(f"input{index}") for index, node in given}
        for node in self.region.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[step.node] for step in self.region.outputs])
        return fx.GraphModule(nn.Module(), graph).forward

    def __call__(self, arguments: Sequence[Any]) -> Sequence[Tensor]:
        outputs = self._run(arguments[: self._count], arguments[self._count :])
        return self.plain(*arguments) if outputs is None else outputs

    def _run(self, given: Sequence[Tensor], rest: Sequence[Any]) -> Sequence[Tensor] | None:
        try:
            call, operands = self._describe(given)
        except (ValueError, TypeError) as error:
            # The original calls either cope, as by broadcasting, or raise PyTorch's own error.
            if forced_backend() not in (None, "reference"):
                raise
            self.fused, self.outcome = False, str(error)
            return None
        norms = rest and list(map(Running, rest[0::3], rest[1::3], rest[2::3], self._momenta))
        obstacle = (norms or self._overwrites) and self._obstacle(call, operands, norms)
        choice = Choice(None, obstacle) if obstacle else choose_for(call, operands, self, rest)
        kernels, self.outcome, _ = choice
        self.fused = kernels is not None
        if obstacle or not (self.fused or call.frozen or forced_backend() == "reference"):
            return None
        inputs = operands[: self.chain.inputs]
        if call.differentiable:
            for index, convs in self._changing.items():
                if not any(self._keeps_input(call, link) for link in convs):
                    operands[index] = operands[index].clone()
        outputs = list(run_call(call, kernels, operands, norms))
        for index, order in self._reordered(call, kernels is None, inputs, outputs):
            outputs[index] = in_order(outputs[index], order)
        for index in self._flat:
            outputs[index] = outputs[index].flatten(1)
        return outputs

    def _describe(self, given: Sequence[Tensor]) -> tuple[Call, list[Tensor]]:
        return describe_operands(self.chain, given), list(given)

    def _obstacle(self, call: Call, operands: Sequence[Tensor], norms: Sequence[Running]) -> str:
        if any(call.dtypes[new] != call.dtypes[old] for new, old in self._overwrites):
            return "an in-place operation mixes dtypes; write it out of place"
        if reads_what_it_updates(call, operands, norms):
            return "one norm reads the statistics that another updates"
        return ""

    def _keeps_input(self, call: Call, link: int) -> bool:
        """Whether PyTorch's conv would need its input for backward, as a chain always does."""
        chain = self.chain
        trained = call.needs_grad[chain.inputs + chain.slots.index(Slot(link, "weight"))]
        casts = call.dtypes[chain.inputs + link] != call.dtypes[chain.links[link].sources[0]]
        return trained and not casts

    def _reordered(
        self, call: Call, by_reference: bool, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> list[tuple[int, Order]]:
        """The outputs that PyTorch would lay out otherwise, and how."""
        strides = [] if is_traced(inputs[0]) else map(Tensor.stride, inputs)
        key = "orders", by_reference, *strides
        if key not in call.plans:
            wanted = enumerate(plain_orders(self.region, inputs, call.shapes))
            maps = [(index, order) for index, order in wanted if index not in self._flat]
            call.plans[key] = [(i, order) for i, order in maps if order != order_of(outputs[i])]
        return call.plans[key]


class FrozenSegment(Segment):
    """Holds folded copies of its tensors, which are therefore not among its arguments."""

    def __init__(self, region: Region, changing: Sequence[Step]) -> None:
        super().__init__(region, changing)
        del self.arguments[self.chain.inputs : self._count]

    def fold(self, values: dict[fx.Node, Tensor]) -> None:
        self._tensors = [values[step.node] for step in self.region.tensors]
        with torch.inference_mode(False):
            self._frozen = FrozenChain(self.chain, self._tensors)

    def __call__(self, arguments: Sequence[Any]) -> Sequence[Tensor]:
        inputs, rest = arguments[: self.chain.inputs], arguments[self.chain.inputs :]
        outputs = self._run(inputs, rest)
        return self.plain(*inputs, *self._tensors, *rest) if outputs is None else outputs

    def _describe(self, given: Sequence[Tensor]) -> tuple[Call, list[Tensor]]:
        if not are_ordinary(given):
            raise TypeError("an input is not an ordinary tensor")
        return self._frozen.describe(given), [*given, *self._frozen.tensors]
